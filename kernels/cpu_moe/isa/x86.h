// The primitives that are the same at both x86 widths.
#pragma once

#include <immintrin.h>

#include "kernels/cpu_moe/isa/vector.h"

namespace moekit::cpu_moe {
namespace {

inline int smallest_of_16(const uint16_t* values) {
  // Each is the smallest value in the low half and its position in the high half.
  const uint32_t low = _mm_cvtsi128_si32(_mm_minpos_epu16(load<__m128i>(values)));
  const uint32_t high = _mm_cvtsi128_si32(_mm_minpos_epu16(load<__m128i>(values + 8)));
  return smaller(low << 16 | low >> 16, high << 16 | ((high >> 16) + 8)) % 16;
}

}  // namespace
}  // namespace moekit::cpu_moe
