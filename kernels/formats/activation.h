// activations.def as C++.
#pragma once

namespace moekit {

enum class Activation {
#define ACTIVATION(id, ...) id,
#include "kernels/formats/activations.def"
#undef ACTIVATION
};

enum class Curve { kSigmoid, kNormalCdf };

// An activation's row, as constants that device code can read too.
template <Activation>
struct Gating;

#define ACTIVATION(id, name, curve, scale, cubic, limit, up_offset)                               \
  template <>                                                                                     \
  struct Gating<Activation::id> {                                                                 \
    static constexpr Curve kCurve = Curve::curve;                                                 \
    static constexpr float kScale = scale, kCubic = cubic, kLimit = limit, kUpOffset = up_offset; \
  };
#include "kernels/formats/activations.def"
#undef ACTIVATION

// Calls `body` with the activation's Gating.
template <typename Body>
static void with_gating(Activation activation, Body body) {
#define ACTIVATION(id, ...) \
  if (activation == Activation::id) return body(Gating<Activation::id>{});
#include "kernels/formats/activations.def"
#undef ACTIVATION
}

}  // namespace moekit
