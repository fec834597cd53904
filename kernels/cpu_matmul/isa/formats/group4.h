// 4-bit weights with one table and a scale for each 32, times int8 tokens that are grouped alike.
#pragma once

#include "kernels/cpu_matmul/isa/multiply.h"
#include "kernels/cpu_matmul/isa/pack.h"
#include "kernels/formats/read_float.h"

namespace moekit::cpu_matmul {
namespace {

// What precedes the lines is a series of 16-bit words for each row.
MOEKIT_INLINE const uint8_t* head_words(const uint8_t* strip, size_t index, size_t row) {
  return strip + (index * kStripRows + row) * 2;
}

MOEKIT_INLINE F32 load_scales(const Product& p, const uint8_t* scales) {
  if (p.code.scale_type == Dtype::kFloat16) return load_float16(scales);
  return load_floats(scales, Dtype::kBfloat16);
}

// Of one group, in a vector of rows.
struct Affine {
  F32 scales, offsets;
};

struct Group4Lines : PairedLines {
  U8 table;

  explicit Group4Lines(const Product& p) : PairedLines{lines_of<Format::kGroup4>(p)} {
    uint8_t repeated[kVectorBytes];
    for (int i = 0; i < kVectorBytes; i += 16) std::memcpy(repeated + i, p.code.levels, 16);
    table = load<U8>(repeated);
  }
  MOEKIT_INLINE void decode(int offset, U8& first, U8& second) const {
    look_up(table, offset, first, second);
  }
};

template <typename Isa>
struct GroupSums {
  using Sum = U32;
  static constexpr int kValueBytes = 1, kRunWords = kGroupSize / 4;

  static MOEKIT_INLINE const uint8_t* trailer(const Place& place) {
    const Product& p = place.product;
    const size_t group = place.word / kRunWords;
    return place.token +
           (p.depth / kBlockBytes + group / kGroupsPerBlock) * panel_stride(p.tokens) +
           group % kGroupsPerBlock * sizeof(GroupTrailer);
  }
  static MOEKIT_INLINE Sum start(const Place& place) {
    return broadcast_word(trailer(place) + (Isa::kPairSums ? offsetof(GroupTrailer, pair_starts)
                                                           : offsetof(GroupTrailer, start)));
  }
  static MOEKIT_INLINE Sum add(Sum sum, U8 line, U32 word) {
    return add_small<Isa>(sum, line, word);
  }
  static MOEKIT_INLINE F32 line_scales(const Product& p, size_t word, size_t offset) {
    return load_scales(p, head_words(p.strip, word / kRunWords, offset / 4));
  }
  static MOEKIT_INLINE void flush(Sum sum, const Place& place, F32 scales) {
    const F32 token_scale = (F32)broadcast_word(trailer(place));
    add_to(place.out, to_float((I32)widen_small<Isa>(sum)) * scales * token_scale);
  }
  static void finish(const Product&) {}
};

template <typename Isa>
constexpr bool kHasLineScales<GroupSums<Isa>> = true;

inline int group_blocks(int depth) {
  return depth / kBlockBytes + divide_up(depth / kGroupSize, kGroupsPerBlock);
}

// With kLimitsPairs, two neighbours sum to at most 128, so that their products with any unsigned
// bytes sum within 16 bits.
template <int kZero, bool kLimitsPairs>
void prepare_groups(Row row, int columns, float*, uint8_t* token, ptrdiff_t stride) {
  constexpr int kGroupVectors = kGroupSize / kLanes;
  const int blocks = depth_of(columns) / kBlockBytes;
  for (int block = 0; block < blocks; ++block) {
    F32 v[kStepVectors];
    I32 q[kStepVectors];
    load_step(row, columns, block * kDepthStep, v);
    MOEKIT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int first = half * kGroupVectors, group = 2 * block + half;
      I32 bits{}, sums{};
      MOEKIT_UNROLL
      for (int i = first; i < first + kGroupVectors; ++i) {
        bits = larger(bits, magnitude_bits(v[i]));
        if constexpr (kLimitsPairs) bits = larger(bits, magnitude_bits(v[i] + swap_lanes<1>(v[i])));
      }
      const float range = largest_lane_as_float(bits), inverse = inverse_step_for(range);
      MOEKIT_UNROLL
      for (int i = first; i < first + kGroupVectors; ++i) {
        q[i] = inverse ? round_to_int(v[i] * inverse) : I32{};
        sums += q[i];
      }
      sums = sum_lanes<4>(sums);
      const int low = sums[0] + sums[1], high = sums[2] + sums[3];
      const float step = step_for(range);
      store(token + (blocks + group / kGroupsPerBlock) * stride +
                group % kGroupsPerBlock * sizeof(GroupTrailer),
            GroupTrailer{step,
                         (low + high) * -kZero,
                         {int16_t(low * -kZero), int16_t(high * -kZero)},
                         (low + high) * step});
    }
    store_bytes(token + block * stride, q);
  }
}

template <int kZero>
void unpack_groups(const uint8_t* strip, const GroupCode& code, int depth, int row, float* out) {
  const uint8_t* lines = strip + lines_offset(Format::kGroup4, depth);
  for (unsigned k = 0; k < unsigned(depth); ++k) {
    const float scale = read_float(strip, code.scale_type, k / kGroupSize * kStripRows + row);
    out[k] = (code.levels[nibble_of(lines, row, k)] - kZero) * scale;
  }
}

template <typename Isa>
void install_format(FormatKernels& kernels, FormatTag<Format::kGroup4>) {
  install_products<GroupSums<Isa>, Group4Lines, Isa::kDecodingTokens, Isa::kTokens>(kernels);
  kernels.token_blocks = group_blocks;
  kernels.prepare = prepare_groups<kGroup4Zero, false>;
  kernels.unpack = unpack_groups<kGroup4Zero>;
}

}  // namespace
}  // namespace moekit::cpu_matmul
