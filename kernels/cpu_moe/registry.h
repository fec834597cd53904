// The one list of code paths, which dispatch, tests and benchmarks all read.
#pragma once

#include <string>
#include <vector>

#include "kernels/cpu_moe/microkernel.h"

namespace moekit::cpu_moe {

struct Path {
  std::string name;
  // Why this machine cannot run it; empty if it can.
  std::string obstacle;
  Microkernels kernels;

  const FormatKernels& of(Format format) const { return kernels.formats[static_cast<int>(format)]; }
};

// Best first.
const std::vector<Path>& paths();

// The path of this name, or for an empty name the best. Throws std::invalid_argument if it is
// unknown or cannot run: a path asked for by name never falls back.
const Path& find_path(const std::string& name);

}  // namespace moekit::cpu_moe
