// group4 with a table of whole bytes, as IQ4_NL has. Its products are group4's, but for the width
// of their sums.
#pragma once

#include "kernels/cpu_matmul/isa/formats/group4.h"

namespace moekit::cpu_matmul {
namespace {

template <typename Isa>
struct WithoutPairSums : Isa {
  static constexpr bool kPairSums = false;
};

template <void (*kMultiply)(const Product&)>
void with_signed_levels(const Product& product) {
  Product p = product;
  for (uint8_t& level : p.code.levels) level ^= kInt8Zero;
  kMultiply(p);
}

template <typename Isa>
void install_format(FormatKernels& kernels, FormatTag<Format::kGroup4Wide>) {
  static_assert(lines_offset(Format::kGroup4Wide, 64) == lines_offset(Format::kGroup4, 64));
  using Sums = GroupSums<std::conditional_t<Isa::kPairSums, WithoutPairSums<Isa>, Isa>>;
  install_products<Sums, Group4Lines, Isa::kDecodingTokens, Isa::kInt8Tokens>(kernels);
  if constexpr (!Isa::kUnsignedWeights) {
    kernels.stream =
        with_signed_levels<stream<VectorTiles<Sums, Isa::kDecodingTokens>, Group4Lines>>;
    kernels.gemm = with_signed_levels<gemm<VectorTiles<Sums, Isa::kInt8Tokens>, Group4Lines>>;
  }
  kernels.token_blocks = group_blocks;
  kernels.prepare = prepare_groups < Isa::kUnsignedWeights ? kInt8Zero : 0, true > ;
  kernels.unpack = unpack_groups<kInt8Zero>;
}

}  // namespace
}  // namespace moekit::cpu_matmul
