#include <cmath>

#include "kernels/formats/codebook.h"
#include "kernels/formats/layout.h"

namespace moekit {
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

}  // namespace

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

}  // namespace moekit
