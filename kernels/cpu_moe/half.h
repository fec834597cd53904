// 16-bit floats without hardware support. Static, like all that ISA files include.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/cpu_moe/layout.h"

namespace moekit::cpu_moe {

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

static inline uint16_t to_float16(float value) {
  const uint32_t sign = bits_of_float(value) >> 16 & 0x8000;
  const uint32_t magnitude = bits_of_float(value) & 0x7fffffff;
  if (magnitude > 0x7f800000) return sign | 0x7e00;
  if (magnitude >= bits_of_float(65520.0f)) return sign | 0x7c00;
  // Beside 0.5, a float's last bit is worth 2^-24, a subnormal's step.
  if (magnitude < bits_of_float(0x1p-14f)) {
    return sign | (bits_of_float(float_from_bits(magnitude) + 0.5f) - bits_of_float(0.5f));
  }
  return sign | (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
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

}  // namespace moekit::cpu_moe
