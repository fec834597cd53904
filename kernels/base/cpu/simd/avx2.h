// The primitives at 32 bytes, from AVX2, FMA and F16C.
#pragma once

#define MOEKIT_VECTOR_BYTES 32

#include <immintrin.h>

#include "kernels/base/cpu/simd/vector.h"

namespace moekit {
namespace {

inline U32 load_widened(const void* source) {
  return (U32)_mm256_cvtepu16_epi32(load<__m128i>(source));
}

inline void store_low_halves(void* target, U32 values) {
  store(target, _mm_packus_epi32(_mm256_castsi256_si128((__m256i)values),
                                 _mm256_extracti128_si256((__m256i)values, 1)));
}

inline F32 load_float16(const void* source) { return (F32)_mm256_cvtph_ps(load<__m128i>(source)); }

inline void store_float16(void* target, F32 values) {
  store(target, _mm256_cvtps_ph((__m256)values, _MM_FROUND_TO_NEAREST_INT));
}

inline I8 narrow(I32 a, I32 b, I32 c, I32 d) {
  const __m256i by_halves = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)a, (__m256i)b),
                                               _mm256_packs_epi32((__m256i)c, (__m256i)d));
  return (I8)_mm256_permutevar8x32_epi32(by_halves, (__m256i)U32{0, 4, 1, 5, 2, 6, 3, 7});
}

inline U8 lookup(U8 tables, U8 indices) {
  return (U8)_mm256_shuffle_epi8((__m256i)tables, (__m256i)indices);
}

inline F32 multiply_add(F32 a, F32 b, F32 sum) {
  return (F32)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)sum);
}

}  // namespace
}  // namespace moekit
