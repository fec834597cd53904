// Turns a token into the operand of each format's kernels.
//
// AVX2 adds products in 16 bits, which limits how finely int8 and int4 may round a token. Every ISA
// keeps to those limits, which gives them all the same bits.
#pragma once

#include "kernels/cpu_matmul/isa/rotate.h"

namespace moekit::cpu_matmul {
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
}  // namespace moekit::cpu_matmul
