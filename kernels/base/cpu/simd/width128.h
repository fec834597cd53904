// The primitives that need no intrinsics at 16 bytes.
#pragma once

#define MOEKIT_VECTOR_BYTES 16

#include "kernels/base/cpu/simd/vector.h"

namespace moekit {
namespace {

using Halves = uint16_t __attribute__((vector_size(8)));

inline U32 load_widened(const void* source) {
  return __builtin_convertvector(load<Halves>(source), U32);
}

inline void store_low_halves(void* target, U32 values) {
  store(target, __builtin_convertvector(values, Halves));
}

inline I8 narrow(I32 a, I32 b, I32 c, I32 d) {
  const I32 vectors[4] = {a, b, c, d};
  I8 bytes;
  for (int i = 0; i < 16; ++i) bytes[i] = vectors[i / 4][i % 4];
  return bytes;
}

}  // namespace
}  // namespace moekit
