// Arm NEON with the dot-product extension.
#include "kernels/base/cpu/simd/neon.h"
// The width comes first.
#include "kernels/cpu_matmul/isa/install.h"

namespace moekit::cpu_matmul {
namespace {

struct Neon {
  static constexpr int kTokens = 8, kInt8Tokens = 8, kDecodingTokens = 4;
  static constexpr bool kUnsignedWeights = false, kShortPairs = false, kPairSums = false;

  static MOEKIT_INLINE U32 dot(U32 sum, U8 line, U32 word) {
    return (U32)vdotq_s32((int32x4_t)sum, (int8x16_t)line, (int8x16_t)word);
  }
};

}  // namespace

void install_neon(Microkernels& kernels) { install_all<Neon>(kernels); }

}  // namespace moekit::cpu_matmul
