// The gated activations and their derivatives.
#pragma once

#include "kernels/gpu_moe/cuda/common.cuh"

namespace moekit {

// As in _library.py.
enum Activation { kSilu, kGelu, kGeluTanh, kGptOss };

struct Activated {
  float value;
  float by_gate;
  float by_up;
};

__device__ __forceinline__ float fast_exp(float z) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(z * 1.44269504f));
  return result;
}

__device__ __forceinline__ float sigmoid(float z) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.0f + fast_exp(-z)));
  return result;
}

// Each is gate * share(gate) * up. The compiler drops the derivatives where they go unused.
template <int kActivation>
__device__ __forceinline__ Activated activate(float gate, float up) {
  constexpr float kLimit = 7.0f;
  const bool gate_clamped = kActivation == kGptOss && gate > kLimit;
  const bool up_clamped = kActivation == kGptOss && fabsf(up) > kLimit;
  if constexpr (kActivation == kGptOss) {
    gate = gate_clamped ? kLimit : gate;  // fminf would swallow a NaN.
    up = (up_clamped ? copysignf(kLimit, up) : up) + 1.0f;
  }
  float share, slope;
  if constexpr (kActivation == kGelu) {
    share = 0.5f + 0.5f * erff(gate * 0.70710678f);
    slope = 0.39894228f * fast_exp(-0.5f * gate * gate);
  } else if constexpr (kActivation == kGeluTanh) {
    // (1 + tanh(z)) / 2 is sigmoid(2z).
    constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
    share = sigmoid(gate * (kLinear + kCubic * gate * gate));
    slope = (share - share * share) * (kLinear + 3.0f * kCubic * gate * gate);
  } else {
    constexpr float kScale = kActivation == kGptOss ? 1.702f : 1.0f;
    share = sigmoid(kScale * gate);
    slope = kScale * (share - share * share);
  }
  const float gated = gate * share;
  return {gated * up, gate_clamped ? 0.0f : (share + gate * slope) * up, up_clamped ? 0.0f : gated};
}

// Calls `body` with the activation as a compile-time constant.
template <typename Body>
void with_activation(int activation, Body body) {
  switch (activation) {
    case kSilu:
      return body(std::integral_constant<int, kSilu>{});
    case kGelu:
      return body(std::integral_constant<int, kGelu>{});
    case kGeluTanh:
      return body(std::integral_constant<int, kGeluTanh>{});
    case kGptOss:
      return body(std::integral_constant<int, kGptOss>{});
  }
  throw std::runtime_error("unknown activation");
}

}  // namespace moekit
