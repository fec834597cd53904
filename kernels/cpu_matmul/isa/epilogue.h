// What follows a product: the activation, the weighted sum over experts, and the output.
#pragma once

#include "kernels/cpu_matmul/isa/lines.h"

namespace moekit::cpu_matmul {
namespace {

MOEKIT_INLINE F32 load_biased(const float* product, const float* bias, int column) {
  const F32 value = load<F32>(product + column);
  return bias ? value + load<F32>(bias + column) : value;
}

inline void activate(Activation activation, const CustomSilu& custom, const float* product,
                     int tokens, const float* bias, float* h, ptrdiff_t h_stride) {
  if (activation == Activation::kRelu2) {
    for (int token = 0; token < tokens; ++token, product += kStripRows, h += h_stride) {
      for (int i = 0; i < kStripRows; i += kLanes) {
        const F32 up = load_biased(product, bias, i);
        store(h + i, up < 0 ? F32{} : up * up);
      }
    }
    return;
  }
  with_gating(activation, custom, [=](auto gating) mutable {
    for (int token = 0; token < tokens; ++token, product += kStripRows, h += h_stride) {
      for (int i = 0; i < kGateRows; i += kLanes) {
        store(h + i, gated(gating, load_biased(product, bias, i),
                           load_biased(product, bias, kGateRows + i)));
      }
    }
  });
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
}  // namespace moekit::cpu_matmul
