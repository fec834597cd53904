// Sources decode a strip's lines into vectors. A token is a series of 4-byte words, and each word
// multiplies one decoded line; a source yields the lines of two words at a time.
#pragma once

#include "kernels/cpu_moe/isa/vector.h"

namespace moekit::cpu_moe {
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

struct WidenedBf16Lines : PairedLines {
  explicit WidenedBf16Lines(const Product& p) : PairedLines{lines_of<Format::kBf16>(p)} {}
  MOEKIT_INLINE void decode(int offset, U8& first, U8& second) const {
    const U32 pairs = load<U32>(lines + offset);
    first = (U8)(pairs << 16);
    second = (U8)(pairs & 0xffff0000);
  }
};

struct Int4Lines : PairedLines {
  const uint8_t* choices;

  explicit Int4Lines(const Product& p)
      : PairedLines{lines_of<Format::kInt4>(p)}, choices(p.strip + kChoicesOffset) {}
  MOEKIT_INLINE void skip(int words, int offset) {
    PairedLines::skip(words, offset);
    choices += words * 2 + offset / 32;
  }
  MOEKIT_INLINE void decode(int offset, U8& first, U8& second) const {
    look_up(load_tables(kInt4Levels, choices, offset), offset, first, second);
  }
};

struct Group4Lines : PairedLines {
  U8 table;

  explicit Group4Lines(const Product& p) : PairedLines{lines_of<Format::kGroup4>(p)} {
    uint8_t repeated[kVectorBytes];
    for (int i = 0; i < kVectorBytes; i += 16) std::memcpy(repeated + i, p.code.levels, 16);
    table = load<U8>(repeated);
  }
  MOEKIT_INLINE void decode(int offset, U8& first, U8& second) const {
    look_up(table, offset, first, second);
  }
};

}  // namespace
}  // namespace moekit::cpu_moe
