// What follows a product: the activation, the weighted sum over experts, and the output.
#pragma once

#include "kernels/cpu_moe/isa/vector.h"

namespace moekit::cpu_moe {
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

// The Gaussian distribution function, by Abramowitz and Stegun's formula 7.1.26 for erfc.
MOEKIT_INLINE F32 gaussian_below(F32 g) {
  const F32 z = (F32)magnitude_bits(g) * 0.70710678f, t = 1 / (z * 0.3275911f + 1);
  const F32 series =
      ((((t * 1.061405429f - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t +
       0.254829592f);
  const F32 tail = series * t * 0.5f * exp_of_negative(-z * z);
  return g < 0 ? tail : 1 - tail;
}

template <Activation kActivation>
MOEKIT_INLINE F32 gated(F32 g, F32 u) {
  if constexpr (kActivation == Activation::kSilu) {
    return g * sigmoid(g) * u;
  } else if constexpr (kActivation == Activation::kGelu) {
    return g * gaussian_below(g) * u;
  } else if constexpr (kActivation == Activation::kGeluTanh) {
    return g * sigmoid(g * (g * g * 0.044715f + 1) * 1.59576912f) * u;
  } else {
    // In this order a NaN passes through the clamps.
    g = smaller(splat(7), g);
    u = larger(splat(-7), smaller(splat(7), u));
    return g * sigmoid(g * 1.702f) * (u + 1);
  }
}

MOEKIT_INLINE F32 load_biased(const float* product, const float* bias, int column) {
  const F32 value = load<F32>(product + column);
  return bias ? value + load<F32>(bias + column) : value;
}

template <Activation kActivation>
void activate(const float* product, int tokens, const float* bias, float* h, ptrdiff_t h_stride) {
  for (int token = 0; token < tokens; ++token, product += kStripRows, h += h_stride) {
    for (int i = 0; i < kGateRows; i += kLanes) {
      store(h + i, gated<kActivation>(load_biased(product, bias, i),
                                      load_biased(product, bias, kGateRows + i)));
    }
  }
}

inline void activate(Activation activation, const float* product, int tokens, const float* bias,
                     float* h, ptrdiff_t h_stride) {
  constexpr void (*kForms[])(const float*, int, const float*, float*, ptrdiff_t) = {
      activate<Activation::kSilu>, activate<Activation::kGelu>, activate<Activation::kGeluTanh>,
      activate<Activation::kGptOss>};
  kForms[static_cast<int>(activation)](product, tokens, bias, h, h_stride);
}

inline void combine(const float* product, int tokens, const float* bias, const int32_t* rows,
                    const float* weights, float* y) {
  for (int token = 0; token < tokens; ++token, product += kStripRows) {
    float* sums = y + ptrdiff_t{rows[token]} * kStripRows;
    const float weight = weights[token];
    MOEKIT_UNROLL
    for (int i = 0; i < kStripRows; i += kLanes) {
      store(sums + i, load<F32>(sums + i) + load_biased(product, bias, i) * weight);
    }
  }
}

MOEKIT_INLINE void store_piece(const float* y, uint8_t* out, Dtype dtype, bool accumulate) {
  for (int i = 0; i < kStripRows; i += kLanes) {
    uint8_t* target = out + i * size_of(dtype);
    const F32 value = load<F32>(y + i);
    store_floats(target, dtype, accumulate ? load_floats(target, dtype) + value : value);
  }
}

inline void store_token(const float* y, ptrdiff_t piece_stride, int columns, void* out, Dtype dtype,
                        bool accumulate) {
  uint8_t* target = static_cast<uint8_t*>(out);
  int piece = 0;
  for (; columns >= kStripRows; columns -= kStripRows, ++piece) {
    store_piece(y + piece * piece_stride, target, dtype, accumulate);
    target += kStripRows * size_of(dtype);
  }
  if (columns == 0) return;
  uint8_t last[kStripRows * sizeof(float)] = {};
  if (accumulate) std::memcpy(last, target, columns * size_of(dtype));
  store_piece(y + piece * piece_stride, last, dtype, accumulate);
  std::memcpy(target, last, columns * size_of(dtype));
}

}  // namespace
}  // namespace moekit::cpu_moe
