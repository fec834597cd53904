// The two ways to multiply a strip by a panel, for any source and any kind of tile.
#pragma once

#include <type_traits>

#include "kernels/cpu_moe/isa/tile.h"

namespace moekit::cpu_moe {
namespace {

inline void clear_output(const Product& p) {
  for (int i = 0; i < p.tokens * kStripRows; i += kLanes) store(p.out + i, U32{});
}

// One token, with a whole line in registers, reads the strip exactly once.
template <typename Sums, typename Lines>
void follow(const Product& p, const Lines& source, int words) {
  constexpr int kStrideBytes = kStrideWords * kLineBytes / (Lines::kDecodes ? 2 : 1);
  const size_t head = source.lines - p.strip, steps = words / kStrideWords;
  Follower<kStrideBytes / kCacheLine + 1> follower(p, steps, head, head + steps * kStrideBytes);
  tile<Sums, 1, kLineVectors>(p, source, {0, words}, 0, 0, follower);
}

template <typename Tiles, typename Source>
void stream(const Product& p) {
  // Plain lines go as their base type, to share their tiles with gemm.
  const std::conditional_t<Source::kDecodes, Source, PlainLines> source = Source(p);
  const int words = p.depth * Tiles::Sums::kValueBytes / 4;
  clear_output(p);
  if (p.tokens == 1 && p.prefetch_in_order && Tiles::vectors_for(1) == kLineVectors) {
    follow<typename Tiles::Sums>(p, source, words);
  } else {
    Prefetcher prefetcher(p, int64_t{words / kBlockWords} * Tiles::steps_per_block(p.tokens));
    Tiles::run(p, source, {0, words}, prefetcher);
  }
  Tiles::Sums::finish(p);
}

template <typename Source>
void expand(Source source, int words, uint8_t* lines, Prefetcher& shared_prefetcher) {
  Prefetcher prefetcher = shared_prefetcher;
  for (int word = 0; word < words; word += 2, lines += 2 * kLineBytes, source.skip(2, 0)) {
    if (word % kStrideWords == 0) prefetcher.step();
    MOEKIT_UNROLL
    for (int offset = 0; offset < kLineBytes; offset += kVectorBytes) {
      U8 first, second;
      source.decode(offset, first, second);
      store(lines + offset, first);
      store(lines + kLineBytes + offset, second);
    }
  }
  shared_prefetcher = prefetcher;
}

template <typename Tiles, typename Source>
void gemm(const Product& p) {
  const int words = p.depth * Tiles::Sums::kValueBytes / 4;
  const int block_words = p.k_block * Tiles::Sums::kValueBytes / 4;
  const int steps =
      Tiles::steps_per_block(p.tokens) + Source::kDecodes * kBlockWords / kStrideWords;
  Prefetcher prefetcher(p, int64_t{words / kBlockWords} * steps);
  clear_output(p);
  Source source(p);
  for (int begin = 0, count; begin < words; begin += count, source.skip(count, 0)) {
    count = smaller(block_words, words - begin);
    PlainLines lines{source.lines};
    if constexpr (Source::kDecodes) {
      expand(source, count, p.expanded, prefetcher);
      lines.lines = p.expanded;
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
}  // namespace moekit::cpu_moe
