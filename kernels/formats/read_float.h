// Reads one float of any dtype. Static, like all that ISA files include.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/formats/dtype.h"

namespace moekit {

static inline float float_from_bits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

static inline uint32_t bits_of_float(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

static inline float from_float16(uint16_t half) {
  const uint32_t sign = uint32_t{half & 0x8000u} << 16, magnitude = half & 0x7fff;
  if (magnitude >= 0x7c00) return float_from_bits(sign | 0x7f800000 | magnitude << 13);
  if (magnitude < 0x400) return float_from_bits(sign | bits_of_float(magnitude * 0x1p-24f));
  return float_from_bits(sign | ((magnitude << 13) + (112 << 23)));
}

static inline float read_float(const void* values, Dtype dtype, int64_t index) {
  const uint8_t* source = static_cast<const uint8_t*>(values) + index * size_of(dtype);
  if (dtype == Dtype::kFloat32) {
    float value;
    std::memcpy(&value, source, sizeof value);
    return value;
  }
  uint16_t half;
  std::memcpy(&half, source, sizeof half);
  return dtype == Dtype::kFloat16 ? from_float16(half) : float_from_bits(uint32_t{half} << 16);
}

}  // namespace moekit
