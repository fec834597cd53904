// AVX2. The dot products are assembly because the tiles need all 16 registers, and a compiler that
// may reorder the sums spills them.
#include "kernels/base/cpu/simd/avx2.h"
// The width comes first.
#include "kernels/cpu_matmul/isa/install.h"

namespace moekit::cpu_matmul {
namespace {

struct Avx2 {
  static constexpr int kTokens = 6, kInt8Tokens = 5, kDecodingTokens = 4;
  static constexpr bool kUnsignedWeights = true, kShortPairs = true, kPairSums = true;

  static MOEKIT_INLINE U32 dot(U32 sum, U8 line, U32 word) {
    U32 products;
    asm volatile(
        "vpmaddubsw %[word], %[line], %[products]\n\t"
        "vpmaddwd %[ones], %[products], %[products]\n\t"
        "vpaddd %[products], %[sum], %[sum]"
        : [sum] "+x"(sum), [products] "=&x"(products)
        : [line] "x"(line), [word] "x"(word), [ones] "x"(U16{} + 1));
    return sum;
  }

  static MOEKIT_INLINE U32 dot_pairs(U32 sum, U8 line, U32 word) {
    U32 products;
    asm volatile(
        "vpmaddubsw %[word], %[line], %[products]\n\t"
        "vpaddw %[products], %[sum], %[sum]"
        : [sum] "+x"(sum), [products] "=&x"(products)
        : [line] "x"(line), [word] "x"(word));
    return sum;
  }

  static MOEKIT_INLINE U32 add_pairs(U32 sum) {
    return (U32)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1));
  }
};

}  // namespace

void install_avx2(Microkernels& kernels) { install_all<Avx2>(kernels); }

}  // namespace moekit::cpu_matmul
