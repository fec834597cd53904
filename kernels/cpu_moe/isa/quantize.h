// Turns a token into the operand of each format's kernels.
//
// AVX2 adds products in 16 bits, so int8 and int4 shrink a token until those sums cannot overflow.
// Every ISA does the same, which gives them all the same bits.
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

MOEKIT_INLINE float largest_magnitude(I32 bits) {
  const int32_t largest = largest_lane(bits);
  return load<float>(&largest);
}

// With kPairs, the sums of neighbours count too.
template <bool kPairs = false>
inline float largest_magnitude(const float* values, int count) {
  I32 bits{};
  for (int i = 0; i < count; i += kLanes) {
    const F32 v = load<F32>(values + i);
    I32 here = magnitude_bits(v);
    if constexpr (kPairs) here = larger(here, magnitude_bits(v + swap_lanes<1>(v)));
    bits = larger(bits, here);
  }
  return largest_magnitude(bits);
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
  return {step_for(range), sum_lanes(sum)[0]};
}

// Two neighbours sum to at most 128, so their products with unsigned bytes sum within 16 bits.
inline float int8_range(const float* values, int depth) {
  return largest_magnitude<true>(values, depth);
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

template <float (*kRange)(const float*, int)>
void prepare_rotated(Row row, int columns, float* work, uint8_t* token, ptrdiff_t stride) {
  const int depth = depth_of(columns);
  rotate(row, columns, work);
  store(token + depth / kBlockBytes * stride,
        round_row(work, depth, kRange(work, depth), token, stride));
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
  prepare_rotated<int4_range>(row, columns, work, token, stride);
  if constexpr (Isa::kPairSums) {
    const int blocks = depth_of(columns) / kBlockBytes;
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
      const float range = largest_magnitude(bits), inverse = inverse_step_for(range);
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
  return largest_magnitude(bits);
}

template <Dtype kDtype>
void prepare_floats(Row row, int columns, float*, uint8_t* token, ptrdiff_t stride) {
  convert_row<kDtype>(row, columns, token, stride);
}

}  // namespace
}  // namespace moekit::cpu_moe
