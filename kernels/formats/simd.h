// The dtypes and the activations on vectors.
#pragma once

#include "kernels/base/cpu/simd/math.h"
#include "kernels/formats/activation.h"
#include "kernels/formats/dtype.h"

namespace moekit {
namespace {

MOEKIT_INLINE F32 load_floats(const void* source, Dtype dtype) {
  if (dtype == Dtype::kBfloat16) return (F32)(load_widened(source) << 16);
  return dtype == Dtype::kFloat16 ? load_float16(source) : load<F32>(source);
}

MOEKIT_INLINE void store_floats(void* target, Dtype dtype, F32 v) {
  if (dtype == Dtype::kBfloat16) {
    const U32 bits = (U32)v;
    const U32 nearest_even = bits + 0x7fff + ((bits >> 16) & 1);
    store_low_halves(target, (v == v ? nearest_even : bits | 0x400000) >> 16);
  } else if (dtype == Dtype::kFloat16) {
    store_float16(target, v);
  } else {
    store(target, v);
  }
}

template <typename Gating>
MOEKIT_INLINE F32 gated(F32 g, F32 u) {
  if constexpr (Gating::kLimit != 0) {
    // In this order a NaN passes through the clamps.
    g = smaller(splat(Gating::kLimit), g);
    u = larger(splat(-Gating::kLimit), smaller(splat(Gating::kLimit), u));
  }
  if constexpr (Gating::kUpOffset != 0) u += Gating::kUpOffset;
  const F32 z = (Gating::kCubic != 0 ? g * (g * g * Gating::kCubic + 1) : g) * Gating::kScale;
  return g * (Gating::kCurve == Curve::kSigmoid ? sigmoid(z) : normal_cdf(z)) * u;
}

}  // namespace
}  // namespace moekit
