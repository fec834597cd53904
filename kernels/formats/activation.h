// activations.def as C++.
#pragma once

namespace moekit {

enum class Activation {
#define ACTIVATION(id, ...) id,
#include "kernels/formats/activations.def"
#undef ACTIVATION
  kCustomSilu,
  kRelu2,  // max(up, 0) squared, for experts that have no gate.
};

// With g = min(gate, gate_limit) and u = clamp(up, -up_limit, up_limit), this is
// cap(g, gate_cap) * sigmoid(scale * g) * (cap(u, up_cap) + up_offset).
// cap(v, c) is c * tanh(v / c), or v if c is 0. A limit may be infinite.
struct CustomSilu {
  float scale, gate_limit, up_limit, up_offset, gate_cap, up_cap;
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

// Calls `body` with the Gating of a row of the table.
template <typename Body>
static void with_gating(Activation activation, Body body) {
#define ACTIVATION(id, ...) \
  if (activation == Activation::id) return body(Gating<Activation::id>{});
#include "kernels/formats/activations.def"
#undef ACTIVATION
}

// The same for any activation that has a gate.
template <typename Body>
static void with_gating(Activation activation, const CustomSilu& custom, Body body) {
  activation == Activation::kCustomSilu ? body(custom) : with_gating(activation, body);
}

}  // namespace moekit
