// AMX: the AVX-512 BF16 path, with gemm on the matrix tiles. group4 stays on AVX-512, since its
// scales change every 32 columns and a tile takes 64.
//
//                        tile 6     tile 7      16 lines: rows 0-15 and 16-31 of the strip
//   tile 4, 16 tokens    tile 0     tile 1
//   tile 5, 16 tokens    tile 2     tile 3
#include "kernels/base/cpu/simd/avx512.h"
// The width comes first.
#include "kernels/cpu_matmul/isa/formats/int4.h"

namespace moekit::cpu_matmul {
namespace {

struct alignas(64) TileConfig {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

constexpr TileConfig kEightFullTiles = {
    1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

// GCC's tile intrinsics do not say that they touch memory.
MOEKIT_INLINE void order_memory() { asm volatile("" ::: "memory"); }

// Tile numbers must be literals.
#define MOEKIT_TILE_DOT(sums, tokens, lines) \
  do {                                       \
    if constexpr (Sums::kValueBytes == 2) {  \
      _tile_dpbf16ps(sums, tokens, lines);   \
    } else {                                 \
      _tile_dpbsud(sums, tokens, lines);     \
    }                                        \
  } while (false)

struct Bf16TileSums : FloatSums {
  static constexpr int kValueBytes = 2;
};

template <int kBytes>
MOEKIT_INLINE void prefetch_to_l1(const uint8_t* data) {
  MOEKIT_UNROLL
  for (int i = 0; i < kBytes; i += kLineBytes) {
    prefetch<kToL1>(reinterpret_cast<uintptr_t>(data) + i);
    prefetch<kToL1>(reinterpret_cast<uintptr_t>(data) + i + kCacheLine);
  }
}

template <typename Sums, typename Source>
struct MatrixTiles {
  static constexpr int kTileBytes = kTokenStep * kBlockBytes;
  static constexpr int kLinesBytes = kBlockWords * kLineBytes;
  // Operands are decoded or prefetched this many blocks early: a tile cannot load from a store
  // that is still in flight.
  static constexpr int kLead = 3;

  static void gemm(const Product& p) {
    const int blocks = p.depth * Sums::kValueBytes / kBlockBytes;
    const int most = p.k_block * Sums::kValueBytes / kBlockBytes;
    Prefetcher prefetcher(p, blocks * divide_up(p.tokens, kTokenStep));
    Source source(p);
    for (int begin = 0; begin < blocks; begin += most, source.skip(most * kBlockWords, 0)) {
      const int count = smaller(most, blocks - begin);
      for (int token = 0; token < p.tokens; token += 2 * kTokenStep) {
        const bool has_both = p.tokens - token > kTokenStep;
        (has_both ? pass<2> : pass<1>)(p, source, begin, count, token, prefetcher);
      }
    }
    Sums::finish(p);
  }

  // The first pass over the lines decodes them, in the shadow of its products.
  template <int kTokenTiles>
  static void pass(const Product& p, Source source, int begin, int blocks, int token,
                   Prefetcher& shared_prefetcher) {
    Prefetcher prefetcher = shared_prefetcher;
    const ptrdiff_t stride = panel_stride(p.tokens);
    const uint8_t* tokens = p.panel + begin * stride + token * kBlockBytes;
    const uint8_t* lines = Source::kDecodes ? p.expanded : source.lines;
    float* first = p.out + token * kStripRows;
    float* second = first + kTokenStep * kStripRows;
    auto decode = [&]([[maybe_unused]] int block) {
      if constexpr (Source::kDecodes) {
        if (token == 0 && block < blocks) expand_block(source, p.expanded + block * kLinesBytes);
      }
      order_memory();
    };
    for (int block = 0; block < kLead; ++block) decode(block);

    if (begin == 0) {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
    } else {
      _tile_loadd(0, first, kLineBytes);
      _tile_loadd(1, first + kLanes, kLineBytes);
      if constexpr (kTokenTiles == 2) {
        _tile_loadd(2, second, kLineBytes);
        _tile_loadd(3, second + kLanes, kLineBytes);
      }
    }
    // Near the end, the tokens to prefetch are the next pass's.
    const ptrdiff_t to_next_pass =
        (token + 2 * kTokenStep < p.tokens ? 2 * kTileBytes : -token * kBlockBytes) -
        blocks * stride;
    _tile_loadd(4, tokens, kBlockBytes);
    _tile_loadd(6, lines, kLineBytes);
    _tile_loadd(7, lines + kLineBytes / 2, kLineBytes);
    // Tile registers are not renamed, so each is reloaded as soon as its last product is under way.
    for (int block = 0; block < blocks; ++block, tokens += stride, lines += kLinesBytes) {
      decode(block + kLead);
      const uint8_t* later = tokens + kLead * stride + (block + kLead < blocks ? 0 : to_next_pass);
      const bool has_next = block + 1 < blocks;
      MOEKIT_TILE_DOT(0, 4, 6);
      if constexpr (kTokenTiles == 2) _tile_loadd(5, tokens + kTileBytes, kBlockBytes);
      MOEKIT_TILE_DOT(1, 4, 7);
      if (has_next) _tile_loadd(4, tokens + stride, kBlockBytes);
      prefetch_to_l1<kTileBytes>(later);
      prefetcher.step();
      if constexpr (kTokenTiles == 2) MOEKIT_TILE_DOT(2, 5, 6);
      if (has_next) _tile_loadd(6, lines + kLinesBytes, kLineBytes);
      if constexpr (kTokenTiles == 2) MOEKIT_TILE_DOT(3, 5, 7);
      if (has_next) _tile_loadd(7, lines + kLinesBytes + kLineBytes / 2, kLineBytes);
      if constexpr (kTokenTiles == 2) {
        prefetch_to_l1<kTileBytes>(later + kTileBytes);
        prefetcher.step();
      }
      if (!Source::kDecodes || token > 0) prefetch_to_l1<kLinesBytes>(lines + kLead * kLinesBytes);
    }
    _tile_stored(0, first, kLineBytes);
    _tile_stored(1, first + kLanes, kLineBytes);
    if constexpr (kTokenTiles == 2) {
      _tile_stored(2, second, kLineBytes);
      _tile_stored(3, second + kLanes, kLineBytes);
    }
    order_memory();
    shared_prefetcher = prefetcher;
  }

  static int64_t peak(int repeats) {
    // Varied bits draw the power that real values do. As bf16 they are all near 0.01.
    alignas(64) uint32_t operand[kTokenStep * kBlockWords];
    uint32_t state = 1;
    for (uint32_t& word : operand) word = ((state *= 2654435761u) & 0x807f807f) | 0x3c003c00;
    order_memory();
    _tile_loadd(4, operand, kBlockBytes);
    _tile_loadd(5, operand, kBlockBytes);
    _tile_loadd(6, operand, kBlockBytes);
    _tile_loadd(7, operand, kBlockBytes);
    order_memory();
    const int rounds = repeats / 8;
    for (int round = 0; round < rounds; ++round) {
      MOEKIT_TILE_DOT(0, 4, 6);
      MOEKIT_TILE_DOT(1, 4, 7);
      MOEKIT_TILE_DOT(2, 5, 6);
      MOEKIT_TILE_DOT(3, 5, 7);
    }
    return int64_t{2} * rounds * 2 * kTokenStep * kStripRows * kBlockBytes / Sums::kValueBytes;
  }
};

template <typename Sums, typename Source>
void install_tiles(FormatKernels& kernels) {
  kernels.gemm = MatrixTiles<Sums, Source>::gemm;
  kernels.peak = MatrixTiles<Sums, Source>::peak;
  // Up to one full AVX-512 tile of bytes keeps pace with memory; bf16 takes four times as long.
  kernels.gemm_min_tokens = Sums::kValueBytes == 1 ? 9 : 3;
  kernels.tokens_per_read = 32;
  kernels.takes_whole_rows = true;
}

void configure_tiles() { _tile_loadconfig(&kEightFullTiles); }

// Tiles in use add 8 KiB to every context switch, and keep a core out of deep sleep.
void release_tiles() { _tile_release(); }

}  // namespace

void install_amx(Microkernels& kernels) {
  install_tiles<Bf16TileSums, StoredLines<Format::kBf16>>(kernels_for(kernels, Format::kBf16));
  install_tiles<RowSums<kInt8Zero>, StoredLines<Format::kInt8>>(
      kernels_for(kernels, Format::kInt8));
  install_tiles<RowSums<kInt4Zero>, Int4Lines>(kernels_for(kernels, Format::kInt4));
  kernels.begin_gemm = configure_tiles;
  kernels.end_gemm = release_tiles;
}

}  // namespace moekit::cpu_matmul
