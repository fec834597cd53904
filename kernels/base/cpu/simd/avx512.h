// The primitives at 64 bytes, from AVX-512 F and BW.
#pragma once

#define MOEKIT_VECTOR_BYTES 64

// GCC 12 warns about the deliberately undefined operands in its own AVX-512 intrinsics.
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif

#include <immintrin.h>

#include "kernels/base/cpu/simd/vector.h"

namespace moekit {
namespace {

inline U32 load_widened(const void* source) {
  return (U32)_mm512_cvtepu16_epi32(load<__m256i>(source));
}

inline void store_low_halves(void* target, U32 values) {
  store(target, _mm512_cvtepi32_epi16((__m512i)values));
}

inline F32 load_float16(const void* source) { return (F32)_mm512_cvtph_ps(load<__m256i>(source)); }

inline void store_float16(void* target, F32 values) {
  store(target, _mm512_cvtps_ph((__m512)values, _MM_FROUND_TO_NEAREST_INT));
}

inline I8 narrow(I32 a, I32 b, I32 c, I32 d) {
  const __m512i by_quarters = _mm512_packs_epi16(_mm512_packs_epi32((__m512i)a, (__m512i)b),
                                                 _mm512_packs_epi32((__m512i)c, (__m512i)d));
  const U32 order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return (I8)_mm512_permutexvar_epi32((__m512i)order, by_quarters);
}

inline U8 lookup(U8 tables, U8 indices) {
  return (U8)_mm512_shuffle_epi8((__m512i)tables, (__m512i)indices);
}

inline F32 multiply_add(F32 a, F32 b, F32 sum) {
  return (F32)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)sum);
}

}  // namespace
}  // namespace moekit
