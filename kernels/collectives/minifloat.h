// Conversions between float32 and narrower floats, on GCC vectors of any width.
//
// Files with different -m flags include this, so everything has internal linkage.
#pragma once

#include <cstdint>

#define MOEKIT_INLINE inline __attribute__((always_inline))

namespace moekit::collectives {
namespace {

constexpr int32_t kMagnitude = 0x7fffffff;
constexpr int32_t kInfinity = 0x7f800000;
constexpr int32_t kNan = 0x7fc00000;

template <typename To, typename From>
MOEKIT_INLINE To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

template <int kCount>
struct Lanes {
  static constexpr int kLanes = kCount;
  typedef float Floats __attribute__((vector_size(4 * kCount)));
  typedef int32_t Ints __attribute__((vector_size(4 * kCount)));
  typedef uint32_t Unsigned __attribute__((vector_size(4 * kCount)));
};

// A float with a sign, kExponent and kMantissa bits, held in the low bits of each lane. Subnormals
// go through integers and additions, because multiplying one costs Intel CPUs a microcode assist.
template <typename V, int kExponent, int kMantissa>
struct Minifloat {
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;
  using Unsigned = typename V::Unsigned;

  static constexpr int kBits = kExponent + kMantissa;
  static constexpr int kShift = 23 - kMantissa;
  static constexpr int32_t kRebias = (128 - (1 << (kExponent - 1))) << 23;
  static constexpr int32_t kSmallestNormal = kRebias + (1 << 23);
  // e4m3 has no infinity, and one NaN.
  static constexpr bool kIeee = kExponent != 4;
  static constexpr int32_t kFirstSpecial = kIeee ? 31 << kMantissa : 0x7f;
  // The float32 whose last bit is worth one subnormal step.
  static constexpr int32_t kStepCounter = kSmallestNormal + (kShift << 23);

  static MOEKIT_INLINE Floats decode(Ints code) {
    const Ints magnitude = code & ((1 << kBits) - 1);
    const Floats subnormal = Floats(magnitude + kStepCounter) - bits_as<float>(kStepCounter);
    Ints bits = magnitude < (1 << kMantissa) ? Ints(subnormal) : (magnitude << kShift) + kRebias;
    bits = magnitude >= kFirstSpecial ? (magnitude << kShift) | kInfinity : bits;
    return Floats(Unsigned(bits) | (Unsigned(code) >> kBits << 31));
  }

  // Rounds to even. Magnitudes above that of the code `kLimit`, NaN included, become it.
  template <int32_t kLimit>
  static MOEKIT_INLINE Ints encode(Floats value) {
    constexpr int32_t kLargest = (kLimit << kShift) + kRebias;
    Ints magnitude = Ints(value) & kMagnitude;
    magnitude = magnitude < kLargest ? magnitude : kLargest;
    const Ints subnormal = Ints(Floats(magnitude) + bits_as<float>(kStepCounter)) - kStepCounter;
    const Ints odd = (magnitude >> kShift) & 1;
    const Ints normal = (magnitude + ((1 << (kShift - 1)) - 1 - kRebias) + odd) >> kShift;
    return (magnitude < kSmallestNormal ? subnormal : normal) |
           Ints(Unsigned(value) >> 31 << kBits);
  }
};

// Rounds to even. A NaN must be kNan, whose rounding cannot carry.
template <typename V>
MOEKIT_INLINE typename V::Ints to_bfloat16(typename V::Floats value) {
  const auto bits = typename V::Unsigned(value);
  return typename V::Ints((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

}  // namespace
}  // namespace moekit::collectives
