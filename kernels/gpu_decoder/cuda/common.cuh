// What the step's kernels share: their types, and a launch that overlaps the kernel before it.
#pragma once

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

// A token's kernels are about as short as their launches. From Hopper on, this lets a kernel start
// while the one before it runs, so it may touch only weights until it has called `wait_for_inputs`.
template <typename Call>
void launch_early(void (*kernel)(Call), const Call& call, int64_t blocks, int threads,
                  int shared_bytes, int device, cudaStream_t stream) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::runtime_error("the input is too large for one launch");
  int major = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), static_cast<size_t>(shared_bytes),
                                  stream,       &early,        major >= 9 ? 1u : 0u};
  check(cudaLaunchKernelEx(&config, kernel, call));
}

// Every thread must call this, or the next kernel could overtake the previous one.
__device__ __forceinline__ void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;\ngriddepcontrol.wait;" ::: "memory");
#endif
}

template <typename T>
__device__ __forceinline__ uint4 load_8(const T* from, bool is_real) {
  return is_real ? *reinterpret_cast<const uint4*>(from) : uint4{};
}

template <int kLanes = kWarp>
__device__ __forceinline__ float lane_max(float value) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

}  // namespace moekit::gpu_decoder
