// What the step's kernels share: their types, loads and waits.
#pragma once

#include "kernels/base/cuda/early.cuh"
#include "kernels/base/cuda/warp.cuh"
#include "kernels/formats/dtype.h"

namespace moekit::gpu_decoder {

// Calls `body` with a value of the 16-bit type that `dtype` names.
template <typename Body>
void with_type(Dtype dtype, Body body) {
  if (dtype == Dtype::kBfloat16) return body(nv_bfloat16{});
  if (dtype == Dtype::kFloat16) return body(half{});
  throw std::runtime_error("the type must be bfloat16 or float16");
}

// A token's kernels are about as short as their launches, so each starts early, and touches only
// weights until every thread has called this.
__device__ __forceinline__ void wait_for_inputs() {
  allow_next_kernel();
  wait_for_previous_kernel();
}

template <typename T>
__device__ __forceinline__ uint4 load_8(const T* from, bool is_real) {
  return is_real ? *reinterpret_cast<const uint4*>(from) : uint4{};
}

}  // namespace moekit::gpu_decoder
