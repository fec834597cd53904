// 4-bit codes with a scale and an offset for each 32, as Q4_1 has. offset_sums.h multiplies them.
#pragma once

#include "kernels/cpu_matmul/isa/formats/group4.h"

namespace moekit::cpu_matmul {
namespace {

MOEKIT_INLINE Affine affine_of(const Product& p, size_t group, size_t row,
                               FormatTag<Format::kGroup4Offset>) {
  return {load_scales(p, head_words(p.strip, group, row)),
          load_scales(p, head_words(p.strip, p.depth / kGroupSize + group, row))};
}

inline void unpack_offset(const uint8_t* strip, const GroupCode& code, int depth, int row,
                          float* out) {
  const uint8_t* lines = strip + lines_offset(Format::kGroup4Offset, depth);
  const uint8_t* offsets = strip + extras_offset(depth);
  for (unsigned k = 0; k < unsigned(depth); ++k) {
    const int index = k / kGroupSize * kStripRows + row;
    out[k] = nibble_of(lines, row, k) * read_float(strip, code.scale_type, index) +
             read_float(offsets, code.scale_type, index);
  }
}

}  // namespace
}  // namespace moekit::cpu_matmul
