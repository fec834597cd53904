// The register tile: kTokens tokens by kVectors vectors of a line.
#pragma once

#include "kernels/cpu_matmul/isa/prefetch.h"
#include "kernels/cpu_matmul/isa/sums.h"

namespace moekit::cpu_matmul {
namespace {

// The words of one turn of a tile's loop. Small tiles keep it short, to prefetch in small bursts.
template <typename Sums>
constexpr int turn_words(int tokens) {
  if (Sums::kRunWords != kAnyLength) return Sums::kRunWords;
  return tokens <= 2 ? kBlockWords / 2 : kBlockWords;
}

struct WordRange {
  int begin, end;
};

template <typename Sums, int kTokens, int kVectors, int kChains, typename Source>
MOEKIT_INLINE void add_two_words(typename Sums::Sum (&sums)[kChains][kTokens][kVectors],
                                 const Source& source, const uint8_t* words) {
  U8 lines[2][kVectors];
  if constexpr (Source::kDecodes) {
    MOEKIT_UNROLL
    for (int v = 0; v < kVectors; ++v) source.decode(v * kVectorBytes, lines[0][v], lines[1][v]);
  }
  MOEKIT_UNROLL
  for (int i = 0; i < 2; ++i) {
    if constexpr (!Source::kDecodes) {
      MOEKIT_UNROLL
      for (int v = 0; v < kVectors; ++v) lines[i][v] = source.line(i, v * kVectorBytes);
    }
    MOEKIT_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const U32 word = broadcast_word(words + t * kBlockBytes + i * 4);
      MOEKIT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[i % kChains][t][v] = Sums::add(sums[i % kChains][t][v], lines[i][v], word);
      }
    }
  }
}

// `source` stands at range.begin. The tile starts at `token`, and `offset` bytes into the lines.
template <typename Sums, int kTokens, int kVectors, typename Source, typename Ahead>
__attribute__((noinline)) void tile(const Product& product, const Source& first, WordRange range,
                                    int token, int offset, Ahead& shared_prefetcher) {
  // A second set of sums hides the latency of a small tile.
  constexpr int kChains = Sums::kRunWords == kAnyLength && kTokens * kVectors <= 4 ? 2 : 1;
  // Copies, which the compiler can keep in registers across stores.
  const Product p = product;
  Ahead prefetcher = shared_prefetcher;
  Source source = first;
  source.skip(0, offset);
  const ptrdiff_t stride = panel_stride(p.tokens);
  const uint8_t* tokens = p.panel + token * kBlockBytes;
  float* out = p.out + token * kStripRows + offset / 4;

  constexpr int kTurnWords = turn_words<Sums>(kTokens);
  constexpr bool kIsOneRun = Sums::kRunWords == kAnyLength;

  for (size_t word = range.begin; word < size_t(range.end);) {
    const size_t run = word;
    if constexpr (!kIsOneRun) prefetcher.step();
    typename Sums::Sum sums[kChains][kTokens][kVectors];
    MOEKIT_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      MOEKIT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[kChains - 1][t][v] = typename Sums::Sum{};
        sums[0][t][v] = Sums::start({p, run, tokens + t * kBlockBytes, nullptr});
      }
    }
#pragma GCC unroll 1
    do {
      if constexpr (kIsOneRun) prefetcher.step();
      const uint8_t* words = tokens + word / kBlockWords * stride;
      if constexpr (kTurnWords < kBlockWords) words += word % kBlockWords * 4;
// Unrolled, the checks of every load would take minutes to compile.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
      MOEKIT_UNROLL
#endif
      for (int i = 0; i < kTurnWords / 2; ++i) {
        prefetcher.substep(i % kSubsteps);
        add_two_words<Sums>(sums, source, words + i * 8);
        source.skip(2, 0);
      }
      word += kTurnWords;
      if constexpr (Ahead::kJumps) {
        const int jump = word < size_t(range.end) ? prefetcher.jump(kTurnWords) : 0;
        word += jump;
        source.skip(jump, 0);
      }
    } while (kIsOneRun && word < size_t(range.end));
    MOEKIT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int vector_offset = offset + v * kVectorBytes;
      [[maybe_unused]] const auto scales = line_scales_of<Sums>(p, run, vector_offset);
      MOEKIT_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const Place place{p, run, tokens + t * kBlockBytes, out + t * kStripRows + v * kLanes};
        if constexpr (kHasLineScales<Sums>) {
          Sums::flush(sums[0][t][v], place, scales);
        } else {
          Sums::flush(kChains == 2 ? sums[0][t][v] + sums[kChains - 1][t][v] : sums[0][t][v],
                      place);
        }
      }
    }
  }
  shared_prefetcher = prefetcher;
}

// Covers a product with register tiles of up to kMaxTokens, as even in size as can be.
template <typename SumsOfFormat, int kMaxTokens>
struct VectorTiles {
  using Sums = SumsOfFormat;

  static constexpr int vectors_for(int tokens) {
    return tokens == 1 ? (kLineVectors < 4 ? kLineVectors : 4) : 2;
  }

  // How often run() steps the prefetcher for each block of words.
  static int steps_per_block(int tokens) {
    return divide_up(tokens, kMaxTokens) * (kLineVectors / vectors_for(tokens)) *
           (kBlockWords / turn_words<Sums>(tokens));
  }

  template <typename Source>
  static void run(const Product& p, const Source& source, WordRange range, Prefetcher& prefetcher) {
    for (int token = 0, left = divide_up(p.tokens, kMaxTokens); left > 0; --left) {
      const int count = (p.tokens - token + left - 1) / left;
      run_tokens<kMaxTokens>(p, source, range, token, count, prefetcher);
      token += count;
    }
  }

  template <int kTokens, typename Source>
  static MOEKIT_INLINE void run_tokens(const Product& p, const Source& source, WordRange range,
                                       int token, int count, Prefetcher& prefetcher) {
    if (count == kTokens) {
      constexpr int kVectors = vectors_for(kTokens);
      for (int offset = 0; offset < kLineBytes; offset += kVectors * kVectorBytes) {
        tile<Sums, kTokens, kVectors>(p, source, range, token, offset, prefetcher);
      }
    } else if constexpr (kTokens > 1) {
      run_tokens<kTokens - 1>(p, source, range, token, count, prefetcher);
    }
  }
};

}  // namespace
}  // namespace moekit::cpu_matmul
