#include "kernels/cpu_matmul/group4.h"

#include <cmath>
#include <cstring>

#include "kernels/formats/read_float.h"

namespace moekit::cpu_matmul {
namespace {

// Nibbles 0 1 2 3 4 5 6 7 become 0 4 1 5 2 6 3 7.
uint32_t interleave_nibbles(uint32_t word) {
  uint32_t swapped = (word ^ word >> 8) & 0x0000ff00;
  word ^= swapped | swapped << 8;
  swapped = (word ^ word >> 4) & 0x00f000f0;
  return word ^ (swapped | swapped << 4);
}

}  // namespace

bool pack_group4_row(Group4Matrix source, int64_t source_row, int columns, Dtype scale_type,
                     uint8_t* strip, int row) {
  const uint16_t* scales = source.scales + source_row * (columns / kGroupSize);
  for (int group = 0; group < columns / kGroupSize; ++group) {
    if (!std::isfinite(read_float(scales, scale_type, group))) return false;
    std::memcpy(strip + (group * kStripRows + row) * sizeof *scales, scales + group,
                sizeof *scales);
  }
  const uint8_t* codes = source.codes + source_row * (columns / 2);
  uint8_t* target = strip + lines_offset(Format::kGroup4, depth_of(columns)) + row * 4;
  for (int line = 0; line < columns / 8; ++line) {
    uint32_t word;
    std::memcpy(&word, codes + line * 4, 4);
    word = interleave_nibbles(word);
    std::memcpy(target + line * kLineBytes, &word, 4);
  }
  return true;
}

}  // namespace moekit::cpu_matmul
