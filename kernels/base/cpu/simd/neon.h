// The primitives from Arm NEON.
#pragma once

#include <arm_neon.h>

#include "kernels/base/cpu/simd/width128.h"

namespace moekit {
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

}  // namespace
}  // namespace moekit
