// Fills in a path's table.
#pragma once

#include "kernels/cpu_matmul/isa/epilogue.h"
#include "kernels/cpu_matmul/isa/formats/bf16.h"
#include "kernels/cpu_matmul/isa/formats/group4.h"
#include "kernels/cpu_matmul/isa/formats/group4_wide.h"
#include "kernels/cpu_matmul/isa/formats/int4.h"
#include "kernels/cpu_matmul/isa/formats/int8.h"
#include "kernels/cpu_matmul/isa/formats/offset_sums.h"
#include "kernels/cpu_matmul/isa/plain.h"
#include "kernels/cpu_matmul/isa/read.h"

namespace moekit::cpu_matmul {
namespace {

template <typename Isa>
void install_all(Microkernels& kernels) {
#define WEIGHT_FORMAT(id, ...) \
  install_format<Isa>(kernels_for(kernels, Format::id), FormatTag<Format::id>{});
#include "kernels/formats/weight_formats.def"
#undef WEIGHT_FORMAT
  install_plain<Isa>(kernels);
  kernels.activate = activate;
  kernels.combine = combine;
  kernels.store = store_token;
  kernels.read = read_span;
}

}  // namespace
}  // namespace moekit::cpu_matmul
