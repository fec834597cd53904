// The online softmax, on scores in base 2 that lie in registers as a matrix product leaves them.
#pragma once

#include <math_constants.h>

#include "kernels/sparse_kv/hopper/layout.cuh"

namespace moekit::sparse_kv {

// Weights may reach 2^8 before the running maximum moves, so most tiles rescale nothing.
constexpr float kExponentMargin = 8.0f;
constexpr uint32_t kExponentOfOne = 127;

__device__ inline float power_of_two(uint32_t field) { return __uint_as_float(field << 23); }

// A hole's weight is zero, but what TMA left in its row may be NaN.
__device__ inline void zero_holes(uint8_t* tile, uint64_t real_rows) {
#pragma unroll 1
  for (int row = threadIdx.x / 8; row < kTileRows; row += kWarpgroup / 8) {
    if (real_rows >> row & 1) continue;
    uint8_t* first = tile + swizzled(row, threadIdx.x % 8, kBandBytes);
#pragma unroll
    for (int atom = 0; atom < kLatentAtoms; ++atom) {
      *reinterpret_cast<uint4*>(first + atom * kAtomBytes) = uint4{};
    }
  }
}

// Called by the score warpgroup. The thread's scores start at the tile's row `first_token`.
template <int kCount>
__device__ void mask_holes(float (&scores)[kCount], int first_token, Shared& shared, int stage) {
  const uint64_t real_rows = shared.real_rows[stage];
  if (!~real_rows) return;
  const uint64_t mine = real_rows >> (first_token + first_column());
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (!(mine >> (i / 4 * 8 + i % 2) & 1)) scores[i] = -CUDART_INF_F;
  }
  zero_holes(shared.tiles[stage], real_rows);
}

// Over the four threads that share the first (0) or second (1) row.
template <int kRow, int kCount>
__device__ float row_maximum(const float (&scores)[kCount]) {
  float largest = -CUDART_INF_F;
#pragma unroll
  for (int i = 2 * kRow; i < kCount; i += 4) {
    largest = fmaxf(largest, fmaxf(scores[i], scores[i + 1]));
  }
  largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
  return fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
}

__device__ inline float row_total(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

// Raises a row's exponent if its largest score needs that. Returns the power of two by which
// everything summed before must be multiplied.
__device__ inline uint32_t update_maximum(float largest, float& exponent) {
  const float before = exponent;
  if (largest - exponent > kExponentMargin) exponent = ceilf(largest);
  return __float2uint_rn(before - exponent + kExponentOfOne);  // Saturates at zero.
}

// Turns the thread's eight scores of 16 tokens into weights, and adds them to `sum`.
template <typename Element>
__device__ void weigh(uint32_t (&pairs)[4], const float* scores, const float (&exponent)[2],
                      float (&sum)[2]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    pairs[i] = pack<Element>(fast_exp2(scores[2 * i] - exponent[i % 2]),
                             fast_exp2(scores[2 * i + 1] - exponent[i % 2]));
    // Summed as rounded, so that a dominant weight's rounding cancels in the quotient.
    const float2 rounded = unpack<Element>(pairs[i]);
    sum[i % 2] += rounded.x + rounded.y;
  }
}

}  // namespace moekit::sparse_kv
