// Rotated 4-bit weights with a scale for each row and a table for each 32, times int8 tokens.
#pragma once

#include "kernels/cpu_matmul/isa/multiply.h"
#include "kernels/cpu_matmul/isa/pack.h"
#include "kernels/formats/read_float.h"

namespace moekit::cpu_matmul {
namespace {

// The tables of the vector that starts `offset` bytes into the line with these choices.
MOEKIT_INLINE U8 load_tables(const TablePairs& pairs, const uint8_t* choices, int offset) {
#if MOEKIT_VECTOR_BYTES == 64
  const __m256i low = load<__m256i>(pairs.pair[choices[offset / 32]]);
  const __m256i high = load<__m256i>(pairs.pair[choices[offset / 32 + 1]]);
  return (U8)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
#else
  return load<U8>(pairs.pair[choices[offset / 32]] + (kVectorBytes < 32 ? offset % 32 : 0));
#endif
}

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
constexpr bool kAddsInAnyOrder<Int4Sums<Isa>> = true;

// A 16-bit lane takes the first or second pair of every four values in a block: 32 products with
// weights of at most 32. So the magnitudes of those values may sum to at most 1023.
inline float int4_range(const float* values, int depth) {
  const float largest = largest_magnitude(values, depth);
  if (!is_usable(largest)) return largest;
  // Summed as integers, whose order does not matter.
  constexpr int kUnit = 4096;
  const float to_units = kUnit / largest;
  I32 worst{};
  for (int first = 0; first < depth; first += kDepthStep) {
    I32 sums{};
    MOEKIT_UNROLL
    for (int i = 0; i < kStepVectors; ++i) {
      sums += round_to_int((F32)magnitude_bits(load<F32>(values + first + i * kLanes)) * to_units);
    }
    sums = sum_lanes<4>(sums);
    worst = larger(worst, sums + swap_lanes<1>(sums));
  }
  // Each of the 32 values may have lost half a unit here, and may gain half a step in rounding.
  const int steps = (1023 - 16) * kUnit / (largest_lane(worst) + 16);
  // A whole number of steps: one huge outlier rotates into values that all have this magnitude.
  return largest * (127.0f / smaller(steps, 127));
}

template <typename Isa>
int int4_blocks(int depth) {
  return depth / kBlockBytes + 1 + Isa::kPairSums * divide_up(depth / kBlockBytes, kStartsPerBlock);
}

template <int kDistance = 1>
MOEKIT_INLINE U16 sum_pairs(U16 pairs) {
  if constexpr (kDistance >= kLanes) {
    return pairs;
  } else {
    return sum_pairs<2 * kDistance>(pairs + (U16)swap_lanes<kDistance>((U32)pairs));
  }
}

template <typename Isa>
void prepare_int4(Row row, int columns, float* work, uint8_t* token, ptrdiff_t stride) {
  const int depth = depth_of(columns), blocks = depth / kBlockBytes;
  rotate(row, columns, work);
  store(token + blocks * stride, round_row(work, depth, int4_range(work, depth), token, stride));
  if constexpr (Isa::kPairSums) {
    for (int block = 0; block < blocks; ++block) {
      U32 sums{};
      MOEKIT_UNROLL
      for (int i = 0; i < kBlockBytes; i += kVectorBytes) {
        sums = Isa::dot_pairs(sums, U8{} + kInt4Zero, load<U32>(token + block * stride + i));
      }
      store(token + pair_starts_offset(blocks, block, stride), ((U32)-sum_pairs((U16)sums))[0]);
    }
  }
}

// The position of the smallest of 16 values; the first, if several tie.
inline int smallest_of_16(const uint16_t* values) {
#if MOEKIT_VECTOR_BYTES > 16
  // Each is the smallest value in the low half and its position in the high half.
  const uint32_t low = _mm_cvtsi128_si32(_mm_minpos_epu16(load<__m128i>(values)));
  const uint32_t high = _mm_cvtsi128_si32(_mm_minpos_epu16(load<__m128i>(values + 8)));
  return smaller(low << 16 | low >> 16, high << 16 | ((high >> 16) + 8)) % 16;
#else
  int best = INT32_MAX;
  for (int i = 0; i < 16; ++i) best = smaller(best, values[i] * 16 + i);
  return best % 16;
#endif
}

// The range that makes a row's RMS kFineStepsPerSigma steps, unless that would clip it.
inline float fine_range(const float* values, int depth) {
  const float largest = largest_magnitude(values, depth);
  if (!is_usable(largest)) return largest;
  const float inverse = inverse_step_for(largest);
  I32 squares{};
  for (int i = 0; i < depth; i += kLanes) {
    const F32 rounded = load<F32>(values + i) * inverse + kRounder - kRounder;
    squares += __builtin_convertvector(rounded * rounded, I32);
  }
  const float rms = __builtin_sqrtf(static_cast<float>(sum_lanes(squares)[0]) / depth);
  return largest * larger(1.0f, rms / kFineStepsPerSigma);
}

// The table with the least error for 16 bytes of one line and the same 16 of the next.
MOEKIT_INLINE int choose_table(const uint8_t* fine) {
  using Errors = uint16_t __attribute__((vector_size(kVectorBytes < 32 ? kVectorBytes : 32)));
  constexpr int kWidth = sizeof(Errors) / sizeof(uint16_t);
  uint16_t totals[16];
  for (int table = 0; table < 16; table += kWidth) {
    Errors low{}, high{};
    MOEKIT_UNROLL
    for (int i = 0; i < 16; ++i) {
      low += load<Errors>(kInt4Errors.error[fine[i]] + table);
      high += load<Errors>(kInt4Errors.error[fine[kLineBytes + i]] + table);
    }
    store(totals + table, low + high);
  }
  return smallest_of_16(totals);
}

MOEKIT_INLINE U8 nearest_codes(U8 thresholds, U8 fine) {
  U8 codes{};
  MOEKIT_UNROLL
  for (uint8_t step = 8; step; step /= 2) {
    const U8 higher = codes + step;
    codes = fine >= lookup(thresholds, higher) ? higher : codes;
  }
  return codes;
}

template <typename Isa>
int pack_int4(const Row* rows, int columns, void* work, uint8_t* strip) {
  const int bad = round_rows<fine_range>(rows, columns, work, strip);
  if (bad >= 0) return bad;
  const int depth = depth_of(columns);
  uint8_t* choices = strip + kChoicesOffset;
  uint8_t* lines = strip + lines_offset(Format::kInt4, depth);
  std::memset(choices, 0, lines - choices);

  // For each row, the sums of fine * fine, fine * level and fine * kInt4Zero.
  U32 squares[kLineVectors] = {}, products[kLineVectors] = {}, zeros[kLineVectors] = {};
  for (int block = 0; block < depth / kBlockBytes; ++block) {
    alignas(64) uint8_t fine[kBlockLines * kLineBytes];
    block_to_lines(pack_panel(work, depth) + block * kPackStride, kToUnsigned, fine);
    for (int i = 0; i < kBlockLines / 2 * 8; ++i) {
      choices[i / 2] |= choose_table(fine + i / 8 * 2 * kLineBytes + i % 8 * 16) << (i % 2 * 4);
    }
    for (int line = 0; line < kBlockLines; line += 2, lines += kLineBytes, choices += 4) {
      MOEKIT_UNROLL
      for (int v = 0; v < kLineVectors; ++v) {
        const int offset = v * kVectorBytes;
        const U8 thresholds = load_tables(kInt4Thresholds, choices, offset);
        const U8 levels = load_tables(kInt4Levels, choices, offset);
        U8 codes[2];
        MOEKIT_UNROLL
        for (int half = 0; half < 2; ++half) {
          const U8 values = load<U8>(fine + (line + half) * kLineBytes + offset);
          const I8 centred = (I8)(values ^ kInt8Zero);
          codes[half] = nearest_codes(thresholds, values);
          const I8 magnitude = centred < 0 ? -centred : centred;
          squares[v] = Isa::dot(squares[v], (U8)magnitude, (U32)magnitude);
          products[v] = Isa::dot(products[v], lookup(levels, codes[half]), (U32)centred);
          zeros[v] = Isa::dot(zeros[v], U8{} + kInt4Zero, (U32)centred);
        }
        store(lines + offset, (U16)codes[0] | (U16)codes[1] << 4);
      }
    }
  }
  // Nearest levels shrink a row. This scale restores its length along the original.
  for (int v = 0; v < kLineVectors; ++v) {
    const F32 along = to_float((I32)(products[v] - zeros[v]));
    const F32 scale = load<F32>(strip + v * kVectorBytes) * (to_float((I32)squares[v]) / along);
    store(strip + v * kVectorBytes, along > 0 ? scale : F32{});
  }
  return -1;
}

inline void unpack_int4(const uint8_t* strip, const GroupCode&, int depth, int row, float* out) {
  const uint8_t* lines = strip + lines_offset(Format::kInt4, depth);
  for (unsigned k = 0; k < unsigned(depth); ++k) {
    const uint8_t choices = strip[kChoicesOffset + k / 8 * 4 + row / 8];
    out[k] = kInt4Levels.pair[choices][row / 4 % 2 * 16 + nibble_of(lines, row, k)] - kInt4Zero;
  }
  unrotate(out, depth, read_float(strip, Dtype::kFloat32, row));
}

template <typename Isa>
void install_format(FormatKernels& kernels, FormatTag<Format::kInt4>) {
  install_products<Int4Sums<Isa>, Int4Lines, Isa::kDecodingTokens, Isa::kTokens>(kernels);
  kernels.token_blocks = int4_blocks<Isa>;
  kernels.prepare = prepare_int4<Isa>;
  kernels.pack = pack_int4<Isa>;
  kernels.unpack = unpack_int4;
}

}  // namespace
}  // namespace moekit::cpu_matmul
