// Conversions between float32 and narrower floats, without hardware support.
#pragma once

#include "kernels/base/cpu/simd/vector.h"

namespace moekit {
namespace {

// A float with a sign, kExponent and kMantissa bits, held in the low bits of each lane. Subnormals
// go through integers and additions, because multiplying one costs Intel CPUs a microcode assist.
template <int kExponent, int kMantissa>
struct Minifloat {
  static constexpr int kBits = kExponent + kMantissa;
  static constexpr int kShift = 23 - kMantissa;
  static constexpr int32_t kRebias = (128 - (1 << (kExponent - 1))) << 23;
  static constexpr int32_t kSmallestNormal = kRebias + (1 << 23);
  // e4m3 has no infinity, and one NaN.
  static constexpr bool kIeee = kExponent != 4;
  static constexpr int32_t kFirstSpecial = kIeee ? 31 << kMantissa : 0x7f;
  // The float32 whose last bit is worth one subnormal step.
  static constexpr int32_t kStepCounter = kSmallestNormal + (kShift << 23);

  static MOEKIT_INLINE F32 decode(I32 code) {
    const I32 magnitude = code & ((1 << kBits) - 1);
    const F32 subnormal = F32(magnitude + kStepCounter) - bit_cast<float>(kStepCounter);
    I32 bits = magnitude < (1 << kMantissa) ? I32(subnormal) : (magnitude << kShift) + kRebias;
    bits = magnitude >= kFirstSpecial ? (magnitude << kShift) | kInfinityBits : bits;
    return F32(U32(bits) | (U32(code) >> kBits << 31));
  }

  // Rounds to even. Magnitudes above that of the code `kLimit`, NaN included, become it.
  template <int32_t kLimit>
  static MOEKIT_INLINE I32 encode(F32 value) {
    constexpr int32_t kLargest = (kLimit << kShift) + kRebias;
    I32 magnitude = I32(value) & INT32_MAX;
    magnitude = magnitude < kLargest ? magnitude : kLargest;
    const I32 subnormal = I32(F32(magnitude) + bit_cast<float>(kStepCounter)) - kStepCounter;
    const I32 odd = (magnitude >> kShift) & 1;
    const I32 normal = (magnitude + ((1 << (kShift - 1)) - 1 - kRebias) + odd) >> kShift;
    return (magnitude < kSmallestNormal ? subnormal : normal) | I32(U32(value) >> 31 << kBits);
  }
};

}  // namespace
}  // namespace moekit
