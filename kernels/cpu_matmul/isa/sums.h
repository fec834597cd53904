// How each format adds up its products. A tile starts its sums in registers, adds a run of words to
// them, and flushes them into the product's output; `finish` then turns that into floats.
//
// An `Isa` has the byte dot products and the tile sizes that its registers allow; see scalar.cc.
#pragma once

#include "kernels/cpu_matmul/isa/sources.h"

namespace moekit::cpu_matmul {
namespace {

// Where a run's sums come from and belong.
struct Place {
  const Product& product;
  size_t word;
  const uint8_t* token;
  float* out;
};

template <typename Vector>
MOEKIT_INLINE void add_to(float* out, Vector sums) {
  store(out, load<Vector>(out) + sums);
}

// A run of this length lasts as long as the tile does.
constexpr int kAnyLength = 0;

struct FloatSums {
  using Sum = F32;
  static constexpr int kValueBytes = 4, kRunWords = kAnyLength;

  static MOEKIT_INLINE Sum start(const Place&) { return Sum{}; }
  static MOEKIT_INLINE Sum add(Sum sum, U8 line, U32 word) {
    return multiply_add((F32)line, (F32)word, sum);
  }
  static MOEKIT_INLINE void flush(Sum sum, const Place& place) { add_to(place.out, sum); }
  static void finish(const Product&) {}
};

// Integer sums over a whole row. They may wrap, since only the end result must fit.
template <int kZero>
struct RowSums {
  using Sum = U32;
  static constexpr int kValueBytes = 1, kRunWords = kAnyLength;

  static MOEKIT_INLINE Sum start(const Place&) { return Sum{}; }
  static MOEKIT_INLINE void flush(Sum sum, const Place& place) { add_to(place.out, sum); }
  static void finish(const Product& p) {
    const uint8_t* trailers = p.panel + p.depth / kBlockBytes * panel_stride(p.tokens);
    F32 scales[kLineVectors];
    std::memcpy(scales, p.strip, sizeof scales);
    float* out = p.out;
    for (int left = p.tokens; left > 0; --left, trailers += kBlockBytes, out += kStripRows) {
      const RowTrailer row = load<RowTrailer>(trailers);
      const uint32_t excess = uint32_t{kZero} * row.sum;
      MOEKIT_UNROLL
      for (int v = 0; v < kLineVectors; ++v) {
        const I32 sums = (I32)(load<U32>(out + v * kLanes) - excess);
        store(out + v * kLanes, to_float(sums) * scales[v] * row.scale);
      }
    }
  }
};

// With Isa::kPairSums, small levels allow 16-bit sums, which spare a third of the instructions.
template <typename Isa>
MOEKIT_INLINE U32 add_small(U32 sum, U8 line, U32 word) {
  if constexpr (Isa::kPairSums) {
    return Isa::dot_pairs(sum, line, word);
  } else {
    return Isa::dot(sum, line, word);
  }
}

template <typename Isa>
MOEKIT_INLINE U32 widen_small(U32 sum) {
  if constexpr (Isa::kPairSums) {
    return Isa::add_pairs(sum);
  } else {
    return sum;
  }
}

// Whether the sums have `line_scales`, which `flush` then takes.
template <typename Sums>
constexpr bool kHasLineScales = false;

template <typename Sums>
MOEKIT_INLINE auto line_scales_of(const Product& p, size_t word, size_t offset) {
  if constexpr (kHasLineScales<Sums>) {
    return Sums::line_scales(p, word, offset);
  } else {
    return nullptr;
  }
}

// The most cache lines of scales or table choices that go with 32 columns of a strip.
template <typename Sums>
constexpr int kHeadLinesPerRound = 1;

// Whether any order of a row's blocks gives the same bits.
template <typename Sums>
constexpr bool kAddsInAnyOrder = false;

}  // namespace
}  // namespace moekit::cpu_matmul
