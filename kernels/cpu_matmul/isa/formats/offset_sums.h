// The products of the formats whose weights are code * scale + offset, times group4's tokens.
//
// The formats differ only in how they store a group's scale and offset. They choose that as they
// run, so that their tiles are compiled once.
#pragma once

#include "kernels/cpu_matmul/isa/formats/group4_k.h"
#include "kernels/cpu_matmul/isa/formats/group4_offset.h"
#include "kernels/cpu_matmul/isa/formats/group4_zero.h"

namespace moekit::cpu_matmul {
namespace {

struct NibbleLines : PairedLines {
  explicit NibbleLines(const Product& p) : PairedLines{p.strip + lines_offset(p.format, p.depth)} {}
  MOEKIT_INLINE void decode(int offset, U8& first, U8& second) const {
    const U8 nibbles = load<U8>(lines + offset);
    first = nibbles & 15;
    second = (U8)((U16)nibbles >> 4) & 15;
  }
};

// Rounds once on every ISA, which the portable multiply_add does not.
MOEKIT_INLINE F32 fused_multiply_add(F32 a, F32 b, F32 sum) {
#ifdef MOEKIT_PORTABLE
  for (int i = 0; i < kLanes; ++i) sum[i] = __builtin_fmaf(a[i], b[i], sum[i]);
  return sum;
#else
  return multiply_add(a, b, sum);
#endif
}

// Sixteen products of a code and a token's value sum within 16 bits.
template <typename Isa>
struct OffsetSums : GroupSums<Isa> {
  static MOEKIT_INLINE U32 start(const Place&) { return U32{}; }
  static MOEKIT_INLINE Affine line_scales(const Product& p, size_t word, size_t offset) {
    const size_t group = word / OffsetSums::kRunWords, row = offset / 4;
    if (p.format == Format::kGroup4K) {
      return affine_of(p, group, row, FormatTag<Format::kGroup4K>{});
    }
    if (p.format == Format::kGroup4Zero) {
      return affine_of(p, group, row, FormatTag<Format::kGroup4Zero>{});
    }
    return affine_of(p, group, row, FormatTag<Format::kGroup4Offset>{});
  }
  static MOEKIT_INLINE void flush(U32 sum, const Place& place, const Affine& rows) {
    const uint8_t* trailer = OffsetSums::trailer(place);
    const F32 scales = rows.scales * (F32)broadcast_word(trailer);
    const F32 total = (F32)broadcast_word(trailer + offsetof(GroupTrailer, total));
    const F32 shifted = fused_multiply_add(rows.offsets, total, load<F32>(place.out));
    store(place.out, fused_multiply_add(to_float((I32)widen_small<Isa>(sum)), scales, shifted));
  }
};

template <typename Isa>
constexpr bool kHasLineScales<OffsetSums<Isa>> = true;

template <typename Isa>
constexpr int kHeadLinesPerRound<OffsetSums<Isa>> = 2;

template <typename Isa>
void install_offset_sums(FormatKernels& kernels, decltype(FormatKernels::unpack) unpack) {
  install_products<OffsetSums<Isa>, NibbleLines, Isa::kDecodingTokens, Isa::kTokens>(kernels);
  kernels.token_blocks = group_blocks;
  kernels.prepare = prepare_groups<kGroup4Zero, false>;
  kernels.unpack = unpack;
}

template <typename Isa>
void install_format(FormatKernels& kernels, FormatTag<Format::kGroup4Offset>) {
  install_offset_sums<Isa>(kernels, unpack_offset);
}

template <typename Isa>
void install_format(FormatKernels& kernels, FormatTag<Format::kGroup4Zero>) {
  install_offset_sums<Isa>(kernels, unpack_zero);
}

template <typename Isa>
void install_format(FormatKernels& kernels, FormatTag<Format::kGroup4K>) {
  install_offset_sums<Isa>(kernels, unpack_k);
}

}  // namespace
}  // namespace moekit::cpu_matmul
