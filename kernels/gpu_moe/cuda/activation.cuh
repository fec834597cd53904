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

// `G` is a `Gating`. The compiler drops the derivatives where they go unused.
template <typename G>
__device__ __forceinline__ Activated activate(float gate, float up) {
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

}  // namespace moekit
