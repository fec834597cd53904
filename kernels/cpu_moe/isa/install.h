// Fills in every entry, for the first path of each vector width.
#pragma once

#include "kernels/cpu_moe/isa/epilogue.h"
#include "kernels/cpu_moe/isa/multiply.h"
#include "kernels/cpu_moe/isa/pack.h"
#include "kernels/cpu_moe/isa/read.h"

namespace moekit::cpu_moe {
namespace {

template <typename Isa>
void install_all(Microkernels& kernels) {
  install_integer_products<Isa>(kernels);
  FormatKernels& bf16 = kernels_for(kernels, Format::kBf16);
  install_products<FloatSums, WidenedBf16Lines, Isa::kDecodingTokens, Isa::kTokens>(bf16);
  bf16.prepare = prepare_floats<Dtype::kFloat32>;
  bf16.pack = pack_bf16;
  kernels_for(kernels, Format::kInt8).prepare = prepare_rotated<int8_range>;
  kernels_for(kernels, Format::kInt8).pack = pack_int8;
  kernels_for(kernels, Format::kInt4).prepare = prepare_int4<Isa>;
  kernels_for(kernels, Format::kInt4).pack = pack_int4<Isa>;
  kernels_for(kernels, Format::kGroup4).prepare = prepare_groups;
  kernels.activate = activate;
  kernels.combine = combine;
  kernels.store = store_token;
  kernels.read = read_span;
}

}  // namespace
}  // namespace moekit::cpu_moe
