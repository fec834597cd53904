// A few tokens times bf16 weights that are not packed. Every ISA works on eight lanes with no fused
// multiply-add, which keeps up with memory and gives them all the same bits.
#pragma once

#include "kernels/cpu_matmul/isa/lines.h"

namespace moekit::cpu_matmul {
namespace {

using Floats8 = float __attribute__((vector_size(32), aligned(4), may_alias));
using Words8 = uint32_t __attribute__((vector_size(32), aligned(2), may_alias));
constexpr int kDotRows = 4;

// A word holds two bf16 values, which a shift and a mask turn into floats.
template <int kRows, int kTokens>
MOEKIT_INLINE void dot_tile(const uint16_t* weights, int columns, const float* x, float* out) {
  const uintptr_t next_tile = reinterpret_cast<uintptr_t>(weights + kRows * columns);
  Floats8 sums[kRows][kTokens] = {};
  for (int column = 0; column < columns; column += kDotColumns) {
    // Rows are too short for the hardware's prefetcher, so the next tile is requested in order.
    for (int line = 0; line < kRows * 2 * kDotColumns; line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(next_tile + kRows * 2 * column + line));
    }
    MOEKIT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Words8 pairs = *reinterpret_cast<const Words8*>(weights + r * columns + column);
      const Floats8 even = (Floats8)(pairs << 16), odd = (Floats8)(pairs & 0xffff0000u);
      MOEKIT_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const Floats8* values = reinterpret_cast<const Floats8*>(x + t * columns + column);
        sums[r][t] += even * values[0] + odd * values[1];
      }
    }
  }
  for (int r = 0; r < kRows; ++r) {
    for (int t = 0; t < kTokens; ++t) {
      const Floats8 s = sums[r][t];
      out[t * kStripRows + r] = ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
    }
  }
}

template <int kRows>
MOEKIT_INLINE void dot_tokens(const uint16_t* weights, int columns, const float* x, int tokens,
                              float* out) {
  for (; tokens >= 2; tokens -= 2, x += 2 * columns, out += 2 * kStripRows) {
    dot_tile<kRows, 2>(weights, columns, x, out);
  }
  if (tokens) dot_tile<kRows, 1>(weights, columns, x, out);
}

inline void dot_rows(const uint16_t* weights, int rows, int columns, const float* x, int tokens,
                     float* out) {
  for (; rows >= kDotRows; rows -= kDotRows, weights += kDotRows * columns, out += kDotRows) {
    dot_tokens<kDotRows>(weights, columns, x, tokens, out);
  }
  for (; rows > 0; --rows, weights += columns) dot_tokens<1>(weights, columns, x, tokens, out++);
}

}  // namespace
}  // namespace moekit::cpu_matmul
