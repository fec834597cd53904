// Sources decode a strip's lines into vectors. A token is a series of 4-byte words, and each word
// multiplies one decoded line; a source yields the lines of two words at a time.
#pragma once

#include "kernels/cpu_matmul/isa/lines.h"

namespace moekit::cpu_matmul {
namespace {

constexpr int kBlockWords = kBlockBytes / 4;

// Lines that need no decoding.
struct PlainLines {
  static constexpr bool kDecodes = false;
  const uint8_t* lines;

  // Moves on by `words`, and `offset` bytes into the line.
  MOEKIT_INLINE void skip(int words, int offset) { lines += words * kLineBytes + offset; }
  MOEKIT_INLINE U8 line(int word, int offset) const {
    return load<U8>(lines + word * kLineBytes + offset);
  }
};

template <Format kFormat>
MOEKIT_INLINE const uint8_t* lines_of(const Product& p) {
  return p.strip + lines_offset(kFormat, p.depth);
}

template <Format kFormat>
struct StoredLines : PlainLines {
  explicit StoredLines(const Product& p) : PlainLines{lines_of<kFormat>(p)} {}
};

// Lines that each hold two words' weights.
struct PairedLines {
  static constexpr bool kDecodes = true;
  const uint8_t* lines;

  MOEKIT_INLINE void skip(int words, int offset) { lines += words / 2 * kLineBytes + offset; }
  MOEKIT_INLINE void look_up(U8 tables, int offset, U8& first, U8& second) const {
    const U8 nibbles = load<U8>(lines + offset);
    first = lookup(tables, nibbles & 15);
    second = lookup(tables, (U8)((U16)nibbles >> 4) & 15);
  }
};

}  // namespace
}  // namespace moekit::cpu_matmul
