// What every header of this folder starts from. Each ISA's file compiles them with its own flags.
// Integer formats give the same bits on all: they use no float sum across lanes, and no
// multiply_add unless every ISA fuses it.
#pragma once

#include "kernels/cpu_matmul/microkernel.h"
#include "kernels/formats/codebook.h"
#include "kernels/formats/simd.h"

namespace moekit::cpu_matmul {
namespace {

constexpr int kLineVectors = kLineBytes / kVectorBytes;

// Selects a format's overloads of `install_format`; see formats/.
template <Format>
struct FormatTag {};

}  // namespace
}  // namespace moekit::cpu_matmul
