#include "kernels/cpu_moe/unpack.h"

#include <cmath>

#include "kernels/cpu_moe/codebook.h"
#include "kernels/cpu_moe/half.h"

namespace moekit::cpu_moe {
namespace {

using Four = float __attribute__((vector_size(16), aligned(4), may_alias));

// The Hadamard butterflies of every distance from `shortest`, a multiple of 4, up.
void butterflies(float* values, int length, int shortest) {
  Four* fours = reinterpret_cast<Four*>(values);
  for (int distance = shortest / 4; distance < length / 4; distance *= 2) {
    for (int start = 0; start < length / 4; start += 2 * distance) {
      for (int i = start; i < start + distance; ++i) {
        const Four low = fours[i], high = fours[i + distance];
        fours[i] = low + high;
        fours[i + distance] = low - high;
      }
    }
  }
}

void unmix_steps(float* window, int steps) {
  butterflies(window, steps * kDepthStep, kDepthStep);
  for (int step = 0; step < steps; ++step) {
    const float factor = kRotationSigns.sign[step % kSigns] / std::sqrt(float(steps));
    for (int i = 0; i < kDepthStep; ++i) window[step * kDepthStep + i] *= factor;
  }
}

void unrotate(float* values, int depth, float scale) {
  const int steps = depth / kDepthStep, window = window_steps(steps);
  if (steps > window) unmix_steps(values + (steps - window) * kDepthStep, window);
  unmix_steps(values, window);
  const float factor = scale / std::sqrt(float(kDepthStep));
  for (int first = 0; first < depth; first += kDepthStep) {
    float* step = values + first;
    for (float* v = step; v < step + kDepthStep; v += 4) {
      const float a = v[0] + v[1], b = v[0] - v[1], c = v[2] + v[3], d = v[2] - v[3];
      *reinterpret_cast<Four*>(v) = Four{a + c, b + d, a - c, b - d};
    }
    butterflies(step, kDepthStep, 4);
    for (int i = 0; i < kDepthStep; ++i)
      step[i] *= kRotationSigns.sign[first % kSigns + i] * factor;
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
