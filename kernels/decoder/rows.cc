#include "kernels/decoder/rows.h"

#include <cmath>
#include <numeric>

#include "kernels/base/cpu/simd/portable.h"
// The width comes first.
#include "kernels/formats/read_float.h"
#include "kernels/formats/simd.h"

namespace moekit::decoder {
namespace {

// The values from `first` on, with zeros past `count`.
MOEKIT_INLINE F32 load_some(const void* values, int first, int count,
                            Dtype dtype = Dtype::kFloat32) {
  if (first + kLanes <= count)
    return load_floats(static_cast<const uint8_t*>(values) + first * size_of(dtype), dtype);
  F32 some{};
  for (int i = first; i < count; ++i) some[i - first] = read_float(values, dtype, i);
  return some;
}

// Fills out[0, count) with the vectors that `vector_at(first)` gives.
template <typename Function>
MOEKIT_INLINE void fill(float* out, int count, Function vector_at) {
  int first = 0;
  for (; first + kLanes <= count; first += kLanes) store(out + first, vector_at(first));
  if (first == count) return;
  const F32 last = vector_at(first);
  std::memcpy(out + first, &last, (count - first) * sizeof(float));
}

// Marks a choice as made. As a key, it is below every float, NaN included.
constexpr int32_t kTaken = INT32_MIN;

// Integers in the order of the floats.
MOEKIT_INLINE int32_t key_of(float value) {
  const int32_t bits = bit_cast<int32_t>(value);
  return bits < 0 ? larger(bits ^ INT32_MAX, kTaken + 1) : bits;
}

// Takes the largest key; the first, if several tie.
int take_largest(int32_t* keys, int count) {
  I32 lanes = I32{} + kTaken;
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) lanes = larger(lanes, load<I32>(keys + i));
  int32_t largest = largest_lane(lanes);
  for (; i < count; ++i) largest = larger(largest, keys[i]);
  const int index = std::find(keys, keys + count, largest) - keys;
  keys[index] = kTaken;
  return index;
}

// DeepSeek's limit: a group scores the sum of its two best experts, and only the best groups stay.
void limit_groups(const Router& router, const float* scores, int32_t* keys, int32_t* group_keys) {
  const int size = router.logits.rows / router.groups;
  for (int group = 0; group < router.groups; ++group) {
    float best = -INFINITY, second = -INFINITY;
    for (int i = group * size; i < (group + 1) * size; ++i) {
      const float bias = router.selection_bias.data ? read_float(router.selection_bias.data,
                                                                 router.selection_bias.dtype, i)
                                                    : 0;
      second = larger(second, smaller(best, scores[i] + bias));
      best = larger(best, scores[i] + bias);
    }
    group_keys[group] = key_of(best + second);
  }
  for (int i = 0; i < router.kept_groups; ++i) take_largest(group_keys, router.groups);
  for (int group = 0; group < router.groups; ++group) {
    if (group_keys[group] != kTaken) std::fill_n(keys + group * size, size, key_of(-INFINITY));
  }
}

}  // namespace

float inverse_rms(const Norm& norm, const float* x) {
  if (norm.size == 0) return 1;
  F32 sums[4] = {};
  for (int first = 0; first < norm.size; first += 4 * kLanes) {
    MOEKIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const F32 values = load_some(x, first + i * kLanes, norm.size);
      sums[i] += values * values;
    }
  }
  const F32 sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  return 1 / std::sqrt(((sum[0] + sum[1]) + (sum[2] + sum[3])) / norm.size + norm.epsilon);
}

void apply_norm(const Norm& norm, float factor, int first, int count, const float* x, float* out) {
  if (norm.size == 0) return void(std::memmove(out, x, count * sizeof(float)));
  const Dtype dtype = norm.weight.dtype;
  const float offset = norm.weight_offset;
  const void* weight = static_cast<const uint8_t*>(norm.weight.data) + first * size_of(dtype);
  fill(out, count, [=](int i) {
    return load_some(x, i, count) * factor * (load_some(weight, i, count, dtype) + offset);
  });
}

Row normalized(const Norm& norm, const float* x, float* buffer) {
  if (norm.size == 0) return {x, Dtype::kFloat32};
  apply_norm(norm, inverse_rms(norm, x), 0, norm.size, x, buffer);
  return {buffer, Dtype::kFloat32};
}

void rotate(const Rotary& rotary, const float* cos, const float* sin, const float* x, float* out) {
  const int half = rotary.size / 2;
  if (rotary.is_interleaved) {
    for (int i = 0; i < half; ++i) {
      out[i] = x[2 * i] * cos[i] - x[2 * i + 1] * sin[i];
      out[half + i] = x[2 * i + 1] * cos[i] + x[2 * i] * sin[i];
    }
    return;
  }
  auto times = [=](const float* a, const float* b, int i) {
    return load_some(a, i, half) * load_some(b, i, half);
  };
  fill(out, half, [=](int i) { return times(x, cos, i) - times(x + half, sin, i); });
  fill(out + half, half, [=](int i) { return times(x + half, cos, i) + times(x, sin, i); });
}

void activate(Activation activation, const float* gate, const float* up, float factor, int count,
              float* out) {
  with_gating(activation, [=](auto gating) {
    fill(out, count, [=](int i) {
      return gated<decltype(gating)>(load_some(gate, i, count), load_some(up, i, count)) * factor;
    });
  });
}

void gate_by_sigmoid(const float* gate, const float* x, int count, float* out) {
  fill(out, count, [=](int i) {
    return sigmoid(load_some(gate, i, count)) * (x ? load_some(x, i, count) : splat(1));
  });
}

void route(const Router& router, const float* logits, float factor, float* work, int32_t* ids,
           float* weights) {
  const int experts = router.logits.rows;
  float* scores = work;
  int32_t* keys = reinterpret_cast<int32_t*>(work + experts);
  float total = 1;
  if (router.uses_sigmoid) {
    gate_by_sigmoid(logits, nullptr, experts, scores);
  } else {
    const float largest = *std::max_element(logits, logits + experts);
    fill(scores, experts,
         [=](int i) { return exp_of_negative(load_some(logits, i, experts) - largest); });
    if (!router.normalizes) total = std::accumulate(scores, scores + experts, 0.0f);
  }
  // Softmax keeps the order of the logits, which tell apart even those whose scores are zero.
  const float* ranked = router.uses_sigmoid ? scores : logits;
  const Row bias = router.selection_bias;
  for (int i = 0; i < experts; ++i) {
    keys[i] = key_of(bias.data ? ranked[i] + read_float(bias.data, bias.dtype, i) : ranked[i]);
  }
  if (router.kept_groups < router.groups) limit_groups(router, scores, keys, keys + experts);
  float chosen = 1e-20f;
  for (int k = 0; k < router.top_k; ++k) {
    ids[k] = take_largest(keys, experts);
    chosen += weights[k] = scores[ids[k]];
  }
  for (int k = 0; k < router.top_k; ++k) {
    weights[k] = weights[k] / (router.normalizes ? chosen : total) * router.scale * factor;
  }
}

}  // namespace moekit::decoder
