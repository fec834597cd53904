// Kernels that, from Hopper on, may start before the stream's previous kernel ends.
#pragma once

#include "kernels/base/cuda/runtime.cuh"

namespace moekit {

// What a block gets on the consumer GPUs.
constexpr int kBlockSharedBytes = 99 * 1024;

// The percentage of a multiprocessor's L1 that becomes shared memory. Kernels that divide it
// differently cannot share a multiprocessor.
constexpr int kMostShared = cudaSharedmemCarveoutMaxShared;
constexpr int kAnyShared = cudaSharedmemCarveoutDefault;

// Until it has called `wait_for_previous_kernel`, the kernel may touch nothing that the previous
// one writes, and write nothing that it reads.
template <typename Call>
void launch_early(void (*kernel)(Call), dim3 blocks, dim3 threads, int shared_bytes,
                  cudaStream_t stream, const Call& call, int shared_percent = kMostShared) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  const int most = kBlockSharedBytes - attributes.sharedSizeBytes;
  if (attributes.maxDynamicSharedSizeBytes != most) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               shared_percent));
  }
  cudaLaunchAttribute early = early_start();
  // Code that was compiled for an older GPU does not wait for the previous kernel.
  const unsigned can_wait = attributes.ptxVersion >= 90;
  const cudaLaunchConfig_t config{blocks, threads, size_t(shared_bytes), stream, &early, can_wait};
  check(cudaLaunchKernelEx(&config, kernel, call));
}

template <typename Call>
void launch_early(void (*kernel)(Call), int64_t blocks, int threads, int shared_bytes,
                  cudaStream_t stream, const Call& call, int shared_percent = kMostShared) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::runtime_error("the input is too large for one launch");
  launch_early(kernel, dim3(blocks), dim3(threads), shared_bytes, stream, call, shared_percent);
}

// Lets the stream's next kernel start once every block of this one has said so.
__device__ __forceinline__ void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Some block of every kernel must call this, or the next could overtake the previous one.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Ends a kernel that shares no memory with the previous one, and so may run beside it.
__device__ __forceinline__ void end_after_previous_kernel() {
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) wait_for_previous_kernel();
}

}  // namespace moekit
