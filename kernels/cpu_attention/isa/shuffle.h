// Transposition of a square of vectors, from shuffles that are one instruction on every ISA.
#pragma once

#include "kernels/base/cpu/simd/vector.h"

namespace moekit::cpu_attention {
namespace {

// The even or odd units of `a`, then those of `b`. Units of 4 lanes move across the whole vector,
// and single lanes only within their 4.
template <int kUnit, int kOdd, size_t... kLane>
MOEKIT_INLINE F32 unzip(F32 a, F32 b, std::index_sequence<kLane...>) {
  constexpr auto source = [](uint32_t lane) -> uint32_t {
    constexpr uint32_t kSpan = kUnit == 1 ? 4 : kLanes;
    const uint32_t inner = (lane % kSpan / kUnit * 2 + kOdd) * kUnit + lane % kUnit;
    return lane / kSpan * kSpan + inner % kSpan + inner / kSpan * kLanes;
  };
#if defined(__clang__)
  return __builtin_shufflevector(a, b, source(kLane)...);
#else
  constexpr U32 kOrder = {source(kLane)...};
  return __builtin_shuffle(a, b, kOrder);
#endif
}

// The shuffle for step `kStep` of 1, 2, 4 and so on.
template <int kStep, int kOdd>
MOEKIT_INLINE F32 unzip(F32 a, F32 b) {
  return unzip<(kStep < 4 ? 1 : 4), kOdd>(a, b, std::make_index_sequence<kLanes>());
}

template <int kStep = 1>
MOEKIT_INLINE void transpose(F32 (&v)[kLanes]) {
  if constexpr (kStep < kLanes) {
    F32 next[kLanes];
    MOEKIT_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      next[i] = unzip<kStep, 0>(v[2 * i], v[2 * i + 1]);
      next[kLanes / 2 + i] = unzip<kStep, 1>(v[2 * i], v[2 * i + 1]);
    }
    MOEKIT_UNROLL
    for (int i = 0; i < kLanes; ++i) v[i] = next[i];
    transpose<2 * kStep>(v);
  }
}

// Lane i gets the sum of v[i].
template <int kStep = 1>
MOEKIT_INLINE F32 sum_each(F32 (&v)[kLanes]) {
  if constexpr (kStep < kLanes) {
    MOEKIT_UNROLL
    for (int i = 0; i < kLanes / kStep / 2; ++i) {
      v[i] = unzip<kStep, 0>(v[2 * i], v[2 * i + 1]) + unzip<kStep, 1>(v[2 * i], v[2 * i + 1]);
    }
    return sum_each<2 * kStep>(v);
  } else {
    return v[0];
  }
}

// Lane i gets the largest of the lanes that equal i modulo kPeriod.
template <int kPeriod>
MOEKIT_INLINE F32 largest_lanes(F32 v) {
  if constexpr (kPeriod >= kLanes) {
    return v;
  } else {
    return largest_lanes<2 * kPeriod>(larger(v, swap_lanes<kPeriod>(v)));
  }
}

}  // namespace
}  // namespace moekit::cpu_attention
