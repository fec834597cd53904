#include "kernels/cpu_moe/unpack.h"

#include <cmath>

#include "kernels/cpu_moe/codebook.h"
#include "kernels/cpu_moe/half.h"

namespace moekit::cpu_moe {
namespace {

// The butterflies of distance 1 and 2 go together, and the rest four at a time, for speed.
void hadamard(float* run, int length) {
  using Four = float __attribute__((vector_size(16), aligned(4), may_alias));
  Four* fours = reinterpret_cast<Four*>(run);
  for (int i = 0; i < length / 4; ++i) {
    const Four v = fours[i];
    const float a = v[0] + v[1], b = v[0] - v[1], c = v[2] + v[3], d = v[2] - v[3];
    fours[i] = Four{a + c, b + d, a - c, b - d};
  }
  for (int distance = 1; distance < length / 4; distance *= 2) {
    for (int start = 0; start < length / 4; start += 2 * distance) {
      for (int i = start; i < start + distance; ++i) {
        const Four low = fours[i], high = fours[i + distance];
        fours[i] = low + high;
        fours[i + distance] = low - high;
      }
    }
  }
}

void unrotate(float* values, int depth, float scale) {
  for (int start = 0, length; start < depth; start += length) {
    length = rotation_length(depth - start);
    hadamard(values + start, length);
    const float factor = scale / std::sqrt(float(length));
    for (int i = 0; i < length; ++i) values[start + i] *= kRotationSigns.sign[i] * factor;
  }
}

}  // namespace

void unpack_row(Format format, const GroupCode& code, const uint8_t* strip, int depth, int row,
                float* out) {
  const uint8_t* words = strip + lines_offset(format, depth) + row * 4;
  auto nibble = [&](unsigned k) { return words[k / 8 * kLineBytes + k % 4] >> (k & 4) & 15; };
  const unsigned count = depth;
  switch (format) {
    case Format::kBf16:
      for (unsigned k = 0; k < count; ++k) {
        out[k] = read_float(words + k / 2 * kLineBytes, Dtype::kBfloat16, k % 2);
      }
      return;
    case Format::kGroup4:
      for (unsigned k = 0; k < count; ++k) {
        const float scale = read_float(strip, code.scale_type, k / kGroupSize * kStripRows + row);
        out[k] = (code.levels[nibble(k)] - kGroup4Zero) * scale;
      }
      return;
    case Format::kInt8:
      for (unsigned k = 0; k < count; ++k) out[k] = words[k / 4 * kLineBytes + k % 4] - kInt8Zero;
      break;
    case Format::kInt4:
      for (unsigned k = 0; k < count; ++k) {
        const uint8_t choices = strip[kChoicesOffset + k / 8 * 4 + row / 8];
        out[k] = kInt4Levels.pair[choices][row / 4 % 2 * 16 + nibble(k)] - kInt4Zero;
      }
      break;
  }
  unrotate(out, depth, read_float(strip, Dtype::kFloat32, row));
}

}  // namespace moekit::cpu_moe
