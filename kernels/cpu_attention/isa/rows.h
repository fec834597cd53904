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

MOEKIT_INLINE F32 scaled_query(const Problem& p, int64_t row, int column) {
  const int size = size_of(p.query_type), tail = column - padded(p.key_dim);
  const uint8_t* q = static_cast<const uint8_t*>(p.q) + row * (p.key_dim + p.tail_dim) * size;
  if (tail >= 0) q += p.key_dim * size, column = tail;
  return load_part(q, column, tail < 0 ? p.key_dim : p.tail_dim, p.query_type) * p.scale;
}

MOEKIT_INLINE void store_result(const Problem& p, int64_t row, int column, F32 v) {
  uint8_t* out = static_cast<uint8_t*>(p.out) + row * p.value_dim * size_of(p.query_type);
  store_part(out, column, p.value_dim, p.query_type, v);
}

// The softmax's running state, with a row in each lane.
struct Softmax {
  F32 largest, sum;

  static MOEKIT_INLINE Softmax of_sinks(F32 sinks) {
    const F32 largest = larger(splat(kNoLogit), sinks);
    return {largest, exp_of_negative(sinks - largest)};
  }
};

// A row that saw no key gives zeros.
MOEKIT_INLINE F32 inverse_or_zero(F32 sum) { return sum == 0 ? F32{} : 1 / sum; }

// Where a tile's row `r` ends up.
struct Results {
  const Problem& p;
  const Tile& tile;
  float* partials;

  MOEKIT_INLINE void set(int r, int column, F32 v) const {
    if (!partials) return store_result(p, tile.rows[r], column, v);
    store(partials + r * partial_floats(p.value_dim) + column, v);
  }
  MOEKIT_INLINE void set_softmax(int r, float largest, float sum) const {
    if (!partials) return;
    float* end = partials + r * partial_floats(p.value_dim) + padded(p.value_dim);
    end[0] = largest, end[1] = sum;
  }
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
    const F32 weight = load<F32>(weights + i) * exp_of_negative(load<F32>(logits + i) - largest);
    store(weights + i, weight);
    total += weight;
  }
  const F32 inverse = inverse_or_zero(sum_lanes(total));
  for (int column = 0; column < p.value_dim; column += kLanes) {
    F32 sum = {};
    for (int i = 0; i < splits; ++i) sum += load<F32>(partials + i * stride + column) * weights[i];
    store_result(p, row, column, sum * inverse);
  }
}

}  // namespace
}  // namespace moekit::cpu_attention
