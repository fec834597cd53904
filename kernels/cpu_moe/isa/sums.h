// How each format adds up its products. A tile starts its sums in registers, adds a run of words to
// them, and flushes them into the product's output; `finish` then turns that into floats.
//
// An `Isa` has the byte dot products and the tile sizes that its registers allow; see scalar.cc.
#pragma once

#include "kernels/cpu_moe/isa/sources.h"

namespace moekit::cpu_moe {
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

template <typename Isa>
struct Int8Sums : RowSums<Isa::kUnsignedWeights ? kInt8Zero : 0> {
  static MOEKIT_INLINE U32 add(U32 sum, U8 line, U32 word) {
    return Isa::dot(sum, Isa::kUnsignedWeights ? line : line ^ kInt8Zero, word);
  }

  static void add_spills(const Product& p) {
    const uint8_t* lines = lines_of<Format::kInt8>(p);
    const ptrdiff_t stride = panel_stride(p.tokens);
    const int blocks = p.depth / kBlockBytes;
    for (int t = 0; t < p.tokens; ++t) {
      const uint8_t* token = p.panel + t * kBlockBytes;
      U32 sums[kLineVectors] = {};
      for (int i = load<RowTrailer>(token + blocks * stride).spills - 1; i >= 0; --i) {
        const uint8_t* spill = token + spill_offset(blocks, i, stride);
        const uint8_t* line = lines + load<Spill>(spill).line * kLineBytes;
        const U32 word = broadcast_word(spill + offsetof(Spill, word));
        MOEKIT_UNROLL
        for (int v = 0; v < kLineVectors; ++v) {
          sums[v] = add(sums[v], load<U8>(line + v * kVectorBytes), word);
        }
      }
      MOEKIT_UNROLL
      for (int v = 0; v < kLineVectors; ++v) add_to(p.out + t * kStripRows + v * kLanes, sums[v]);
    }
  }

  static void finish(const Product& p) {
    if constexpr (Isa::kShortPairs) add_spills(p);
    Int8Sums::RowSums::finish(p);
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

template <typename Isa>
struct Int4Sums : RowSums<Isa::kPairSums ? 0 : kInt4Zero> {
  static constexpr int kRunWords = Isa::kPairSums ? kBlockWords : kAnyLength;

  static MOEKIT_INLINE U32 start(const Place& place) {
    if constexpr (!Isa::kPairSums) return U32{};
    const Product& p = place.product;
    return broadcast_word(place.token + pair_starts_offset(p.depth / kBlockBytes,
                                                           place.word / kBlockWords,
                                                           panel_stride(p.tokens)));
  }
  static MOEKIT_INLINE U32 add(U32 sum, U8 line, U32 word) {
    return add_small<Isa>(sum, line, word);
  }
  static MOEKIT_INLINE void flush(U32 sum, const Place& place) {
    add_to(place.out, widen_small<Isa>(sum));
  }
};

template <typename Isa>
struct GroupSums {
  using Sum = U32;
  static constexpr int kValueBytes = 1, kRunWords = kGroupSize / 4;

  static MOEKIT_INLINE const uint8_t* trailer(const Place& place) {
    const Product& p = place.product;
    const size_t group = place.word / kRunWords;
    return place.token +
           (p.depth / kBlockBytes + group / kGroupsPerBlock) * panel_stride(p.tokens) +
           group % kGroupsPerBlock * sizeof(GroupTrailer);
  }
  static MOEKIT_INLINE Sum start(const Place& place) {
    return broadcast_word(trailer(place) + (Isa::kPairSums ? offsetof(GroupTrailer, pair_starts)
                                                           : offsetof(GroupTrailer, start)));
  }
  static MOEKIT_INLINE Sum add(Sum sum, U8 line, U32 word) {
    return add_small<Isa>(sum, line, word);
  }
  static MOEKIT_INLINE F32 line_scales(const Product& p, size_t word, size_t offset) {
    const uint8_t* scales = p.strip + (word / kRunWords * kStripRows + offset / 4) * 2;
    if (p.code.scale_type == Dtype::kFloat16) return load_float16(scales);
    return load_floats(scales, Dtype::kBfloat16);
  }
  static MOEKIT_INLINE void flush(Sum sum, const Place& place, F32 scales) {
    const F32 token_scale = (F32)broadcast_word(trailer(place));
    add_to(place.out, to_float((I32)widen_small<Isa>(sum)) * scales * token_scale);
  }
  static void finish(const Product&) {}
};

template <typename Sums>
constexpr bool kHasLineScales = false;
template <typename Isa>
constexpr bool kHasLineScales<GroupSums<Isa>> = true;

// Whether any order of a row's blocks gives the same bits.
template <typename Sums>
constexpr bool kAddsInAnyOrder = false;
template <typename Isa>
constexpr bool kAddsInAnyOrder<Int8Sums<Isa>> = true;
template <typename Isa>
constexpr bool kAddsInAnyOrder<Int4Sums<Isa>> = true;

}  // namespace
}  // namespace moekit::cpu_moe
