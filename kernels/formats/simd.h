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

template <Activation kRow>
MOEKIT_INLINE F32 gated(Gating<kRow>, F32 g, F32 u) {
  return gated<Gating<kRow>>(g, u);
}

MOEKIT_INLINE F32 capped(F32 v, float cap) {
  return cap == 0 ? v : hyperbolic_tangent(v * (1 / cap)) * cap;
}

MOEKIT_INLINE F32 gated(const CustomSilu& form, F32 g, F32 u) {
  g = smaller(splat(form.gate_limit), g);
  u = larger(splat(-form.up_limit), smaller(splat(form.up_limit), u));
  const F32 share = sigmoid(g * form.scale);
  return capped(g, form.gate_cap) * share * (capped(u, form.up_cap) + form.up_offset);
}

}  // namespace
}  // namespace moekit
