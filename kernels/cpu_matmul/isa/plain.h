// Products with float weights that are not packed, in float32.
#pragma once

#include "kernels/cpu_matmul/isa/multiply.h"
#include "kernels/cpu_matmul/isa/pack.h"

namespace moekit::cpu_matmul {
namespace {

// For a few tokens every ISA works on eight lanes with no fused multiply-add, which keeps up with
// memory and gives them all the same bits.
using Floats8 = float __attribute__((vector_size(32), aligned(4), may_alias));
using Words8 = uint32_t __attribute__((vector_size(32), aligned(2), may_alias));
constexpr int kDotRows = 4;

// A word of bf16 weights holds two, which a shift and a mask turn into floats. A token that is to
// meet them therefore holds the even columns of each kDotColumns, then the odd ones.
inline void prepare_dots(Row row, int columns, bool splits_pairs, float* token) {
  const uint8_t* source = static_cast<const uint8_t*>(row.data);
  for (int first = 0; first < columns; first += kDotColumns, token += kDotColumns) {
    float values[kDotColumns];
    for (int i = 0; i < kDotColumns; i += kLanes) {
      store(values + i, load_floats(source + (first + i) * size_of(row.dtype), row.dtype));
    }
    if (!splits_pairs) std::memcpy(token, values, sizeof values);
    for (int i = 0; splits_pairs && i < kDotColumns / 2; ++i) {
      token[i] = values[2 * i];
      token[kDotColumns / 2 + i] = values[2 * i + 1];
    }
  }
}

template <Dtype kDtype>
MOEKIT_INLINE void load_dot_weights(const uint8_t* source, Floats8& first, Floats8& second) {
  if constexpr (kDtype == Dtype::kBfloat16) {
    const Words8 pairs = *reinterpret_cast<const Words8*>(source);
    first = (Floats8)(pairs << 16);
    second = (Floats8)(pairs & 0xffff0000u);
  } else {
    float widened[kDotColumns];
    if constexpr (kDtype == Dtype::kFloat16) {
      for (int i = 0; i < kDotColumns; i += kLanes)
        store(widened + i, load_float16(source + 2 * i));
      source = reinterpret_cast<const uint8_t*>(widened);
    }
    first = reinterpret_cast<const Floats8*>(source)[0];
    second = reinterpret_cast<const Floats8*>(source)[1];
  }
}

template <Dtype kDtype, int kRows, int kTokens>
MOEKIT_INLINE void dot_tile(const uint8_t* weights, ptrdiff_t stride, int columns, const float* x,
                            float* out) {
  constexpr int kSize = size_of(kDtype);
  const uintptr_t next_tile = reinterpret_cast<uintptr_t>(weights + kRows * stride);
  Floats8 sums[kRows][kTokens] = {};
  for (int column = 0; column < columns; column += kDotColumns) {
    // Rows are too short for the hardware's prefetcher, so the next tile is requested in order.
    for (int line = 0; line < kRows * kSize * kDotColumns; line += kCacheLine) {
      prefetch<kToL1>(next_tile + kRows * kSize * column + line);
    }
    MOEKIT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      Floats8 first, second;
      load_dot_weights<kDtype>(weights + r * stride + column * kSize, first, second);
      MOEKIT_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const Floats8* values = reinterpret_cast<const Floats8*>(x + t * columns + column);
        sums[r][t] += first * values[0] + second * values[1];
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

template <Dtype kDtype, int kRows>
void dot_tokens(const PlainStrip& strip, int row, const Product& p) {
  const ptrdiff_t stride = strip.stride * size_of(kDtype);
  const uint8_t* weights = strip.data + row * stride;
  const float* x = reinterpret_cast<const float*>(p.panel);
  float* out = p.out + row;
  int left = p.tokens;
  for (; left >= 2; left -= 2, x += 2 * strip.columns, out += 2 * kStripRows) {
    dot_tile<kDtype, kRows, 2>(weights, stride, strip.columns, x, out);
  }
  if (left) dot_tile<kDtype, kRows, 1>(weights, stride, strip.columns, x, out);
}

template <Dtype kDtype>
void dot_rows(const PlainStrip& strip, const Product& p) {
  int row = 0;
  for (; row + kDotRows <= strip.rows; row += kDotRows) dot_tokens<kDtype, kDotRows>(strip, row, p);
  for (; row < strip.rows; ++row) dot_tokens<kDtype, 1>(strip, row, p);
}

inline void dot_rows(const PlainStrip& strip, const Product& p) {
#define DTYPE(id, ...) \
  if (strip.dtype == Dtype::id) return dot_rows<Dtype::id>(strip, p);
#include "kernels/formats/dtypes.def"
#undef DTYPE
}

// Writes kDepthStep columns, from `first` on, as float32 lines.
inline void widen_step(const PlainStrip& strip, int first, uint8_t* lines) {
  const int size = size_of(strip.dtype), count = smaller(strip.columns - first, kDepthStep);
  if (strip.is_transposed) {
    for (int i = 0; i < kDepthStep; ++i, lines += kLineBytes) {
      const uint8_t* source = i < count ? strip.data + (first + i) * strip.stride * size : nullptr;
      uint8_t padded[kLineBytes];
      if (!source || strip.rows < kStripRows) {
        std::memset(padded, 0, sizeof padded);
        if (source) std::memcpy(padded, source, strip.rows * size);
        source = padded;
      }
      for (int row = 0; row < kStripRows; row += kLanes) {
        store(lines + row * sizeof(float), load_floats(source + row * size, strip.dtype));
      }
    }
    return;
  }
  constexpr int kBlocks = kDepthStep * sizeof(float) / kBlockBytes;
  alignas(64) uint8_t panel[kBlocks * kPackStride];
  for (int row = 0; row < kStripRows; ++row) {
    const uint8_t* source =
        row < strip.rows ? strip.data + (row * strip.stride + first) * size : nullptr;
    convert_row<Dtype::kFloat32>({source, strip.dtype}, count, panel + row * kBlockBytes,
                                 kPackStride);
  }
  panel_to_lines(panel, kBlocks, 0, lines);
}

template <typename Tiles>
void plain_gemm(const PlainStrip& strip, const Product& p) {
  Prefetcher prefetcher(p, int64_t{p.depth / kBlockWords} * Tiles::steps_per_block(p.tokens));
  clear_output(p);
  for (int begin = 0; begin < p.depth; begin += p.k_block) {
    const int end = smaller(begin + p.k_block, p.depth);
    for (int first = begin; first < end; first += kDepthStep) {
      widen_step(strip, first, p.expanded + (first - begin) * kLineBytes);
    }
    Tiles::run(p, PlainLines{p.expanded}, {begin, end}, prefetcher);
  }
}

template <typename Isa>
void install_plain(Microkernels& kernels) {
  kernels.prepare_dots = prepare_dots;
  kernels.dot_rows = dot_rows;
  kernels.float32.value_bytes = sizeof(float);
  install_float_tokens<Dtype::kFloat32>(kernels.float32);
  kernels.plain_gemm = plain_gemm<VectorTiles<FloatSums, Isa::kTokens>>;
}

}  // namespace
}  // namespace moekit::cpu_matmul
