// Quantises 32 rows into a strip. Each row goes into a panel first, whose blocks then become lines.
#pragma once

#include "kernels/cpu_moe/isa/quantize.h"

namespace moekit::cpu_moe {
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

constexpr uint32_t kToUnsigned = 0x01010101u * kInt8Zero;

inline int pack_bf16(const Row* rows, int columns, void* work, uint8_t* strip) {
  // From here on a float rounds to infinity.
  constexpr float kOverflow = 0x1.ffp127f;
  const int depth = depth_of(columns);
  uint8_t* panel = pack_panel(work, depth);
  for (int row = 0; row < kStripRows; ++row) {
    const float largest =
        convert_row<Dtype::kBfloat16>(rows[row], columns, panel + row * kBlockBytes, kPackStride);
    if (!(largest < kOverflow)) return row;
  }
  panel_to_lines(panel, depth * 2 / kBlockBytes, 0, strip);
  return -1;
}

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

inline int pack_int8(const Row* rows, int columns, void* work, uint8_t* strip) {
  const int bad = round_rows<largest_magnitude>(rows, columns, work, strip);
  if (bad >= 0) return bad;
  const int depth = depth_of(columns);
  panel_to_lines(pack_panel(work, depth), depth / kBlockBytes, kToUnsigned,
                 strip + lines_offset(Format::kInt8, depth));
  return -1;
}

// The range that makes a row's RMS kFineStepsPerSigma steps, unless that would clip it.
inline float fine_range(const float* values, int depth) {
  const float largest = largest_magnitude(values, depth);
  if (!is_usable(largest)) return largest;
  const float inverse = inverse_step_for(largest);
  I32 squares{};
  for (int i = 0; i < depth; i += kLanes) {
    const F32 rounded = load<F32>(values + i) * inverse + kRounder - kRounder;
    squares += __builtin_convertvector(rounded * rounded, I32);
  }
  const float rms = __builtin_sqrtf(static_cast<float>(sum_lanes(squares)[0]) / depth);
  return largest * larger(1.0f, rms / kFineStepsPerSigma);
}

// The table with the least error for 16 bytes of one line and the same 16 of the next.
MOEKIT_INLINE int choose_table(const uint8_t* fine) {
  using Errors = uint16_t __attribute__((vector_size(kVectorBytes < 32 ? kVectorBytes : 32)));
  constexpr int kWidth = sizeof(Errors) / sizeof(uint16_t);
  uint16_t totals[16];
  for (int table = 0; table < 16; table += kWidth) {
    Errors low{}, high{};
    MOEKIT_UNROLL
    for (int i = 0; i < 16; ++i) {
      low += load<Errors>(kInt4Errors.error[fine[i]] + table);
      high += load<Errors>(kInt4Errors.error[fine[kLineBytes + i]] + table);
    }
    store(totals + table, low + high);
  }
  return smallest_of_16(totals);
}

MOEKIT_INLINE U8 nearest_codes(U8 thresholds, U8 fine) {
  U8 codes{};
  MOEKIT_UNROLL
  for (uint8_t step = 8; step; step /= 2) {
    const U8 higher = codes + step;
    codes = fine >= lookup(thresholds, higher) ? higher : codes;
  }
  return codes;
}

template <typename Isa>
int pack_int4(const Row* rows, int columns, void* work, uint8_t* strip) {
  const int bad = round_rows<fine_range>(rows, columns, work, strip);
  if (bad >= 0) return bad;
  const int depth = depth_of(columns);
  uint8_t* choices = strip + kChoicesOffset;
  uint8_t* lines = strip + lines_offset(Format::kInt4, depth);
  std::memset(choices, 0, lines - choices);

  // For each row, the sums of fine * fine, fine * level and fine * kInt4Zero.
  U32 squares[kLineVectors] = {}, products[kLineVectors] = {}, zeros[kLineVectors] = {};
  for (int block = 0; block < depth / kBlockBytes; ++block) {
    alignas(64) uint8_t fine[kBlockLines * kLineBytes];
    block_to_lines(pack_panel(work, depth) + block * kPackStride, kToUnsigned, fine);
    for (int i = 0; i < kBlockLines / 2 * 8; ++i) {
      choices[i / 2] |= choose_table(fine + i / 8 * 2 * kLineBytes + i % 8 * 16) << (i % 2 * 4);
    }
    for (int line = 0; line < kBlockLines; line += 2, lines += kLineBytes, choices += 4) {
      MOEKIT_UNROLL
      for (int v = 0; v < kLineVectors; ++v) {
        const int offset = v * kVectorBytes;
        const U8 thresholds = load_tables(kInt4Thresholds, choices, offset);
        const U8 levels = load_tables(kInt4Levels, choices, offset);
        U8 codes[2];
        MOEKIT_UNROLL
        for (int half = 0; half < 2; ++half) {
          const U8 values = load<U8>(fine + (line + half) * kLineBytes + offset);
          const I8 centred = (I8)(values ^ kInt8Zero);
          codes[half] = nearest_codes(thresholds, values);
          const I8 magnitude = centred < 0 ? -centred : centred;
          squares[v] = Isa::dot(squares[v], (U8)magnitude, (U32)magnitude);
          products[v] = Isa::dot(products[v], lookup(levels, codes[half]), (U32)centred);
          zeros[v] = Isa::dot(zeros[v], U8{} + kInt4Zero, (U32)centred);
        }
        store(lines + offset, (U16)codes[0] | (U16)codes[1] << 4);
      }
    }
  }
  // Nearest levels shrink a row. This scale restores its length along the original.
  for (int v = 0; v < kLineVectors; ++v) {
    const F32 along = to_float((I32)(products[v] - zeros[v]));
    const F32 scale = load<F32>(strip + v * kVectorBytes) * (to_float((I32)squares[v]) / along);
    store(strip + v * kVectorBytes, along > 0 ? scale : F32{});
  }
  return -1;
}

}  // namespace
}  // namespace moekit::cpu_moe
