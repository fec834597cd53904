// The primitives with no intrinsics, which run on any little-endian CPU.
#pragma once

#include "kernels/base/cpu/simd/width128.h"
// The width comes first.
#include "kernels/base/cpu/simd/minifloat.h"

namespace moekit {
namespace {

using Float16 = Minifloat<5, 10>;

inline F32 load_float16(const void* source) { return Float16::decode((I32)load_widened(source)); }

inline void store_float16(void* target, F32 values) {
  const I32 nan = (I32)((U32)values >> 31 << 15) | 0x7e00;
  const I32 codes = Float16::encode<Float16::kFirstSpecial>(values);
  store_low_halves(target, (U32)(values == values ? codes : nan));
}

inline U8 lookup(U8 tables, U8 indices) {
  uint8_t table[16], bytes[16];
  store(table, tables);
  store(bytes, indices);
#pragma GCC unroll 1
  for (uint8_t& byte : bytes) byte = table[byte];
  return load<U8>(bytes);
}

inline F32 multiply_add(F32 a, F32 b, F32 sum) { return a * b + sum; }

}  // namespace
}  // namespace moekit
