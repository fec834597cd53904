// Single instructions that every GPU since Ampere has, and hints that the older ones leave out.
#pragma once

#include "kernels/base/cuda/early.cuh"
#include "kernels/base/cuda/ptx/copy.cuh"
#include "kernels/base/cuda/warp.cuh"

namespace moekit::gpu_experts {

// Each nibble of the selector's low half picks one of 8 bytes. With its top bit set, it gives 0 or
// 255, by that byte's sign.
__device__ __forceinline__ uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(low) : "r"(low), "r"(high), "r"(selector));
  return low;
}

// sums[16, 8] += a[16, 32] * b[32, 8], of unsigned and signed bytes.
__device__ __forceinline__ void mma(int* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// sums[16, 8] += a[16, 16] * b[16, 8], of float16.
__device__ __forceinline__ void mma(float* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same, of bfloat16.
__device__ __forceinline__ void mma_bf16(float* sums, const uint32_t (&a)[4], uint32_t b0,
                                         uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// sums[16, 8] += a[16, 32] * b[32, 8], of e4m3. Ampere does not have it.
__device__ __forceinline__ void mma_e4m3(float* sums, const uint32_t (&a)[4], uint32_t b0,
                                         uint32_t b1) {
#if __CUDA_ARCH__ >= 890
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
  __trap();
#endif
}

// Rounds to the nearest finite e4m3. Ampere does not have it.
__device__ __forceinline__ uint32_t pack_e4m3(float low, float high) {
  uint16_t pair = 0;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
#endif
  return pair;
}

// These start a copy to shared memory under a predicate, which costs less than a branch.
#define MOEKIT_COPY_IF(instruction, ...)                                                    \
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p " instruction ";\n}" ::"r"(to), \
               "l"(from), "r"(int{wanted}), ##__VA_ARGS__                                   \
               : "memory")

__device__ __forceinline__ void copy_4_if(bool wanted, uint32_t to, const void* from) {
  MOEKIT_COPY_IF("cp.async.ca.shared.global [%0], [%1], 4");
}

__device__ __forceinline__ void copy_8_if(bool wanted, uint32_t to, const void* from) {
  MOEKIT_COPY_IF("cp.async.ca.shared.global [%0], [%1], 8");
}

// `kPrefetch` also brings the 256 bytes around them to L2.
template <bool kPrefetch = false>
__device__ __forceinline__ void copy_16_if(bool wanted, uint32_t to, const void* from) {
  if constexpr (kPrefetch) MOEKIT_COPY_IF("cp.async.cg.shared.global.L2::256B [%0], [%1], 16");
  if constexpr (!kPrefetch) MOEKIT_COPY_IF("cp.async.cg.shared.global [%0], [%1], 16");
}

// A shared address in which the compiler can find no part that the lanes have in common. ptxas 13.0
// would keep that in a uniform register, and with a cache policy the copy is then an illegal
// instruction. The whole warp must make one together.
struct LaneAddress {
  uint32_t value;

  __device__ __forceinline__ explicit LaneAddress(uint32_t address)
      : value(__shfl_sync(kAllLanes, address, threadIdx.x)) {}
};

// For weights that are read once, which then leave L2 first. `offset` must be a constant.
__device__ __forceinline__ void copy_once_if(bool wanted, LaneAddress base, int offset,
                                             const void* from) {
  const uint32_t to = base.value + offset;
  MOEKIT_COPY_IF("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %3",
                 "l"(ptx::evict_first()));
}

// Brings a multiple of 16 bytes to L2, from Hopper on.
__device__ __forceinline__ void prefetch_bytes(const void* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// Waits for the end of an mbarrier's phase of this parity. Before Hopper, a thread has to poll.
__device__ __forceinline__ void wait_for_phase(uint32_t barrier, int parity) {
#if __CUDA_ARCH__ >= 900
  ptx::wait(barrier, parity);
#else
  for (int has_ended;; __nanosleep(20)) {
    asm volatile(
        "{\n.reg .pred p;\nmbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\n"
        "selp.b32 %0, 1, 0, p;\n}"
        : "=r"(has_ended)
        : "r"(barrier), "r"(parity)
        : "memory");
    if (has_ended) return;
  }
#endif
}

// Keeps an address in registers, where the compiler would work it out again in each iteration.
template <typename T>
__device__ __forceinline__ const T* pinned(const T* global) {
  asm("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wait_for_commits() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace moekit::gpu_experts
