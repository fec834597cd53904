// 4-bit codes whose scale and offset are byte multiples of a pair that 256 weights share, as Q4_K
// has. offset_sums.h multiplies them.
#pragma once

#include "kernels/cpu_matmul/isa/formats/group4.h"

namespace moekit::cpu_matmul {
namespace {

MOEKIT_INLINE Affine affine_of(const Product& p, size_t group, size_t row,
                               FormatTag<Format::kGroup4K>) {
  const U32 multiples = load_widened(head_words(p.strip, group, row));
  const size_t units = p.depth / kGroupSize + group / (kScaleBlock / kGroupSize) * 2;
  return {to_float((I32)(multiples & 255)) * load_float16(head_words(p.strip, units, row)),
          to_float((I32)(multiples >> 8)) * load_float16(head_words(p.strip, units + 1, row))};
}

inline void unpack_k(const uint8_t* strip, const GroupCode&, int depth, int row, float* out) {
  const uint8_t* lines = strip + lines_offset(Format::kGroup4K, depth);
  for (unsigned k = 0; k < unsigned(depth); ++k) {
    auto part = [&](int which) {
      const int unit = (k / kScaleBlock * 2 + which) * kStripRows + row;
      return strip[(k / kGroupSize * kStripRows + row) * 2 + which] *
             read_float(strip + extras_offset(depth), Dtype::kFloat16, unit);
    };
    out[k] = nibble_of(lines, row, k) * part(0) + part(1);
  }
}

}  // namespace
}  // namespace moekit::cpu_matmul
