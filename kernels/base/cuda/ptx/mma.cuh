// The tensor cores' products of 16-bit values, summed in float32. `T` is half or nv_bfloat16.
#pragma once

#include "kernels/base/cuda/runtime.cuh"

namespace moekit::ptx {

// Describes a wgmma operand in shared memory. With the 128-byte swizzle (1, where 0 is none),
// `leading` is the bytes from 64 columns to the next, and `stride` from 8 rows to the next.
__device__ __forceinline__ uint64_t descriptor(uint32_t address, uint64_t leading, uint64_t stride,
                                               uint64_t swizzle = 1) {
  return swizzle << 62 | stride >> 4 << 32 | leading >> 4 << 16 | (address & 0x3ffff) >> 4;
}

__device__ __forceinline__ uint64_t advance(uint64_t descriptor, int bytes) {
  return (descriptor & ~0xffffffffull) | (static_cast<uint32_t>(descriptor) + (bytes >> 4));
}

__device__ __forceinline__ void begin_mmas() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_mmas() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wait_for_mmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of the sums across the asynchronous products.
template <int kCount>
__device__ __forceinline__ void fence_sums(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// An asm statement takes only literal text and a written-out operand list.
// clang-format off
#define MOEKIT_LIST_32 \
  "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
  "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}"
#define MOEKIT_LIST_128 \
  "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
  "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, " \
  "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, " \
  "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, " \
  "%70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, " \
  "%87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, " \
  "%103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, " \
  "%117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127}"
#define MOEKIT_SUMS_4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define MOEKIT_SUMS_16(d, i) \
  MOEKIT_SUMS_4(d, i), MOEKIT_SUMS_4(d, i + 4), MOEKIT_SUMS_4(d, i + 8), MOEKIT_SUMS_4(d, i + 12)
#define MOEKIT_SUMS_32(d, i) MOEKIT_SUMS_16(d, i), MOEKIT_SUMS_16(d, i + 16)
#define MOEKIT_SUMS_128(d) \
  MOEKIT_SUMS_32(d, 0), MOEKIT_SUMS_32(d, 32), MOEKIT_SUMS_32(d, 64), MOEKIT_SUMS_32(d, 96)
#define MOEKIT_WGMMA(before, shape, ...) \
  if constexpr (std::is_same_v<T, half>) { \
    asm volatile(before "wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " __VA_ARGS__); \
  } else { \
    asm volatile(before "wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " __VA_ARGS__); \
  }

// sums[64, 64] (+)= a[64, 16] * b[64, 16]^T, with `a` in shared memory.
template <typename T, bool kAdd>
__device__ __forceinline__ void wgmma_64(float (&sums)[32], uint64_t a, uint64_t b) {
  MOEKIT_WGMMA("", "m64n64k16", MOEKIT_LIST_32 ", %32, %33, %34, 1, 1, 0, 0;"
               : MOEKIT_SUMS_32(sums, 0) : "l"(a), "l"(b), "n"(int{kAdd}))
}

// sums[64, 64] += a[64, 16] * b[64, 16]^T, with `a` in registers.
template <typename T>
__device__ __forceinline__ void wgmma_64(float (&sums)[32], const uint32_t (&a)[4], uint64_t b) {
  MOEKIT_WGMMA("", "m64n64k16", MOEKIT_LIST_32 ", {%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
               : MOEKIT_SUMS_32(sums, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
}

// sums[64, 256] (+)= a[64, 16] * b[256, 16]^T. A transposed operand has its depth as rows.
template <typename T, bool kTransposeA, bool kTransposeB>
__device__ __forceinline__ void wgmma_256(float (&sums)[128], uint64_t a, uint64_t b, bool add) {
  MOEKIT_WGMMA("{\n.reg .pred add;\nsetp.ne.b32 add, %130, 0;\n", "m64n256k16",
               MOEKIT_LIST_128 ", %128, %129, add, 1, 1, %131, %132;\n}" : MOEKIT_SUMS_128(sums)
               : "l"(a), "l"(b), "r"(int{add}), "n"(int{kTransposeA}), "n"(int{kTransposeB}))
}

#define MOEKIT_MMA(types)                                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32"                                     \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                        \
      : MOEKIT_SUMS_4(sums, 2 * i)                                                              \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[i]), "r"(b[i + 1]))

// sums[16, 16] += a[16, 16] * b[16, 16], by one warp and all in registers.
template <typename T>
__device__ void mma_16(float* sums, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    if constexpr (std::is_same_v<T, half>) MOEKIT_MMA("f16.f16");
    if constexpr (std::is_same_v<T, nv_bfloat16>) MOEKIT_MMA("bf16.bf16");
  }
}
// clang-format on

}  // namespace moekit::ptx
