// Turns a token into the operand of each format's kernels.
//
// AVX2 adds products in 16 bits, which limits how finely int8 and int4 may round a token. Every ISA
// keeps to those limits, which gives them all the same bits.
#pragma once

#include "kernels/cpu_moe/isa/rotate.h"

namespace moekit::cpu_moe {
namespace {

// Below this a reciprocal could overflow, so the row counts as zero.
constexpr float kSmallestRange = 1e-33f;

MOEKIT_INLINE bool is_usable(float range) {
  return range >= kSmallestRange && range < __builtin_inff();
}

// The size of a step when `range` maps to 127. NaN if it is not finite, which marks the results.
MOEKIT_INLINE float step_for(float range) {
  return is_usable(range) ? range / 127 : range < kSmallestRange ? 0 : __builtin_nanf("");
}

MOEKIT_INLINE float inverse_step_for(float range) { return is_usable(range) ? 127 / range : 0; }

MOEKIT_INLINE float largest_lane_as_float(I32 bits) {
  const int32_t largest = largest_lane(bits);
  return load<float>(&largest);
}

inline float largest_magnitude(const float* values, int count) {
  I32 bits{};
  for (int i = 0; i < count; i += kLanes)
    bits = larger(bits, magnitude_bits(load<F32>(values + i)));
  return largest_lane_as_float(bits);
}

MOEKIT_INLINE void store_bytes(uint8_t* block, const I32 (&q)[kStepVectors]) {
  MOEKIT_UNROLL
  for (int i = 0; i < kStepVectors; i += 4) {
    store(block + i * kLanes, narrow(q[i], q[i + 1], q[i + 2], q[i + 3]));
  }
}

// Rounds `range` to 127, writes the blocks, and returns their scale and sum.
inline RowTrailer round_row(const float* values, int depth, float range, uint8_t* blocks,
                            ptrdiff_t stride) {
  const float inverse = inverse_step_for(range);
  I32 sum{};
  for (int first = 0; first < depth; first += kDepthStep, blocks += stride) {
    I32 q[kStepVectors];
    MOEKIT_UNROLL
    for (int i = 0; i < kStepVectors; ++i) {
      q[i] = inverse ? round_to_int(load<F32>(values + first + i * kLanes) * inverse) : I32{};
      sum += q[i];
    }
    store_bytes(blocks, q);
  }
  return {step_for(range), sum_lanes(sum)[0], 0};
}

// Neighbours that sum to at most this have products with unsigned bytes that sum within 16 bits.
constexpr int kLargestPair = 128;

inline int count_large_pairs(const float* values, int depth, float range) {
  const float inverse = inverse_step_for(range);
  I32 count{};
  for (int i = 0; i < depth; i += kLanes) {
    const I32 q = round_to_int(load<F32>(values + i) * inverse);
    count -= (U32)(q + swap_lanes<1>(q) + kLargestPair) > 2 * kLargestPair;
  }
  return sum_lanes(count)[0] / 2;
}

// About one pair in a hundred is large. Shrinking every token until none is would cost half a bit.
inline float int8_range(const float* values, int depth) {
  float range = largest_magnitude(values, depth);
  while (is_usable(range) && count_large_pairs(values, depth, range) > most_spills(depth)) {
    range *= 1.125f;
  }
  return range;
}

inline int spill_large_pairs(uint8_t* token, int blocks, ptrdiff_t stride) {
  int spills = 0;
  for (int block = 0; block < blocks; ++block) {
    for (int start = 0; start < kBlockBytes; start += kVectorBytes) {
      uint8_t* bytes = token + block * stride + start;
      const U32 words = load<U32>(bytes);
      const I16 sums = even_bytes(words) + odd_bytes(words);
      const I16 is_large = (U16)(sums + kLargestPair) > 2 * kLargestPair;
      for (int i = 0; i < kVectorBytes; i += 8) {
        uint64_t marks = load<uint64_t>(reinterpret_cast<const uint8_t*>(&is_large) + i);
        for (marks &= 0x0100010001000100; marks; marks &= marks - 1) {
          const int byte = i + __builtin_ctzll(marks) / 8;
          const int line = (block * kBlockBytes + start + byte) / 4;
          store(token + spill_offset(blocks, spills++, stride),
                Spill{line, uint32_t{bytes[byte]} << byte % 4 * 8});
          bytes[byte] = 0;
        }
      }
    }
  }
  return spills;
}

template <typename Isa>
int int8_blocks(int depth) {
  return depth / kBlockBytes + 1 +
         Isa::kShortPairs * divide_up(most_spills(depth), kSpillsPerBlock);
}

template <typename Isa>
void prepare_int8(Row row, int columns, float* work, uint8_t* token, ptrdiff_t stride) {
  const int depth = depth_of(columns), blocks = depth / kBlockBytes;
  rotate(row, columns, work);
  RowTrailer trailer = round_row(work, depth, int8_range(work, depth), token, stride);
  if constexpr (Isa::kShortPairs) trailer.spills = spill_large_pairs(token, blocks, stride);
  store(token + blocks * stride, trailer);
}

// A 16-bit lane takes the first or second pair of every four values in a block: 32 products with
// weights of at most 32. So the magnitudes of those values may sum to at most 1023.
inline float int4_range(const float* values, int depth) {
  const float largest = largest_magnitude(values, depth);
  if (!is_usable(largest)) return largest;
  // Summed as integers, whose order does not matter.
  constexpr int kUnit = 4096;
  const float to_units = kUnit / largest;
  I32 worst{};
  for (int first = 0; first < depth; first += kDepthStep) {
    I32 sums{};
    MOEKIT_UNROLL
    for (int i = 0; i < kStepVectors; ++i) {
      sums += round_to_int((F32)magnitude_bits(load<F32>(values + first + i * kLanes)) * to_units);
    }
    sums = sum_lanes<4>(sums);
    worst = larger(worst, sums + swap_lanes<1>(sums));
  }
  // Each of the 32 values may have lost half a unit here, and may gain half a step in rounding.
  const int steps = (1023 - 16) * kUnit / (largest_lane(worst) + 16);
  // A whole number of steps: one huge outlier rotates into values that all have this magnitude.
  return largest * (127.0f / smaller(steps, 127));
}

template <typename Isa>
int int4_blocks(int depth) {
  return depth / kBlockBytes + 1 + Isa::kPairSums * divide_up(depth / kBlockBytes, kStartsPerBlock);
}

template <int kDistance = 1>
MOEKIT_INLINE U16 sum_pairs(U16 pairs) {
  if constexpr (kDistance >= kLanes) {
    return pairs;
  } else {
    return sum_pairs<2 * kDistance>(pairs + (U16)swap_lanes<kDistance>((U32)pairs));
  }
}

template <typename Isa>
void prepare_int4(Row row, int columns, float* work, uint8_t* token, ptrdiff_t stride) {
  const int depth = depth_of(columns), blocks = depth / kBlockBytes;
  rotate(row, columns, work);
  store(token + blocks * stride, round_row(work, depth, int4_range(work, depth), token, stride));
  if constexpr (Isa::kPairSums) {
    for (int block = 0; block < blocks; ++block) {
      U32 sums{};
      MOEKIT_UNROLL
      for (int i = 0; i < kBlockBytes; i += kVectorBytes) {
        sums = Isa::dot_pairs(sums, U8{} + kInt4Zero, load<U32>(token + block * stride + i));
      }
      store(token + pair_starts_offset(blocks, block, stride), ((U32)-sum_pairs((U16)sums))[0]);
    }
  }
}

inline int group_blocks(int depth) {
  return depth / kBlockBytes + divide_up(depth / kGroupSize, kGroupsPerBlock);
}

inline void prepare_groups(Row row, int columns, float*, uint8_t* token, ptrdiff_t stride) {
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
      for (int i = first; i < first + kGroupVectors; ++i) bits = larger(bits, magnitude_bits(v[i]));
      const float range = largest_lane_as_float(bits), inverse = inverse_step_for(range);
      MOEKIT_UNROLL
      for (int i = first; i < first + kGroupVectors; ++i) {
        q[i] = inverse ? round_to_int(v[i] * inverse) : I32{};
        sums += q[i];
      }
      sums = sum_lanes<4>(sums) * -kGroup4Zero;
      const int16_t low = sums[0] + sums[1], high = sums[2] + sums[3];
      store(token + (blocks + group / kGroupsPerBlock) * stride +
                group % kGroupsPerBlock * sizeof(GroupTrailer),
            GroupTrailer{step_for(range), low + high, {low, high}, 0});
    }
    store_bytes(token + block * stride, q);
  }
}

// Writes the blocks as float32 or bfloat16, and returns the largest magnitude.
template <Dtype kDtype>
float convert_row(Row row, int columns, uint8_t* blocks, ptrdiff_t stride) {
  I32 bits{};
  for (int first = 0; first < columns; first += kDepthStep) {
    F32 v[kStepVectors];
    load_step(row, columns, first, v);
    MOEKIT_UNROLL
    for (int i = 0; i < kStepVectors; ++i) {
      const int offset = i * kLanes * size_of(kDtype);
      store_floats(blocks + offset / kBlockBytes * stride + offset % kBlockBytes, kDtype, v[i]);
      bits = larger(bits, magnitude_bits(v[i]));
    }
    blocks += size_of(kDtype) * stride;
  }
  return largest_lane_as_float(bits);
}

template <Dtype kDtype>
void install_float_tokens(FormatKernels& kernels) {
  kernels.token_blocks = [](int depth) { return depth * size_of(kDtype) / kBlockBytes; };
  kernels.prepare = [](Row row, int columns, float*, uint8_t* token, ptrdiff_t stride) {
    convert_row<kDtype>(row, columns, token, stride);
  };
}

}  // namespace
}  // namespace moekit::cpu_moe
