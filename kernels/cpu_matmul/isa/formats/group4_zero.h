// 4-bit codes with a scale and a zero point for each 32, as GPTQ and AWQ have. offset_sums.h
// multiplies them.
#pragma once

#include "kernels/cpu_matmul/isa/formats/group4.h"

namespace moekit::cpu_matmul {
namespace {

MOEKIT_INLINE Affine affine_of(const Product& p, size_t group, size_t row,
                               FormatTag<Format::kGroup4Zero>) {
  const F32 scales = load_scales(p, head_words(p.strip, group, row));
  const U32 pairs = load_widened(head_words(p.strip, p.depth / kGroupSize + group / 2, row));
  return {scales, to_float(-(I32)(group % 2 ? pairs >> 8 : pairs & 255)) * scales};
}

inline void unpack_zero(const uint8_t* strip, const GroupCode& code, int depth, int row,
                        float* out) {
  const uint8_t* lines = strip + lines_offset(Format::kGroup4Zero, depth);
  const uint8_t* zeros = strip + extras_offset(depth);
  for (unsigned k = 0; k < unsigned(depth); ++k) {
    const unsigned group = k / kGroupSize;
    const int zero = zeros[(group / 2 * kStripRows + row) * 2 + group % 2];
    out[k] = (nibble_of(lines, row, k) - zero) *
             read_float(strip, code.scale_type, group * kStripRows + row);
  }
}

}  // namespace
}  // namespace moekit::cpu_matmul
