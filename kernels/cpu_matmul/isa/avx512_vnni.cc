// AVX-512 with VNNI.
#include "kernels/base/cpu/simd/avx512.h"
// The width comes first.
#include "kernels/cpu_matmul/isa/install.h"

namespace moekit::cpu_matmul {
namespace {

struct Avx512Vnni {
  static constexpr int kTokens = 8, kInt8Tokens = 8, kDecodingTokens = 8;
  static constexpr bool kUnsignedWeights = true, kShortPairs = false, kPairSums = false;

  static MOEKIT_INLINE U32 dot(U32 sum, U8 line, U32 word) {
    return (U32)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)line, (__m512i)word);
  }
};

}  // namespace

void install_avx512_vnni(Microkernels& kernels) { install_all<Avx512Vnni>(kernels); }

}  // namespace moekit::cpu_matmul
