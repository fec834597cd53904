// Launches a kernel that may start before the previous one ends.
#pragma once

#include "kernels/base/cuda/runtime.cuh"

namespace moekit::gpu_experts {

// What a block gets on the consumer GPUs, less the kernels' static arrays.
constexpr int kMaxSharedBytes = 96 * 1024;

template <typename Arguments>
void launch_early(void (*kernel)(Arguments), int64_t blocks, int threads, int shared_bytes,
                  cudaStream_t stream, const Arguments& arguments, int shared_percent = 100) {
  if (blocks > INT32_MAX) throw std::runtime_error("the input is too large for one launch");
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  if (attributes.maxDynamicSharedSizeBytes != kMaxSharedBytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               kMaxSharedBytes));
    // Kernels that divide L1 and shared memory differently cannot share a multiprocessor.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               shared_percent));
  }
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  // Code that was compiled for an older GPU does not wait for the previous kernel.
  const unsigned can_wait = attributes.ptxVersion >= 90;
  const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), size_t(shared_bytes),
                                  stream,       &early,        can_wait};
  check(cudaLaunchKernelEx(&config, kernel, arguments));
}

}  // namespace moekit::gpu_experts
