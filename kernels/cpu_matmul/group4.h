// Lays out weights that are already in 4-bit groups, changing no value.
#pragma once

#include "kernels/formats/layout.h"

namespace moekit::cpu_matmul {

// codes[rows][columns / 2], the even column in the low nibble, and scales[rows][columns / 32].
struct Group4Matrix {
  const uint8_t* codes;
  const uint16_t* scales;
};

// Writes `source_row` as `row` of a zeroed strip. Returns whether its scales are finite.
bool pack_group4_row(Group4Matrix source, int64_t source_row, int columns, Dtype scale_type,
                     uint8_t* strip, int row);

}  // namespace moekit::cpu_matmul
