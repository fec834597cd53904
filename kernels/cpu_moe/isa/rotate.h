// Reads a row as padded floats, plain or rotated as codebook.h defines.
#pragma once

#include "kernels/cpu_moe/isa/vector.h"

namespace moekit::cpu_moe {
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

// The butterflies that span a run of kSteps steps.
template <int kSteps>
inline void butterflies_across(float* run) {
  for (int lane = 0; lane < kDepthStep; lane += kLanes) {
    F32 v[kSteps];
    MOEKIT_UNROLL
    for (int i = 0; i < kSteps; ++i) v[i] = load<F32>(run + i * kDepthStep + lane);
    butterflies_between(v);
    MOEKIT_UNROLL
    for (int i = 0; i < kSteps; ++i) store(run + i * kDepthStep + lane, v[i]);
  }
}

inline void rotate(Row row, int columns, float* out) {
  static_assert(kMaxRotation == 8 * kDepthStep);
  const int depth = depth_of(columns);
  for (int start = 0, length; start < depth; start += length) {
    length = rotation_length(depth - start);
    // Scaling first keeps the sums from overflowing.
    const float norm = 1 / __builtin_sqrtf(length);
    for (int step = 0; step < length; step += kDepthStep) {
      F32 v[kStepVectors];
      load_step(row, columns, start + step, v);
      MOEKIT_UNROLL
      for (int i = 0; i < kStepVectors; ++i) {
        const F32 factor = load<F32>(kRotationSigns.sign + step + i * kLanes) * norm;
        v[i] = butterflies_within<1>(v[i] * factor, std::make_index_sequence<kLanes>());
      }
      butterflies_between(v);
      MOEKIT_UNROLL
      for (int i = 0; i < kStepVectors; ++i) store(out + start + step + i * kLanes, v[i]);
    }
    if (length == 2 * kDepthStep) butterflies_across<2>(out + start);
    if (length == 4 * kDepthStep) butterflies_across<4>(out + start);
    if (length == 8 * kDepthStep) butterflies_across<8>(out + start);
  }
}

}  // namespace
}  // namespace moekit::cpu_moe
