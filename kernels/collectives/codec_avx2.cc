#include <immintrin.h>

#include "kernels/collectives/codec_kernel.h"

namespace moekit::collectives {
namespace {

struct Avx2 : Lanes<8> {
  static __m128i load_eight(const uint8_t* from) { return _mm_cvtsi64_si128(load<int64_t>(from)); }

  static Ints load_int8(const uint8_t* from) {
    return Ints(_mm256_cvtepi8_epi32(load_eight(from)));
  }

  static Ints load_uint16(const uint8_t* from) {
    return Ints(_mm256_cvtepu16_epi32(load<__m128i>(from)));
  }

  static Floats load_float16(const uint8_t* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

  // Shifted into a float16, a code is 1/256 of its value. Adding one carries only from NaN's code
  // into the exponent's top bit, which makes that a float16 NaN.
  static Floats load_e4m3(const uint8_t* from) {
    const __m128i top = _mm_set1_epi16(0x4000);
    const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(load_eight(from)), 7);
    const __m128i half = _mm_andnot_si128(top, shifted);
    return _mm256_cvtph_ps(half | (_mm_add_epi16(half, _mm_set1_epi16(0x80)) & top)) * 256.0f;
  }

  static Floats load_e5m2(const uint8_t* from) {
    return _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), load_eight(from)));
  }

  static void store_uint8(uint8_t* to, Ints a, Ints b, Ints c, Ints d) {
    const __m256i bytes = _mm256_packus_epi16(_mm256_packus_epi32(__m256i(a), __m256i(b)),
                                              _mm256_packus_epi32(__m256i(c), __m256i(d)));
    store(to, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }

  static void store_uint16(uint8_t* to, Ints a, Ints b) {
    store(to, _mm256_permute4x64_epi64(_mm256_packus_epi32(__m256i(a), __m256i(b)), 0xd8));
  }

  static void store_float16(uint8_t* to, Floats value) {
    store(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }

  static int32_t maximum(Ints value) {
    __m128i most = _mm_max_epi32(_mm256_castsi256_si128(__m256i(value)),
                                 _mm256_extracti128_si256(__m256i(value), 1));
    most = _mm_max_epi32(most, _mm_shuffle_epi32(most, 0x4e));
    return _mm_cvtsi128_si32(_mm_max_epi32(most, _mm_shuffle_epi32(most, 0xb1)));
  }
};

}  // namespace

void run_avx2(const Job& job, int64_t first, int64_t last) { run_with<Avx2>(job, first, last); }

}  // namespace moekit::collectives
