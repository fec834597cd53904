// The exponential, and the curves of the activations.
#pragma once

#include "kernels/base/cpu/simd/vector.h"

namespace moekit {
namespace {

// e^z for z <= 0, to 3e-7 of its value. Zero below the normal floats, which are slow.
MOEKIT_INLINE F32 exp_of_negative(F32 z) {
  constexpr float kLowest = -80, kLog2E = 1.44269504f;
  // ln 2 in two parts, of which the first times a small integer is exact.
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const F32 shifted = z * kLog2E + kRounder, n = shifted - kRounder;
  const F32 r = z - n * kLn2High - n * kLn2Low, r2 = r * r;
  const F32 high = (r * (1.0f / 120) + 1.0f / 24) + r2 * (1.0f / 720);
  const F32 series = (r + 1) + r2 * ((r * (1.0f / 6) + 0.5f) + r2 * high);
  const F32 power = (F32)(((U32)shifted + 127) << 23);
  return z < kLowest ? F32{} : series * power;
}

MOEKIT_INLINE F32 sigmoid(F32 z) {
  const F32 small = exp_of_negative(-(F32)magnitude_bits(z));
  return (z < 0 ? small : splat(1)) / (small + 1);
}

// Near 0 the quotient would cancel, so the series takes over.
MOEKIT_INLINE F32 hyperbolic_tangent(F32 z) {
  const F32 size = (F32)magnitude_bits(z), z2 = z * z, small = exp_of_negative(size * -2);
  const F32 series = z * (z2 * (z2 * (z2 * (-17.0f / 315) + 2.0f / 15) - 1.0f / 3) + 1);
  const F32 quotient = (1 - small) / (small + 1);
  return size < 0.2f ? series : z < 0 ? -quotient : quotient;
}

// The normal distribution function, by Abramowitz and Stegun's formula 7.1.26 for erfc.
MOEKIT_INLINE F32 normal_cdf(F32 g) {
  const F32 z = (F32)magnitude_bits(g) * 0.70710678f, t = 1 / (z * 0.3275911f + 1);
  const F32 series =
      ((((t * 1.061405429f - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t +
       0.254829592f);
  const F32 tail = series * t * 0.5f * exp_of_negative(-z * z);
  return g < 0 ? tail : 1 - tail;
}

}  // namespace
}  // namespace moekit
