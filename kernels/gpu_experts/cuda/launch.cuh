// Launches a kernel that may start before the previous one ends.
#pragma once

#include "kernels/base/cuda/runtime.cuh"

namespace moekit::gpu_experts {

// What a block gets on the consumer GPUs, and what is left of that beside 3 KB of static arrays.
constexpr int kBlockSharedBytes = 99 * 1024;
constexpr int kMaxSharedBytes = 96 * 1024;

template <typename Arguments>
void launch_early(void (*kernel)(Arguments), dim3 blocks, dim3 threads, int shared_bytes,
                  cudaStream_t stream, const Arguments& arguments, int shared_percent = 100) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  const int most = kBlockSharedBytes - attributes.sharedSizeBytes;
  if (attributes.maxDynamicSharedSizeBytes != most) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
    // Kernels that divide L1 and shared memory differently cannot share a multiprocessor.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               shared_percent));
  }
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  // Code that was compiled for an older GPU does not wait for the previous kernel.
  const unsigned can_wait = attributes.ptxVersion >= 90;
  const cudaLaunchConfig_t config{blocks, threads, size_t(shared_bytes), stream, &early, can_wait};
  check(cudaLaunchKernelEx(&config, kernel, arguments));
}

template <typename Arguments>
void launch_early(void (*kernel)(Arguments), int64_t blocks, int threads, int shared_bytes,
                  cudaStream_t stream, const Arguments& arguments) {
  if (blocks > INT32_MAX) throw std::runtime_error("the input is too large for one launch");
  launch_early(kernel, dim3(blocks), dim3(threads), shared_bytes, stream, arguments);
}

}  // namespace moekit::gpu_experts
