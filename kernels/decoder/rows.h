// The small ops on one token. They use the portable vectors, so every ISA gives the same bits.
#pragma once

#include "kernels/decoder/description.h"

namespace moekit::decoder {

// What normalises these `norm.size` values; 1 if the norm has no size.
float inverse_rms(const Norm& norm, const float* x);
// out[i] = x[i] * factor * the norm's weight at first + i, for i below `count`.
void apply_norm(const Norm& norm, float factor, int first, int count, const float* x, float* out);
// Returns the normalised token, which is in `buffer` unless the norm has no size.
Row normalized(const Norm& norm, const float* x, float* buffer);

// Rotates the first `rotary.size` values. The two members of each pair land half of that apart.
void rotate(const Rotary& rotary, const float* cos, const float* sin, const float* x, float* out);

// out[i] = factor * the activation of gate[i] and up[i].
void activate(Activation activation, const float* gate, const float* up, float factor, int count,
              float* out);
// out[i] = sigmoid(gate[i]), times x[i] unless that is null.
void gate_by_sigmoid(const float* gate, const float* x, int count, float* out);

// Chooses a token's experts, and multiplies their weights by `factor`. `work` holds two floats for
// each expert, and one for each group.
void route(const Router& router, const float* logits, float factor, float* work, int32_t* ids,
           float* weights);

}  // namespace moekit::decoder
