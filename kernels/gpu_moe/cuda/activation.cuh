// The formula of formats/activations.def, and its derivatives.
#pragma once

#include "kernels/base/cuda/warp.cuh"
#include "kernels/formats/activation.h"

namespace moekit {

struct Activated {
  float value, by_gate, by_up;
};

__device__ __forceinline__ float fast_exp(float z) { return fast_exp2(z * 1.44269504f); }

__device__ __forceinline__ float sigmoid(float z) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.0f + fast_exp(-z)));
  return result;
}

// The compiler drops the derivatives where they go unused.
template <Activation kRow>
__device__ __forceinline__ Activated activate(Gating<kRow>, float gate, float up) {
  using G = Gating<kRow>;
  constexpr float kLimit = G::kLimit, kScale = G::kScale, kCubic = kScale * G::kCubic;
  const bool gate_clamped = kLimit > 0 && gate > kLimit;
  const bool up_clamped = kLimit > 0 && fabsf(up) > kLimit;
  gate = gate_clamped ? kLimit : gate;  // fminf would swallow a NaN.
  up = up_clamped ? copysignf(kLimit, up) : up;
  if constexpr (G::kUpOffset != 0) up += G::kUpOffset;
  const float z = kCubic == 0 ? kScale * gate : gate * (kScale + kCubic * gate * gate);
  float curve, slope;
  if constexpr (G::kCurve == Curve::kNormalCdf) {
    curve = 0.5f + 0.5f * erff(z * 0.70710678f);
    slope = 0.39894228f * fast_exp(-0.5f * z * z);
  } else {
    curve = sigmoid(z);
    slope = curve - curve * curve;
  }
  slope *= kCubic == 0 ? kScale : kScale + 3.0f * kCubic * gate * gate;
  const float gated = gate * curve;
  return {gated * up, gate_clamped ? 0.0f : (curve + gate * slope) * up, up_clamped ? 0.0f : gated};
}

// Replaces `value` by cap * tanh(value / cap), and returns the slope of that.
__device__ __forceinline__ float apply_cap(float& value, float cap) {
  if (cap == 0) return 1.0f;
  const float z = __fdividef(value, cap), z2 = z * z;
  // Near 0 the difference would cancel, so the series takes over.
  const float series = z * (1.0f + z2 * (z2 * (2.0f / 15) - 1.0f / 3));
  const float tangent = z2 < 0.01f ? series : 2.0f * sigmoid(2.0f * z) - 1.0f;
  value = cap * tangent;
  return 1.0f - tangent * tangent;
}

__device__ __forceinline__ Activated activate(const CustomSilu& form, float gate, float up) {
  const bool gate_clamped = gate > form.gate_limit, up_clamped = fabsf(up) > form.up_limit;
  gate = gate_clamped ? form.gate_limit : gate;
  up = up_clamped ? copysignf(form.up_limit, up) : up;
  const float curve = sigmoid(form.scale * gate), slope = form.scale * (curve - curve * curve);
  const float gate_slope = apply_cap(gate, form.gate_cap), up_slope = apply_cap(up, form.up_cap);
  up += form.up_offset;
  const float gated = gate * curve, by_gate = (gate_slope * curve + gate * slope) * up;
  return {gated * up, gate_clamped ? 0.0f : by_gate, up_clamped ? 0.0f : gated * up_slope};
}

}  // namespace moekit
