// Hopper's products for quantised weights: of e4m3 values, and of a left operand in registers with
// any multiple of 32 columns up to 192.
#pragma once

#include "kernels/base/cuda/ptx/mma.cuh"

namespace moekit::ptx {

// clang-format off
#define MOEKIT_FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define MOEKIT_FIRST_32 MOEKIT_FIRST_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define MOEKIT_FIRST_48 MOEKIT_FIRST_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define MOEKIT_FIRST_64 MOEKIT_FIRST_48 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define MOEKIT_FIRST_80 MOEKIT_FIRST_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define MOEKIT_FIRST_96 MOEKIT_FIRST_80 \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"

// sums[64, 128] (+)= a[64, 32] * b[128, 32]^T in e4m3. The sums keep only about 14 bits.
template <bool kAdd>
__device__ __forceinline__ void wgmma_e4m3(float (&sums)[64], uint64_t a, uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" MOEKIT_FIRST_64 "},"
               " %64, %65, %66, 1, 1;"
               : MOEKIT_SUMS_32(sums, 0), MOEKIT_SUMS_32(sums, 32)
               : "l"(a), "l"(b), "n"(int{kAdd}));
}

#define MOEKIT_WORDS_8(d, i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3]), \
  "+r"(d[i + 4]), "+r"(d[i + 5]), "+r"(d[i + 6]), "+r"(d[i + 7])
#define MOEKIT_WORDS_32(d, i) MOEKIT_WORDS_8(d, i), MOEKIT_WORDS_8(d, i + 8), \
  MOEKIT_WORDS_8(d, i + 16), MOEKIT_WORDS_8(d, i + 24)
// Every width lists all the sums as operands, so that the other operands keep their numbers.
#define MOEKIT_WGMMA_AS(columns, count, types, signs) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns types " {" MOEKIT_FIRST_##count "}," \
               " {%96, %97, %98, %99}, %100, 1" signs ";" \
               : MOEKIT_WORDS_32(sums, 0), MOEKIT_WORDS_32(sums, 32), MOEKIT_WORDS_32(sums, 64) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define MOEKIT_WGMMA_OF(columns, count) \
  if constexpr (kColumns == columns && std::is_same_v<T, int8_t>) \
    MOEKIT_WGMMA_AS(columns, count, "k32.s32.u8.s8", ""); \
  if constexpr (kColumns == columns && std::is_same_v<T, half>) \
    MOEKIT_WGMMA_AS(columns, count, "k16.f32.f16.f16", ", 1, 1, 0"); \
  if constexpr (kColumns == columns && std::is_same_v<T, nv_bfloat16>) \
    MOEKIT_WGMMA_AS(columns, count, "k16.f32.bf16.bf16", ", 1, 1, 0");

// sums[64, kColumns] += a[64, 32 bytes] * b[kColumns, 32 bytes]^T. If `T` is int8_t, `a` is unsigned
// and the sums are int32. Otherwise they are the bits of float32.
template <typename T, int kColumns>
__device__ __forceinline__ void wgmma_columns(uint32_t (&sums)[96], const uint32_t (&a)[4],
                                              uint64_t b) {
  static_assert(kColumns % 32 == 0 && kColumns <= 192);
  MOEKIT_WGMMA_OF(32, 16) MOEKIT_WGMMA_OF(64, 32) MOEKIT_WGMMA_OF(96, 48)
  MOEKIT_WGMMA_OF(128, 64) MOEKIT_WGMMA_OF(160, 80) MOEKIT_WGMMA_OF(192, 96)
}
// clang-format on

template <int kCount>
__device__ __forceinline__ void fence_sums(uint32_t (&sums)[kCount]) {
#pragma unroll
  for (uint32_t& sum : sums) asm volatile("" : "+r"(sum)::"memory");
}

}  // namespace moekit::ptx
