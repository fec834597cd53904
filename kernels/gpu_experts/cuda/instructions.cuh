// Single instructions that every GPU since Ampere has.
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

// These start a copy to shared memory under a predicate, which costs less than a branch. They take
// no cache policy: where part of `to` is uniform, ptxas 13.0 makes that an illegal instruction.
#define MOEKIT_COPY_IF(instruction)                                                         \
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p " instruction ";\n}" ::"r"(to), \
               "l"(from), "r"(int{wanted})                                                  \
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
