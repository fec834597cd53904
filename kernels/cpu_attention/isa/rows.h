// Rows of any length and dtype: conversion, a tile's inputs and results, and the merge of splits.
#pragma once

#include "kernels/cpu_attention/isa/shuffle.h"
#include "kernels/cpu_attention/tile.h"
#include "kernels/formats/simd.h"

namespace moekit::cpu_attention {
namespace {

constexpr float kInfinity = __builtin_inff();
// The largest logit before any key. It is finite, so that a hidden key's weight is 0 and not NaN.
constexpr float kNoLogit = -__FLT_MAX__;

// Logits are kept in base 2, which makes the exponential a third cheaper.
constexpr float kLog2E = 1.44269504f;

// 2^z for z <= 0, to 3e-7 of its value. It is exactly 1 at 0, and exactly 0 from -127 down.
MOEKIT_INLINE F32 weight_of(F32 z) {
  constexpr float kBiased = kRounder + 127;
  // A minimax fit on [-0.5, 0.5].
  constexpr float kSeries[] = {0.00132647273f, 0.00967151299f, 0.0555073358f,
                               0.240222424f,   0.693147004f,   1};
  // In this order a NaN passes through.
  z = larger(splat(-127), z);
  const F32 shifted = z + kBiased, fraction = z - (shifted - kBiased);
  F32 series = splat(kSeries[0]);
  MOEKIT_UNROLL
  for (int i = 1; i < 6; ++i) series = multiply_add(series, fraction, splat(kSeries[i]));
  return series * (F32)((U32)shifted << 23);
}

__attribute__((noinline)) F32 load_few(const uint8_t* source, int count, Dtype dtype) {
  F32 bytes = {};
  if (count > 0) std::memcpy(&bytes, source, count * size_of(dtype));
  return load_floats(&bytes, dtype);
}

__attribute__((noinline)) void store_few(uint8_t* target, int count, Dtype dtype, F32 v) {
  F32 bytes = {};
  store_floats(&bytes, dtype, v);
  if (count > 0) std::memcpy(target, &bytes, count * size_of(dtype));
}

// The vector at `column` of a row of `count` entries, with zeros after its end.
MOEKIT_INLINE F32 load_part(const void* row, int column, int count, Dtype dtype) {
  const uint8_t* source = static_cast<const uint8_t*>(row) + column * size_of(dtype);
  return column + kLanes <= count ? load_floats(source, dtype)
                                  : load_few(source, count - column, dtype);
}

MOEKIT_INLINE void store_part(void* row, int column, int count, Dtype dtype, F32 v) {
  uint8_t* target = static_cast<uint8_t*>(row) + column * size_of(dtype);
  if (column + kLanes <= count) return store_floats(target, dtype, v);
  store_few(target, count - column, dtype, v);
}

bool encode(const float* source, int count, Dtype dtype, uint8_t* target) {
  I32 overflows = {};
  for (int i = 0; i < count; i += kLanes) {
    const F32 v = load_part(source, i, count, Dtype::kFloat32);
    store_part(target, i, count, dtype, v);
    const F32 stored = load_part(target, i, count, dtype);
    overflows |= (magnitude_bits(v) < kInfinityBits) & (magnitude_bits(stored) >= kInfinityBits);
  }
  return sum_lanes(overflows)[0] == 0;
}

void decode(const uint8_t* source, int count, Dtype dtype, float* target) {
  for (int i = 0; i < count; i += kLanes) {
    store_part(target, i, count, Dtype::kFloat32, load_part(source, i, count, dtype));
  }
}

// A key's columns inside a tile, where its two parts are each padded.
MOEKIT_INLINE int key_columns(const Problem& p) { return padded(p.key_dim) + padded(p.tail_dim); }

MOEKIT_INLINE const uint8_t* query_at(const Problem& p, int64_t row) {
  return static_cast<const uint8_t*>(p.q) + row * (p.key_dim + p.tail_dim) * size_of(p.query_type);
}

MOEKIT_INLINE uint8_t* result_at(const Problem& p, int64_t row) {
  return static_cast<uint8_t*>(p.out) + row * p.value_dim * size_of(p.query_type);
}

// The vector at one of the key_columns() of each of these queries, scaled.
template <int kRows>
MOEKIT_INLINE void load_queries(const Problem& p, const uint8_t* const* queries, int column,
                                F32 (&v)[kRows]) {
  const float scale = p.scale * kLog2E;
  if (p.query_type == Dtype::kFloat32 && column + kLanes <= p.key_dim) {
    MOEKIT_UNROLL
    for (int r = 0; r < kRows; ++r) v[r] = load<F32>(queries[r] + column * sizeof(float)) * scale;
    return;
  }
  const bool is_tail = column >= padded(p.key_dim);
  const int offset = is_tail ? p.key_dim * size_of(p.query_type) : 0;
  if (is_tail) column -= padded(p.key_dim);
#pragma GCC unroll 1
  for (int r = 0; r < kRows; ++r) {
    v[r] = load_part(queries[r] + offset, column, is_tail ? p.tail_dim : p.key_dim, p.query_type);
    v[r] *= scale;
  }
}

// The softmax's running state, with a row in each lane.
struct Softmax {
  F32 largest, sum;

