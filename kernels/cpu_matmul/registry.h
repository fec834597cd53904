// The microkernels of each instruction set.
#pragma once

#include <string>
#include <vector>

#include "kernels/base/cpu/isa.h"
#include "kernels/cpu_matmul/microkernel.h"

namespace moekit::cpu_matmul {

struct Path : InstructionSet {
  Microkernels kernels;

  const FormatKernels& of(Format format) const { return kernels.formats[static_cast<int>(format)]; }
};

// In the order of instruction_sets().
const std::vector<Path>& paths();

// As find_isa.
const Path& find_path(const std::string& name);

}  // namespace moekit::cpu_matmul
