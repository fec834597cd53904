// AVX-VNNI: the AVX2 path with a one-instruction dot product.
#include "kernels/base/cpu/simd/avx2.h"
// The width comes first.
#include "kernels/cpu_matmul/isa/install.h"

namespace moekit::cpu_matmul {
namespace {

struct AvxVnni {
  static constexpr int kTokens = 6, kInt8Tokens = 6, kDecodingTokens = 4;
  static constexpr bool kUnsignedWeights = true, kShortPairs = false, kPairSums = false;

  static MOEKIT_INLINE U32 dot(U32 sum, U8 line, U32 word) {
    return (U32)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)line, (__m256i)word);
  }
};

}  // namespace

void install_avx_vnni(Microkernels& kernels) { install_all<AvxVnni>(kernels); }

}  // namespace moekit::cpu_matmul
