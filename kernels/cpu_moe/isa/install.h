// Fills in a path's table.
#pragma once

#include "kernels/cpu_moe/isa/epilogue.h"
#include "kernels/cpu_moe/isa/multiply.h"
#include "kernels/cpu_moe/isa/pack.h"
#include "kernels/cpu_moe/isa/read.h"

namespace moekit::cpu_moe {
namespace {

template <typename Isa>
void install_integer_formats(Microkernels& kernels) {
  constexpr int kStream = Isa::kDecodingTokens;
  FormatKernels& int8 = kernels_for(kernels, Format::kInt8);
  install_products<Int8Sums<Isa>, StoredLines<Format::kInt8>, kStream, Isa::kInt8Tokens>(int8);
  int8.token_blocks = int8_blocks<Isa>;
  int8.prepare = prepare_int8<Isa>;

  FormatKernels& int4 = kernels_for(kernels, Format::kInt4);
  install_products<Int4Sums<Isa>, Int4Lines, kStream, Isa::kTokens>(int4);
  int4.token_blocks = int4_blocks<Isa>;
  int4.prepare = prepare_int4<Isa>;

  FormatKernels& group4 = kernels_for(kernels, Format::kGroup4);
  install_products<GroupSums<Isa>, Group4Lines, kStream, Isa::kTokens>(group4);
  group4.token_blocks = group_blocks;
  group4.prepare = prepare_groups;
}

template <typename Isa>
void install_all(Microkernels& kernels) {
  install_integer_formats<Isa>(kernels);
  FormatKernels& bf16 = kernels_for(kernels, Format::kBf16);
  install_products<FloatSums, WidenedBf16Lines, Isa::kDecodingTokens, Isa::kTokens>(bf16);
  install_float_tokens<Dtype::kFloat32>(bf16);
  bf16.pack = pack_bf16;
  kernels_for(kernels, Format::kInt8).pack = pack_int8;
  kernels_for(kernels, Format::kInt4).pack = pack_int4<Isa>;
  kernels.activate = activate;
  kernels.combine = combine;
  kernels.store = store_token;
  kernels.read = read_span;
}

}  // namespace
}  // namespace moekit::cpu_moe
