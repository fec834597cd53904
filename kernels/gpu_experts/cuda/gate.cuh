// Any activation, chosen at run time, which saves a copy of each kernel for each.
#pragma once

#include "kernels/gpu_moe/cuda/activation.cuh"

namespace moekit::gpu_experts {

struct Gate {
  Activation activation;
  CustomSilu custom;

  // ReLU squared ignores `gate`.
  template <int kCount>
  __device__ __forceinline__ void apply(const float (&gate)[kCount], float (&up)[kCount]) const {
    const auto with = [&](const auto& gating) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) up[i] = activate(gating, gate[i], up[i]).value;
    };
#define ACTIVATION(id, ...) \
  if (activation == Activation::id) return with(Gating<Activation::id>{});
#include "kernels/formats/activations.def"
#undef ACTIVATION
    if (activation == Activation::kCustomSilu) return with(custom);
#pragma unroll
    for (float& value : up) value = value < 0 ? 0.0f : value * value;
  }
};

}  // namespace moekit::gpu_experts
