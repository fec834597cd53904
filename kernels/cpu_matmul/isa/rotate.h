// Reads a row as padded floats, plain or rotated as codebook.h defines.
#pragma once

#include "kernels/cpu_matmul/isa/lines.h"

namespace moekit::cpu_matmul {
namespace {

constexpr int kStepVectors = kDepthStep / kLanes;

// The 64 values from `first` on, with zeros past the row's end.
MOEKIT_INLINE void load_step(Row row, int columns, int first, F32 (&v)[kStepVectors]) {
  const int size = size_of(row.dtype);
  const int count = row.data ? smaller(columns - first, kDepthStep) : 0;
  const uint8_t* source = count ? static_cast<const uint8_t*>(row.data) + first * size : nullptr;
  uint8_t padded[kDepthStep * sizeof(float)];
  if (count < kDepthStep) {
    std::memset(padded, 0, sizeof padded);
    if (count) std::memcpy(padded, source, count * size);
    source = padded;
  }
  MOEKIT_UNROLL
  for (int i = 0; i < kStepVectors; ++i) v[i] = load_floats(source + i * kLanes * size, row.dtype);
}

template <int kDistance, size_t... kLane>
MOEKIT_INLINE F32 butterflies_within(F32 v, std::index_sequence<kLane...> lanes) {
  if constexpr (kDistance >= kLanes) {
    return v;
  } else {
    const U32 negate = {(kLane & kDistance ? 0x80000000u : 0u)...};
    return butterflies_within<2 * kDistance>(swap_lanes<kDistance>(v) + (F32)((U32)v ^ negate),
                                             lanes);
  }
}

template <int kCount>
MOEKIT_INLINE void butterflies_between(F32 (&v)[kCount]) {
  MOEKIT_UNROLL
  for (int distance = 1; distance < kCount; distance *= 2) {
    MOEKIT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (i & distance) continue;
      const F32 difference = v[i] - v[i + distance];
      v[i] += v[i + distance];
      v[i + distance] = difference;
    }
  }
}

// The butterflies among kCount steps that are `distance` steps apart, throughout a window. The
// first pass also applies the steps' signs, and scales them so that no sum overflows.
template <int kCount, bool kIsFirst>
inline void butterflies_across(float* window, int steps, int distance) {
  const float norm = 1 / __builtin_sqrtf(steps);
  const int gap = distance * kDepthStep;
  for (int start = 0; start < steps; start += kCount * distance) {
    float* values = window + start * kDepthStep;
    for (int lane = 0; lane < gap; lane += kLanes) {
      F32 v[kCount];
      MOEKIT_UNROLL
      for (int i = 0; i < kCount; ++i) {
        v[i] = load<F32>(values + i * gap + lane);
        if constexpr (kIsFirst) v[i] *= splat(kRotationSigns.sign[start % kSigns + i]) * norm;
      }
      butterflies_between(v);
      MOEKIT_UNROLL
      for (int i = 0; i < kCount; ++i) store(values + i * gap + lane, v[i]);
    }
  }
}

template <bool kIsFirst = true>
inline void mix_steps(float* window, int steps, int distance = 1) {
  if (steps == distance) {
    if constexpr (kIsFirst) butterflies_across<1, true>(window, steps, distance);
  } else if (steps == 2 * distance) {
    butterflies_across<2, kIsFirst>(window, steps, distance);
  } else if (steps == 4 * distance) {
    butterflies_across<4, kIsFirst>(window, steps, distance);
  } else {
    butterflies_across<8, kIsFirst>(window, steps, distance);
    mix_steps<false>(window, steps, 8 * distance);
  }
}

inline void rotate(Row row, int columns, float* out) {
  constexpr float kNorm = 0.125f;
  for (int first = 0; first < columns; first += kDepthStep) {
    F32 v[kStepVectors];
    load_step(row, columns, first, v);
    MOEKIT_UNROLL
    for (int i = 0; i < kStepVectors; ++i) {
      const F32 factor = load<F32>(kRotationSigns.sign + first % kSigns + i * kLanes) * kNorm;
      v[i] = butterflies_within<1>(v[i] * factor, std::make_index_sequence<kLanes>());
    }
    butterflies_between(v);
    MOEKIT_UNROLL
    for (int i = 0; i < kStepVectors; ++i) store(out + first + i * kLanes, v[i]);
  }
  const int steps = depth_of(columns) / kDepthStep, window = window_steps(steps);
  mix_steps(out, window);
  if (steps > window) mix_steps(out + (steps - window) * kDepthStep, window);
}

}  // namespace
}  // namespace moekit::cpu_matmul
