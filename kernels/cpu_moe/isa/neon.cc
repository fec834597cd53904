// Arm NEON with the dot-product extension.
#include <arm_neon.h>

#include "kernels/cpu_moe/isa/width128.h"
// The width comes first.
#include "kernels/cpu_moe/isa/install.h"

namespace moekit::cpu_moe {
namespace {

inline F32 load_float16(const void* source) { return (F32)vcvt_f32_f16(load<float16x4_t>(source)); }

inline void store_float16(void* target, F32 values) {
  store(target, vcvt_f16_f32((float32x4_t)values));
}

inline U8 lookup(U8 tables, U8 indices) {
  return (U8)vqtbl1q_u8((uint8x16_t)tables, (uint8x16_t)indices);
}

inline F32 multiply_add(F32 a, F32 b, F32 sum) {
  return (F32)vfmaq_f32((float32x4_t)sum, (float32x4_t)a, (float32x4_t)b);
}

struct Neon {
  static constexpr int kTokens = 8, kInt8Tokens = 8, kDecodingTokens = 4;
  static constexpr bool kUnsignedWeights = false, kShortPairs = false, kPairSums = false;

  static MOEKIT_INLINE U32 dot(U32 sum, U8 line, U32 word) {
    return (U32)vdotq_s32((int32x4_t)sum, (int8x16_t)line, (int8x16_t)word);
  }
};

}  // namespace

void install_neon(Microkernels& kernels) { install_all<Neon>(kernels); }

}  // namespace moekit::cpu_moe
