// The packed weights. Every ISA reads this one layout, and files store it, so it must not change.
//
// A matrix is cut into strips of 32 rows: 16 of gate and the same 16 of up, or 32 of any other.
// Rows are padded with zeros to `depth`, a multiple of 64. A strip is contiguous:
//
//   bf16            [lines]
//   int8            [32 float row scales][lines]
//   int4            [32 float row scales][table choices][lines]
//   group4, _wide   [depth/32 x 32 16-bit scales][lines]
//   group4_offset   [depth/32 x 32 16-bit scales][depth/32 x 32 16-bit offsets][lines]
//   group4_zero     [depth/32 x 32 16-bit scales][depth/64 x 32 x 2 zero points, bytes][lines]
//   group4_k        [depth/32 x 32 x 2 multiples, bytes][depth/256 x 2 x 32 fp16 units][lines]
//
// A group4_offset weight is nibble * scale + offset, and a group4_zero weight is (nibble - zero
// point) * scale. group4_k's scale is its first multiple times its first unit, and its offset the
// product of the second ones.
//
// A line is 128 bytes, four from each row, which is the operand of a dot-product instruction:
//
//            row 0         row 1               row 31
//   bf16   | k0 k1       | k0 k1       | ... | k0 k1       |
//   int8   | k0 k1 k2 k3 | k0 k1 k2 k3 | ... | k0 k1 k2 k3 |   each byte is the weight + 128
//   4-bit  | k0 k1 k2 k3 | ...                                 low nibbles
//          | k4 k5 k6 k7 | ...                                 high nibbles
//
// An int4 nibble indexes one of 16 tables. Each 16 bytes of a line choose their table by a nibble
// of the choices, low nibble first. int8 and int4 rows are rotated first; see codebook.h.
//
// Functions here are static: files built for different ISAs must not share a copy.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/base/cpu/integers.h"
#include "kernels/formats/dtype.h"

namespace moekit {

enum class Format {
#define WEIGHT_FORMAT(id, ...) id,
#include "kernels/formats/weight_formats.def"
#undef WEIGHT_FORMAT
};

constexpr struct {
  const char* name;
  int bits, row_bytes, group_bits, block_bits;
  bool packs_floats;
} kFormatRows[] = {
#define WEIGHT_FORMAT(id, name, bits, row_bytes, group_bits, block_bits, packs_floats, scheme) \
  {name, bits, row_bytes, group_bits, block_bits, packs_floats},
#include "kernels/formats/weight_formats.def"
#undef WEIGHT_FORMAT
};
constexpr int kFormats = sizeof kFormatRows / sizeof kFormatRows[0];

constexpr int kStripRows = 32;
constexpr int kGateRows = kStripRows / 2;
constexpr int kLineBytes = 128;
constexpr int kDepthStep = 64;
constexpr int kGroupSize = 32;
constexpr int kScaleBlock = 256;
// The longest row whose products, at most 127 * 127 each, sum within 32 bits.
constexpr int kMaxDepth = 131072;

// What is added to a signed weight to store it unsigned, as x86 dot products need.
constexpr int kInt8Zero = 128;
constexpr int kInt4Zero = 32;
constexpr int kGroup4Zero = 16;

static constexpr int level_zero(Format format) {
  return format == Format::kGroup4Wide ? kInt8Zero : kGroup4Zero;
}

// A group4 or group4_wide weight is (levels[nibble] - level_zero(format)) * scale.
struct GroupCode {
  uint8_t levels[16];
  Dtype scale_type;
};

static constexpr int depth_of(int columns) { return round_up(columns, kDepthStep); }

constexpr int kChoicesOffset = kStripRows * sizeof(float);

static constexpr size_t lines_offset(Format format, int depth) {
  const auto& row = kFormatRows[int(format)];
  return kStripRows * row.row_bytes +
         round_up(depth / kGroupSize * kStripRows * row.group_bits / 8, 64) +
         divide_up(depth, kScaleBlock) * kStripRows * row.block_bits / 8;
}

// Where a group format's offsets, zero points or units start.
static constexpr size_t extras_offset(int depth) { return depth / kGroupSize * kStripRows * 2; }

static constexpr size_t strip_bytes(Format format, int depth) {
  return lines_offset(format, depth) +
         size_t{kStripRows} * depth * kFormatRows[int(format)].bits / 8;
}

}  // namespace moekit
