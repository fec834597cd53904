// Quantises 32 rows into a strip. Each row goes into a panel first, whose blocks then become lines.
#pragma once

#include "kernels/cpu_matmul/isa/quantize.h"

namespace moekit::cpu_matmul {
namespace {

constexpr ptrdiff_t kPackStride = panel_stride(kStripRows);
constexpr int kBlockLines = kBlockBytes / 4;

inline uint8_t* pack_panel(void* work, int depth) {
  return static_cast<uint8_t*>(work) + depth * sizeof(float);
}

// Transposes in squares of 4 x 4 words, which every ISA does in registers.
inline void block_to_lines(const uint8_t* block, uint32_t flip, uint8_t* lines) {
  using Words = uint32_t __attribute__((vector_size(16)));
  for (int line = 0; line < kBlockLines; line += 4) {
    for (int row = 0; row < kStripRows; row += 4) {
      Words in[4];
      MOEKIT_UNROLL
      for (int i = 0; i < 4; ++i) {
        in[i] = load<Words>(block + (row + i) * kBlockBytes + line * 4) ^ flip;
      }
      MOEKIT_UNROLL
      for (int round = 0; round < 2; ++round) {
        const Words a = in[0], b = in[1], c = in[2], d = in[3];
        in[0] = Words{a[0], c[0], a[1], c[1]};
        in[1] = Words{a[2], c[2], a[3], c[3]};
        in[2] = Words{b[0], d[0], b[1], d[1]};
        in[3] = Words{b[2], d[2], b[3], d[3]};
      }
      MOEKIT_UNROLL
      for (int i = 0; i < 4; ++i) store(lines + (line + i) * kLineBytes + row * 4, in[i]);
    }
  }
}

inline void panel_to_lines(const uint8_t* panel, int blocks, uint32_t flip, uint8_t* lines) {
  for (int block = 0; block < blocks; ++block) {
    block_to_lines(panel + block * kPackStride, flip, lines + block * kBlockLines * kLineBytes);
  }
}

MOEKIT_INLINE int nibble_of(const uint8_t* lines, int row, unsigned column) {
  return lines[column / 8 * kLineBytes + row * 4 + column % 4] >> (column & 4) & 15;
}

constexpr uint32_t kToUnsigned = 0x01010101u * kInt8Zero;

// Rotates and rounds each row into the panel, and writes its scale into the strip.
template <float (*kRange)(const float*, int)>
int round_rows(const Row* rows, int columns, void* work, uint8_t* strip) {
  const int depth = depth_of(columns);
  float* values = static_cast<float*>(work);
  for (int row = 0; row < kStripRows; ++row) {
    rotate(rows[row], columns, values);
    uint8_t* blocks = pack_panel(work, depth) + row * kBlockBytes;
    const float scale = round_row(values, depth, kRange(values, depth), blocks, kPackStride).scale;
    if (scale != scale) return row;
    store(strip + row * sizeof(float), scale);
  }
  return -1;
}

}  // namespace
}  // namespace moekit::cpu_matmul
