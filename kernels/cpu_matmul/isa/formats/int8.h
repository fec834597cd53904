// Rotated int8 weights with a scale for each row, times tokens that are rounded in the same way.
#pragma once

#include "kernels/cpu_matmul/isa/multiply.h"
#include "kernels/cpu_matmul/isa/pack.h"
#include "kernels/formats/read_float.h"

namespace moekit::cpu_matmul {
namespace {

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

template <typename Isa>
constexpr bool kAddsInAnyOrder<Int8Sums<Isa>> = true;

// Neighbours that sum to at most this have products with unsigned bytes that sum within 16 bits.
constexpr int kLargestPair = 128;

inline int count_large_pairs(const float* values, int depth, float range) {
  const float inverse = inverse_step_for(range);
  I32 count{};
  for (int i = 0; i < depth; i += kLanes) {
    const I32 q = round_to_int(load<F32>(values + i) * inverse);
    count -= (U32)(q + swap_lanes<1>(q) + kLargestPair) > 2 * kLargestPair;
  }
  return sum_lanes(count)[0] / 2;
}

// About one pair in a hundred is large. Shrinking every token until none is would cost half a bit.
inline float int8_range(const float* values, int depth) {
  float range = largest_magnitude(values, depth);
  while (is_usable(range) && count_large_pairs(values, depth, range) > most_spills(depth)) {
    range *= 1.125f;
  }
  return range;
}

inline int spill_large_pairs(uint8_t* token, int blocks, ptrdiff_t stride) {
  int spills = 0;
  for (int block = 0; block < blocks; ++block) {
    for (int start = 0; start < kBlockBytes; start += kVectorBytes) {
      uint8_t* bytes = token + block * stride + start;
      const U32 words = load<U32>(bytes);
      const I16 sums = even_bytes(words) + odd_bytes(words);
      const I16 is_large = (U16)(sums + kLargestPair) > 2 * kLargestPair;
      for (int i = 0; i < kVectorBytes; i += 8) {
        uint64_t marks = load<uint64_t>(reinterpret_cast<const uint8_t*>(&is_large) + i);
        for (marks &= 0x0100010001000100; marks; marks &= marks - 1) {
          const int byte = i + __builtin_ctzll(marks) / 8;
          const int line = (block * kBlockBytes + start + byte) / 4;
          store(token + spill_offset(blocks, spills++, stride),
                Spill{line, uint32_t{bytes[byte]} << byte % 4 * 8});
          bytes[byte] = 0;
        }
      }
    }
  }
  return spills;
}

template <typename Isa>
int int8_blocks(int depth) {
  return depth / kBlockBytes + 1 +
         Isa::kShortPairs * divide_up(most_spills(depth), kSpillsPerBlock);
}

template <typename Isa>
void prepare_int8(Row row, int columns, float* work, uint8_t* token, ptrdiff_t stride) {
  const int depth = depth_of(columns), blocks = depth / kBlockBytes;
  rotate(row, columns, work);
  RowTrailer trailer = round_row(work, depth, int8_range(work, depth), token, stride);
  if constexpr (Isa::kShortPairs) trailer.spills = spill_large_pairs(token, blocks, stride);
  store(token + blocks * stride, trailer);
}

inline int pack_int8(const Row* rows, int columns, void* work, uint8_t* strip) {
  const int bad = round_rows<largest_magnitude>(rows, columns, work, strip);
  if (bad >= 0) return bad;
  const int depth = depth_of(columns);
  panel_to_lines(pack_panel(work, depth), depth / kBlockBytes, kToUnsigned,
                 strip + lines_offset(Format::kInt8, depth));
  return -1;
}

inline void unpack_int8(const uint8_t* strip, const GroupCode&, int depth, int row, float* out) {
  const uint8_t* words = strip + lines_offset(Format::kInt8, depth) + row * 4;
  for (unsigned k = 0; k < unsigned(depth); ++k)
    out[k] = words[k / 4 * kLineBytes + k % 4] - kInt8Zero;
  unrotate(out, depth, read_float(strip, Dtype::kFloat32, row));
}

template <typename Isa>
void install_format(FormatKernels& kernels, FormatTag<Format::kInt8>) {
  install_products<Int8Sums<Isa>, StoredLines<Format::kInt8>, Isa::kDecodingTokens,
                   Isa::kInt8Tokens>(kernels);
  kernels.token_blocks = int8_blocks<Isa>;
  kernels.prepare = prepare_int8<Isa>;
  kernels.pack = pack_int8;
  kernels.unpack = unpack_int8;
}

}  // namespace
}  // namespace moekit::cpu_matmul
