// The two ways to multiply a strip by a panel, for any source and any kind of tile.
#pragma once

#include <type_traits>

#include "kernels/cpu_matmul/isa/tile.h"

namespace moekit::cpu_matmul {
namespace {

inline void clear_output(const Product& p) {
  for (int i = 0; i < p.tokens * kStripRows; i += kLanes) store(p.out + i, U32{});
}

// One token, with a whole line in registers, reads the strip exactly once.
template <typename Sums, int kRuns, typename Lines>
void follow(const Product& p, const Lines& source, int words) {
  constexpr int kRoundBytes = kRoundWords * kLineBytes / (Lines::kDecodes ? 2 : 1);
  // More, where scales or table choices are read alongside the lines.
  constexpr int kLines =
      kRoundBytes / kRuns / kCacheLine + (kRuns == 1 || Lines::kDecodes) * kHeadLinesPerRound<Sums>;
  const size_t head = source.lines - p.strip;
  Follower<kLines, kRuns> follower(p, words, head, head + words / kRoundWords * kRoundBytes);
  tile<Sums, 1, kLineVectors>(p, source, {0, words}, 0, 0, follower);
}

template <typename Tiles, typename Lines>
void stream_lines(const Product& p, const Lines& source, int words) {
  using Sums = typename Tiles::Sums;
  if (p.tokens == 1 && Tiles::vectors_for(1) == kLineVectors) {
    if (p.read_runs == 1) return follow<Sums, 1>(p, source, words);
    if constexpr (kAddsInAnyOrder<Sums>) {
      const bool halves_evenly = words % (2 * turn_words<Sums>(1)) == 0;
      if (p.read_runs == 2 && halves_evenly) return follow<Sums, 2>(p, source, words);
    }
  }
  Prefetcher prefetcher(p, int64_t{words / kBlockWords} * Tiles::steps_per_block(p.tokens));
  Tiles::run(p, source, {0, words}, prefetcher);
}

template <typename Tiles, typename Source>
void stream(const Product& p) {
  // Plain lines go as their base type, to share their tiles with gemm.
  const std::conditional_t<Source::kDecodes, Source, PlainLines> source = Source(p);
  clear_output(p);
  stream_lines<Tiles>(p, source, p.depth * Tiles::Sums::kValueBytes / 4);
  Tiles::Sums::finish(p);
}

// Decodes one block of words into plain lines, and moves `source` past it.
template <typename Source>
MOEKIT_INLINE void expand_block(Source& source, uint8_t* lines) {
  for (int word = 0; word < kBlockWords; word += 2, lines += 2 * kLineBytes, source.skip(2, 0)) {
    MOEKIT_UNROLL
    for (int offset = 0; offset < kLineBytes; offset += kVectorBytes) {
      U8 first, second;
      source.decode(offset, first, second);
      store(lines + offset, first);
      store(lines + kLineBytes + offset, second);
    }
  }
}

template <typename Tiles, typename Source>
void gemm(const Product& p) {
  const int words = p.depth * Tiles::Sums::kValueBytes / 4;
  const int block_words = p.k_block * Tiles::Sums::kValueBytes / 4;
  Prefetcher prefetcher(p, int64_t{words / kBlockWords} * Tiles::steps_per_block(p.tokens));
  clear_output(p);
  Source source(p);
  for (int begin = 0, count; begin < words; begin += count) {
    count = smaller(block_words, words - begin);
    PlainLines lines{Source::kDecodes ? p.expanded : source.lines};
    if constexpr (Source::kDecodes) {
      uint8_t* target = p.expanded;
      for (int word = 0; word < count; word += kBlockWords, target += kBlockWords * kLineBytes) {
        expand_block(source, target);
      }
    } else {
      source.skip(count, 0);
    }
    Tiles::run(p, lines, {begin, begin + count}, prefetcher);
  }
  Tiles::Sums::finish(p);
}

template <typename Sums, int kSums>
int64_t peak(int repeats) {
  // Volatile, so that the compiler can neither work the sums out nor drop them.
  volatile uint32_t opaque = 0x3c013d02;
  typename Sums::Sum sums[kSums];
  MOEKIT_UNROLL
  for (int i = 0; i < kSums; ++i) sums[i] = (typename Sums::Sum)(U32{} + opaque);
  U32 line = U32{} + opaque;
  const U32 word = U32{} + opaque;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    MOEKIT_UNROLL
    for (int i = 0; i < kSums; ++i) {
#ifdef MOEKIT_PORTABLE
      asm volatile("" : "+m"(line));
#endif
      sums[i] = Sums::add(sums[i], (U8)line, word);
    }
  }
  MOEKIT_UNROLL
  for (int i = 0; i < kSums; ++i) opaque = sum_lanes((U32)sums[i])[0];
  return int64_t{2} * repeats * kSums * kVectorBytes / Sums::kValueBytes;
}

// Fills in a format's products. Decoding takes registers, so a stream tile may be the smaller.
template <typename Sums, typename Source, int kStreamTokens, int kGemmTokens>
void install_products(FormatKernels& kernels) {
  kernels.value_bytes = Sums::kValueBytes;
  kernels.gemm_min_tokens = (Source::kDecodes ? 2 : 1) * kStreamTokens + 1;
  kernels.tokens_per_read = kGemmTokens;
  kernels.takes_whole_rows = false;
  kernels.gemm = gemm<VectorTiles<Sums, kGemmTokens>, Source>;
  if constexpr (Source::kDecodes) {
    kernels.stream = stream<VectorTiles<Sums, kStreamTokens>, Source>;
  } else {
    kernels.stream = stream<VectorTiles<Sums, kGemmTokens>, Source>;
  }
  kernels.peak = peak<Sums, 2 * kGemmTokens>;
}

inline FormatKernels& kernels_for(Microkernels& kernels, Format format) {
  return kernels.formats[static_cast<int>(format)];
}

}  // namespace
}  // namespace moekit::cpu_matmul
