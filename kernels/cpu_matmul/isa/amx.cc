// AMX: the AVX-512 BF16 path, with gemm on the matrix tiles. Formats with a scale for each row use
// them like this:
//
//                        tile 6     tile 7      16 lines: rows 0-15 and 16-31 of the strip
//   tile 4, 16 tokens    tile 0     tile 1
//   tile 5, 16 tokens    tile 2     tile 3
#include "kernels/base/cpu/simd/avx512.h"
// The width comes first.
#include "kernels/cpu_matmul/isa/formats/int4.h"
#include "kernels/cpu_matmul/isa/formats/offset_sums.h"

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

// A group's scales change every 32 columns, and a tile takes 64. So each group's lines are padded
// with zeros to a whole tile, and its integer sums go through memory to the vector unit, which
// scales them just as the other paths do.
//
//                        tiles 4 and 5: the first group   tiles 6 and 7: the second
//   tile 3, 16 tokens    tiles 0, 1 and 2 take turns at the four products
template <typename Sums, typename Source>
struct GroupTiles {
  static constexpr int kGroupWords = Sums::kRunWords, kGroupBytes = kGroupWords * kLineBytes;
  static constexpr int kTileBytes = kTokenStep * kBlockBytes;

  // The first group's lines, zeros, and the second group's. Both tiles overlap the zeros.
  struct alignas(64) Lines {
    uint8_t bytes[3 * kGroupBytes];
  };
  // [group][vector][token]
  struct Products {
    U32 sums[2][kLineVectors][kTokenStep];
  };
  struct Step {
    int block, token;
  };

  static MOEKIT_INLINE void decode(Source& source, Lines& lines) {
    MOEKIT_UNROLL
    for (int word = 0; word < kBlockWords; word += 2, source.skip(2, 0)) {
      uint8_t* target = lines.bytes + word * kLineBytes + word / kGroupWords * kGroupBytes;
      MOEKIT_UNROLL
      for (int offset = 0; offset < kLineBytes; offset += kVectorBytes) {
        U8 first, second;
        source.decode(offset, first, second);
        store(target + offset, first);
        store(target + kLineBytes + offset, second);
      }
    }
  }

  static MOEKIT_INLINE void multiply(const uint8_t* tokens, Products& products) {
    order_memory();
    _tile_loadd(3, tokens, kBlockBytes);
    _tile_zero(0);
    _tile_dpbsud(0, 3, 4);
    _tile_zero(1);
    _tile_dpbsud(1, 3, 5);
    _tile_zero(2);
    _tile_dpbsud(2, 3, 6);
    _tile_stored(0, products.sums[0][0], kVectorBytes);
    _tile_zero(0);
    _tile_dpbsud(0, 3, 7);
    _tile_stored(1, products.sums[0][1], kVectorBytes);
    _tile_stored(2, products.sums[1][0], kVectorBytes);
    _tile_stored(0, products.sums[1][1], kVectorBytes);
    order_memory();
  }

  static MOEKIT_INLINE void scale(const Product& p, Step step, const Products& products) {
    const size_t word = size_t(step.block) * kBlockWords;
    decltype(Sums::line_scales(p, 0, 0)) scales[2][kLineVectors];
    MOEKIT_UNROLL
    for (int i = 0; i < 2 * kLineVectors; ++i) {
      scales[i / 2][i % 2] = Sums::line_scales(p, word + i / 2 * kGroupWords, i % 2 * kVectorBytes);
    }
    const uint8_t* token = p.panel + step.token * kBlockBytes;
    float* out = p.out + step.token * kStripRows;
    const int count = smaller(kTokenStep, p.tokens - step.token);
    for (int t = 0; t < count; ++t, token += kBlockBytes, out += kStripRows) {
      F32 totals[kLineVectors] = {load<F32>(out), load<F32>(out + kLanes)};
      MOEKIT_UNROLL
      for (int i = 0; i < 2 * kLineVectors; ++i) {
        const Place place{p, word + i / 2 * kGroupWords, token,
                          reinterpret_cast<float*>(&totals[i % 2])};
        Sums::flush(products.sums[i / 2][i % 2][t] + Sums::start(place), place,
                    scales[i / 2][i % 2]);
      }
      store(out, totals[0]);
      store(out + kLanes, totals[1]);
    }
  }

  // Lines are decoded a block early and sums are scaled a step late, since neither unit can read
  // the other's stores while they are in flight.
  static void gemm(const Product& product) {
    const Product p = product;
    const int blocks = p.depth / kBlockBytes;
    const ptrdiff_t stride = panel_stride(p.tokens);
    Prefetcher prefetcher(p, blocks * divide_up(p.tokens, kTokenStep));
    Source source(p);
    Lines lines[2];
    Products products[2];
    for (Lines& each : lines) std::memset(each.bytes + kGroupBytes, 0, kGroupBytes);
    decode(source, lines[0]);
    clear_output(p);
    Step pending{0, 0};
    unsigned steps = 0;
    for (int block = 0; block < blocks; ++block) {
      const uint8_t* bytes = lines[block % 2].bytes;
      order_memory();
      _tile_loadd(4, bytes, kLineBytes);
      _tile_loadd(5, bytes + kVectorBytes, kLineBytes);
      _tile_loadd(6, bytes + kGroupBytes, kLineBytes);
      _tile_loadd(7, bytes + kGroupBytes + kVectorBytes, kLineBytes);
      if (block + 1 < blocks) decode(source, lines[(block + 1) % 2]);
      for (int token = 0; token < p.tokens; token += kTokenStep, ++steps) {
        const uint8_t* tokens = p.panel + block * stride + token * kBlockBytes;
        const bool is_last = token + kTokenStep >= p.tokens;
        prefetch_to_l1<kTileBytes>(is_last ? p.panel + (block + 1) * stride : tokens + kTileBytes);
        prefetcher.step();
        multiply(tokens, products[steps % 2]);
        if (steps) scale(p, pending, products[(steps - 1) % 2]);
        pending = {block, token};
      }
    }
    scale(p, pending, products[(steps - 1) % 2]);
  }
};

struct TileIsa {
  static constexpr bool kPairSums = false;
};

template <typename Sums, typename Source>
void install_group_tiles(Microkernels& all, Format format) {
  FormatKernels& kernels = kernels_for(all, format);
  kernels.gemm = GroupTiles<Sums, Source>::gemm;
  // Half of each product is padding.
  kernels.peak = [](int repeats) { return MatrixTiles<Sums, Source>::peak(repeats) / 2; };
  // With fewer tokens AVX-512 is faster. Both give the same bits.
  kernels.gemm_min_tokens = 12;
  kernels.tokens_per_read = 16;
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
  install_group_tiles<GroupSums<TileIsa>, Group4Lines>(kernels, Format::kGroup4);
  install_group_tiles<GroupSums<TileIsa>, Group4Lines>(kernels, Format::kGroup4Wide);
  install_group_tiles<OffsetSums<TileIsa>, NibbleLines>(kernels, Format::kGroup4Offset);
  install_group_tiles<OffsetSums<TileIsa>, NibbleLines>(kernels, Format::kGroup4Zero);
  install_group_tiles<OffsetSums<TileIsa>, NibbleLines>(kernels, Format::kGroup4K);
  kernels.begin_gemm = configure_tiles;
  kernels.end_gemm = release_tiles;
}

}  // namespace moekit::cpu_matmul
