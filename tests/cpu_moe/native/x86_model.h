// The AVX-VNNI, AVX-512 and AMX instructions that the kernels use, written for an AVX2 CPU.
// The build puts this before an ISA file, whose logic can
// then be tested without the hardware. An intrinsic that is missing here fails to compile.
#pragma once

#include <immintrin.h>

#include <cstdint>

#include "tests/cpu_moe/native/dot_model.h"

namespace moekit::testing::model {

namespace {

template <typename Half>
struct Halves {
  Half low, high;
};

template <typename To, typename From>
To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

inline Halves<__m256i> split(__m512i v) { return same_bits<Halves<__m256i>>(v); }
inline Halves<__m256> split(__m512 v) { return same_bits<Halves<__m256>>(v); }
inline Halves<__m128i> split(__m256i v) { return same_bits<Halves<__m128i>>(v); }
inline __m512i join(__m256i low, __m256i high) {
  return same_bits<__m512i>(Halves<__m256i>{low, high});
}
inline __m512 join(__m256 low, __m256 high) { return same_bits<__m512>(Halves<__m256>{low, high}); }

// For instructions that never cross a 128-bit lane.
#define MOEKIT_BY_HALVES(instruction, a, b) \
  join(instruction(split(a).low, split(b).low), instruction(split(a).high, split(b).high))

inline __m512i packs_epi16(__m512i a, __m512i b) {
  return MOEKIT_BY_HALVES(_mm256_packs_epi16, a, b);
}
inline __m512i packs_epi32(__m512i a, __m512i b) {
  return MOEKIT_BY_HALVES(_mm256_packs_epi32, a, b);
}
inline __m512i shuffle_epi8(__m512i a, __m512i b) {
  return MOEKIT_BY_HALVES(_mm256_shuffle_epi8, a, b);
}

inline __m512 fmadd_ps(__m512 a, __m512 b, __m512 c) {
  return join(_mm256_fmadd_ps(split(a).low, split(b).low, split(c).low),
              _mm256_fmadd_ps(split(a).high, split(b).high, split(c).high));
}

inline __m512i cvtepu16_epi32(__m256i v) {
  return join(_mm256_cvtepu16_epi32(split(v).low), _mm256_cvtepu16_epi32(split(v).high));
}

inline __m256i cvtepi32_epi16(__m512i v) {
  __v16hi narrow;
  for (int i = 0; i < 16; ++i) narrow[i] = static_cast<int16_t>(((__v16si)v)[i]);
  return (__m256i)narrow;
}

inline __m512 cvtph_ps(__m256i v) {
  return join(_mm256_cvtph_ps(split(v).low), _mm256_cvtph_ps(split(v).high));
}

template <int kRounding>
__m256i cvtps_ph(__m512 v) {
  return _mm256_set_m128i(_mm256_cvtps_ph(split(v).high, kRounding),
                          _mm256_cvtps_ph(split(v).low, kRounding));
}

inline __m512i permutexvar_epi32(__m512i order, __m512i v) {
  __v16si permuted;
  for (int i = 0; i < 16; ++i) permuted[i] = ((__v16si)v)[((__v16si)order)[i] & 15];
  return (__m512i)permuted;
}

// The upper half is undefined, so it gets bits that no kernel could want.
inline __m512i castsi256_si512(__m256i v) { return join(v, _mm256_set1_epi8(0x5a)); }

inline __m512i inserti64x4(__m512i v, __m256i half, int high) {
  return high ? join(split(v).low, half) : join(half, split(v).high);
}

template <typename Vector>
Vector dpbusd_epi32(Vector sums, Vector unsigned_bytes, Vector signed_bytes) {
  dot_bytes(&sums, &unsigned_bytes, &signed_bytes, sizeof sums / 4);
  return sums;
}

inline __m512 dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  dot_bf16(&sums, &a, &b, 16);
  return sums;
}

}  // namespace
}  // namespace moekit::testing::model

// Some of these are macros in GCC's headers, depending on the optimisation level.
#undef _mm512_cvtps_ph
#undef _mm512_inserti64x4
#undef _tile_dpbf16ps
#undef _tile_dpbsud
#undef _tile_loadconfig
#undef _tile_loadd
#undef _tile_release
#undef _tile_stored
#undef _tile_stream_loadd
#undef _tile_zero

#define _mm256_dpbusd_avx_epi32 moekit::testing::model::dpbusd_epi32
#define _mm512_castsi256_si512 moekit::testing::model::castsi256_si512
#define _mm512_cvtepi32_epi16 moekit::testing::model::cvtepi32_epi16
#define _mm512_cvtepu16_epi32 moekit::testing::model::cvtepu16_epi32
#define _mm512_cvtph_ps moekit::testing::model::cvtph_ps
#define _mm512_cvtps_ph(v, rounding) moekit::testing::model::cvtps_ph<rounding>(v)
#define _mm512_dpbf16_ps moekit::testing::model::dpbf16_ps
#define _mm512_dpbusd_epi32 moekit::testing::model::dpbusd_epi32
#define _mm512_fmadd_ps moekit::testing::model::fmadd_ps
#define _mm512_inserti64x4 moekit::testing::model::inserti64x4
#define _mm512_packs_epi16 moekit::testing::model::packs_epi16
#define _mm512_packs_epi32 moekit::testing::model::packs_epi32
#define _mm512_permutexvar_epi32 moekit::testing::model::permutexvar_epi32
#define _mm512_shuffle_epi8 moekit::testing::model::shuffle_epi8
#define _tile_dpbf16ps moekit::testing::model::tile_dot_bf16
#define _tile_dpbsud moekit::testing::model::tile_dot_bytes
#define _tile_loadconfig moekit::testing::model::load_tile_config
#define _tile_loadd moekit::testing::model::load_tile
#define _tile_release moekit::testing::model::release_tiles
#define _tile_stored moekit::testing::model::store_tile
#define _tile_stream_loadd moekit::testing::model::load_tile
#define _tile_zero moekit::testing::model::zero_tile
