// AMX: the AVX-512 BF16 path, with gemm on the matrix tiles. group4 stays on AVX-512, since its
// scales change every 32 columns and a tile takes 64.
//
//                        tile 6     tile 7      16 lines: rows 0-15 and 16-31 of the strip
//   tile 4, 16 tokens    tile 0     tile 1
//   tile 5, 16 tokens    tile 2     tile 3
#include "kernels/cpu_moe/isa/width512.h"
// The width comes first.
#include "kernels/cpu_moe/isa/multiply.h"

namespace moekit::cpu_moe {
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
  if constexpr (Sums::kValueBytes == 2) {    \
    _tile_dpbf16ps(sums, tokens, lines);     \
  } else {                                   \
    _tile_dpbsud(sums, tokens, lines);       \
  }

struct Bf16TileSums : FloatSums {
  static constexpr int kValueBytes = 2;
};

template <typename SumsOfFormat>
struct MatrixTiles {
  using Sums = SumsOfFormat;
  static constexpr int kHalfLine = kLineBytes / 2;

  static int steps_per_block(int tokens) { return divide_up(tokens, kTokenStep); }

  static void run(const Product& p, PlainLines source, WordRange range, Prefetcher& prefetcher) {
    order_memory();
    int token = 0;
    for (; p.tokens - token > kTokenStep; token += 2 * kTokenStep) {
      run_tokens<true>(p, source.lines, range, token, prefetcher);
    }
    if (token < p.tokens) run_tokens<false>(p, source.lines, range, token, prefetcher);
    order_memory();
  }

  template <bool kBothTiles>
  static void run_tokens(const Product& p, const uint8_t* lines, WordRange range, int token,
                         Prefetcher& shared_prefetcher) {
    Prefetcher prefetcher = shared_prefetcher;
    const ptrdiff_t stride = panel_stride(p.tokens);
    const uint8_t* tokens = p.panel + range.begin / kBlockWords * stride + token * kBlockBytes;
    float* first = p.out + token * kStripRows;
    float* second = first + kTokenStep * kStripRows;
    if (range.begin == 0) {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
    } else {
      _tile_loadd(0, first, kLineBytes);
      _tile_loadd(1, first + kLanes, kLineBytes);
      if constexpr (kBothTiles) {
        _tile_loadd(2, second, kLineBytes);
        _tile_loadd(3, second + kLanes, kLineBytes);
      }
    }
    for (int word = range.begin; word < range.end; word += kBlockWords) {
      // The streaming load keeps tokens from pushing the lines out of the L1 cache.
      _tile_stream_loadd(4, tokens, kBlockBytes);
      _tile_loadd(6, lines, kLineBytes);
      MOEKIT_TILE_DOT(0, 4, 6)
      _tile_loadd(7, lines + kHalfLine, kLineBytes);
      MOEKIT_TILE_DOT(1, 4, 7)
      prefetcher.step();
      if constexpr (kBothTiles) {
        _tile_stream_loadd(5, tokens + kTokenStep * kBlockBytes, kBlockBytes);
        MOEKIT_TILE_DOT(2, 5, 6)
        MOEKIT_TILE_DOT(3, 5, 7)
        prefetcher.step();
      }
      tokens += stride;
      lines += kBlockWords * kLineBytes;
    }
    _tile_stored(0, first, kLineBytes);
    _tile_stored(1, first + kLanes, kLineBytes);
    if constexpr (kBothTiles) {
      _tile_stored(2, second, kLineBytes);
      _tile_stored(3, second + kLanes, kLineBytes);
    }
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
      MOEKIT_TILE_DOT(0, 4, 6)
      MOEKIT_TILE_DOT(1, 4, 7)
      MOEKIT_TILE_DOT(2, 5, 6)
      MOEKIT_TILE_DOT(3, 5, 7)
    }
    return int64_t{2} * rounds * 2 * kTokenStep * kStripRows * kBlockBytes / Sums::kValueBytes;
  }
};

template <typename Sums, typename Source>
void install_tiles(FormatKernels& kernels) {
  kernels.gemm = gemm<MatrixTiles<Sums>, Source>;
  kernels.peak = MatrixTiles<Sums>::peak;
  kernels.gemm_min_tokens = 5;
  kernels.tokens_per_read = 64;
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

}  // namespace moekit::cpu_moe