  static MOEKIT_INLINE Softmax of_sinks(F32 sinks) {
    sinks *= kLog2E;
    const F32 largest = larger(splat(kNoLogit), sinks);
    return {largest, sinks == -kInfinity ? F32{} : splat(1)};
  }
};

// A row that saw no key gives zeros.
MOEKIT_INLINE F32 inverse_or_zero(F32 sum) { return sum == 0 ? F32{} : 1 / sum; }

// Where a tile's rows end up.
class Results {
 public:
  MOEKIT_INLINE Results(const Problem& p, const Tile& tile, float* partials)
      : count(tile.count),
        dim_(partials ? padded(p.value_dim) : p.value_dim),
        dtype_(partials ? Dtype::kFloat32 : p.query_type),
        is_partial_(partials) {
    for (int r = 0; r < count; ++r) {
      rows_[r] = partials ? static_cast<void*>(partials + r * partial_floats(p.value_dim))
                          : result_at(p, tile.rows[r]);
    }
  }

  MOEKIT_INLINE void set(int r, int column, F32 v) const {
    store_part(rows_[r], column, dim_, dtype_, v);
  }
  // Sets the rows from `first` on that there are.
  MOEKIT_INLINE void set(int first, int column, const F32 (&v)[kLanes]) const {
    if (dtype_ == Dtype::kFloat32 && column + kLanes <= dim_ && first + kLanes <= count) {
      MOEKIT_UNROLL
      for (int i = 0; i < kLanes; ++i) store(static_cast<float*>(rows_[first + i]) + column, v[i]);
    } else {
      for (int i = 0; i < smaller(kLanes, count - first); ++i) set(first + i, column, v[i]);
    }
  }
  MOEKIT_INLINE void set_softmax(int r, float largest, float sum) const {
    if (!is_partial_) return;
    float* end = static_cast<float*>(rows_[r]) + dim_;
    end[0] = largest, end[1] = sum;
  }

  const int count;

 private:
  const int dim_;
  const Dtype dtype_;
  const bool is_partial_;
  void* rows_[kTileRows];
};

void merge(const Problem& p, const float* partials, int splits, int64_t stride, int64_t row) {
  float logits[kMaxSplits], weights[kMaxSplits], largest = kNoLogit;
  for (int i = 0; i < padded(splits); ++i) {
    logits[i] = i < splits ? partials[i * stride + padded(p.value_dim)] : kNoLogit;
    weights[i] = i < splits ? partials[i * stride + padded(p.value_dim) + 1] : 0;
    largest = larger(largest, logits[i]);
  }
  F32 total = {};
  for (int i = 0; i < splits; i += kLanes) {
    const F32 weight = load<F32>(weights + i) * weight_of(load<F32>(logits + i) - largest);
    store(weights + i, weight);
    total += weight;
  }
  const F32 inverse = inverse_or_zero(sum_lanes(total));
  for (int column = 0; column < p.value_dim; column += kLanes) {
    F32 sum = {};
    for (int i = 0; i < splits; ++i) sum += load<F32>(partials + i * stride + column) * weights[i];
    store_part(result_at(p, row), column, p.value_dim, p.query_type, sum * inverse);
  }
}

}  // namespace
}  // namespace moekit::cpu_attention
