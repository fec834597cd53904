#include "kernels/base/cpu/simd/avx512.h"
// The width comes first.
#include "kernels/collectives/codec_kernel.h"

namespace moekit::collectives {
namespace {

struct Avx512 {
  static I32 load_int8(const uint8_t* from) {
    return I32(_mm512_cvtepi8_epi32(load<__m128i>(from)));
  }

  // Through float16, as in codec_avx2.cc.
  static F32 load_e4m3(const uint8_t* from) {
    const __m256i top = _mm256_set1_epi16(0x4000);
    const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(from)), 7);
    const __m256i half = _mm256_andnot_si256(top, shifted);
    return _mm512_cvtph_ps(half | (_mm256_add_epi16(half, _mm256_set1_epi16(0x80)) & top)) * 256.0f;
  }

  static F32 load_e5m2(const uint8_t* from) {
    return _mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepu8_epi16(load<__m128i>(from)), 8));
  }

  static void store_uint8(uint8_t* to, I32 a, I32 b, I32 c, I32 d) {
    const __m512i bytes = _mm512_packus_epi16(_mm512_packus_epi32(__m512i(a), __m512i(b)),
                                              _mm512_packus_epi32(__m512i(c), __m512i(d)));
    const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    store(to, _mm512_permutexvar_epi32(order, bytes));
  }

  static void store_uint16(uint8_t* to, I32 a, I32 b) {
    const __m512i order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
    store(to, _mm512_permutexvar_epi64(order, _mm512_packus_epi32(__m512i(a), __m512i(b))));
  }
};

}  // namespace

void run_avx512(const Job& job, int64_t first, int64_t last) { run_with<Avx512>(job, first, last); }

}  // namespace moekit::collectives
