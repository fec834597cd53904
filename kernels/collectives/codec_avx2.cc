#include "kernels/base/cpu/simd/avx2.h"
// The width comes first.
#include "kernels/collectives/codec_kernel.h"

namespace moekit::collectives {
namespace {

struct Avx2 {
  static __m128i load_eight(const uint8_t* from) { return _mm_cvtsi64_si128(load<int64_t>(from)); }

  static I32 load_int8(const uint8_t* from) { return I32(_mm256_cvtepi8_epi32(load_eight(from))); }

  // Shifted into a float16, a code is 1/256 of its value. Adding one carries only from NaN's code
  // into the exponent's top bit, which makes that a float16 NaN.
  static F32 load_e4m3(const uint8_t* from) {
    const __m128i top = _mm_set1_epi16(0x4000);
    const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(load_eight(from)), 7);
    const __m128i half = _mm_andnot_si128(top, shifted);
    return _mm256_cvtph_ps(half | (_mm_add_epi16(half, _mm_set1_epi16(0x80)) & top)) * 256.0f;
  }

  static F32 load_e5m2(const uint8_t* from) {
    return _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), load_eight(from)));
  }

  static void store_uint8(uint8_t* to, I32 a, I32 b, I32 c, I32 d) {
    const __m256i bytes = _mm256_packus_epi16(_mm256_packus_epi32(__m256i(a), __m256i(b)),
                                              _mm256_packus_epi32(__m256i(c), __m256i(d)));
    store(to, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }

  static void store_uint16(uint8_t* to, I32 a, I32 b) {
    store(to, _mm256_permute4x64_epi64(_mm256_packus_epi32(__m256i(a), __m256i(b)), 0xd8));
  }
};

}  // namespace

void run_avx2(const Job& job, int64_t first, int64_t last) { run_with<Avx2>(job, first, last); }

}  // namespace moekit::collectives
