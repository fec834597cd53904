// What an ISA provides. Only plain data and function pointers cross between files built with
// different flags.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/formats/activation.h"
#include "kernels/formats/layout.h"

namespace moekit::cpu_matmul {

// A prepared token is a series of 64-byte blocks: its values, then a trailer. A panel interleaves
// several tokens, so that a tile of them is contiguous:
//
//   block b of token t is at  panel + b * stride + t * kBlockBytes
constexpr int kBlockBytes = 64;

// Matrix tiles take tokens 16 at a time, reading past a panel's end and writing past a product's.
constexpr int kTokenStep = 16;
constexpr int kPanelSlack = kTokenStep * kBlockBytes;

// Odd, so that a token's blocks do not fall into one cache set.
static constexpr ptrdiff_t panel_stride(int tokens) { return ptrdiff_t{tokens | 1} * kBlockBytes; }

// The trailer of int8 and int4.
struct RowTrailer {
  float scale;
  int32_t sum;
  int32_t spills;
};

// In int8, further blocks follow, for an ISA that adds the products of two neighbours in 16 bits.
// Where that could overflow, the second value is taken out of the token and listed here, to be
// multiplied on its own.
struct Spill {
  int32_t line;
  uint32_t word;
};
constexpr unsigned kSpillsPerBlock = kBlockBytes / sizeof(Spill);

static constexpr int most_spills(int depth) { return depth / kDepthStep + 2; }

static constexpr ptrdiff_t spill_offset(int blocks, unsigned index, ptrdiff_t stride) {
  return (blocks + 1 + index / kSpillsPerBlock) * stride + index % kSpillsPerBlock * sizeof(Spill);
}

// In int4, further blocks follow, for an ISA that sums each block in 16 bits. They hold a word for
// each block: where the sums of the first and second pair of every four values start, which cancels
// kInt4Zero.
constexpr unsigned kStartsPerBlock = kBlockBytes / 4;

static constexpr ptrdiff_t pair_starts_offset(int blocks, unsigned block, ptrdiff_t stride) {
  return (blocks + 1 + block / kStartsPerBlock) * stride + block % kStartsPerBlock * 4;
}

// The trailer of the group formats has one of these for each 32 values.
struct GroupTrailer {
  float scale;
  // Sums start here, which cancels the levels' zero: as one 32-bit sum, or as the two 16-bit sums
  // of the first and second pair of every four values.
  int32_t start;
  int16_t pair_starts[2];
  // The sum of the rounded values, which an offset multiplies.
  float total;
};
constexpr int kGroupsPerBlock = kBlockBytes / sizeof(GroupTrailer);

// A row of floats. Null data reads as zeros.
struct Row {
  const void* data;
  Dtype dtype;
};

struct Span {
  const uint8_t* data;
  size_t bytes;
};

// out[token][32] = a panel times a strip.
struct Product {
  const uint8_t* strip;
  int depth;
  GroupCode code;
  const uint8_t* panel;
  int tokens;
  float* out;
  // The strip after this one, which the kernel pulls into the cache while it computes.
  Span next;
  // `Caches::read_runs`.
  int read_runs;
  // gemm only: it takes this many columns at a time, and may expand them into `expanded`, which
  // holds kStripRows * k_block * value_bytes.
  int k_block;
  uint8_t* expanded;
  // For formats that share their kernels.
  Format format{};
};

// Up to kStripRows rows of float weights that are not packed. `stride` values lie between two rows
// or, if transposed, between two columns.
struct PlainStrip {
  const uint8_t* data;
  Dtype dtype;
  int64_t stride;
  int rows, columns;
  bool is_transposed;
};

struct FormatKernels {
  // The size of a prepared value.
  int value_bytes;
  // From this many tokens on, gemm beats stream.
  int gemm_min_tokens;
  // About this many tokens take as long to multiply as their strip takes to arrive from memory.
  int tokens_per_read;
  // Whether gemm is fastest with no blocking of the columns.
  bool takes_whole_rows;

  // The size of a prepared token, with its trailer.
  int (*token_blocks)(int depth);
  // Rotates and quantises a token into a panel. `work` holds the padded row as floats, and may be
  // where the row is.
  void (*prepare)(Row row, int columns, float* work, uint8_t* token, ptrdiff_t stride);
  // Decodes weights in registers: for few tokens.
  void (*stream)(const Product&);
  // Decodes a block of weights once, and keeps it in the cache: for many tokens.
  void (*gemm)(const Product&);
  // Packs kStripRows rows. Returns the first that is not finite, or -1. Null for groups.
  int (*pack)(const Row* rows, int columns, void* work, uint8_t* strip);
  // Writes the `depth` weights of one row, straight from their definition in layout.h. It shares no
  // code with the products, so that it can be their check.
  void (*unpack)(const uint8_t* strip, const GroupCode&, int depth, int row, float* out);
  // Runs gemm's arithmetic on registers alone, and returns the operations done.
  int64_t (*peak)(int repeats);
};

static constexpr size_t pack_work_bytes(int depth) {
  return depth * sizeof(float) + depth * 2 / kBlockBytes * panel_stride(kStripRows);
}

constexpr int kReadVariants = 5;
constexpr int kDotColumns = 16;

struct Microkernels {
  FormatKernels formats[kFormats];

  // For a few tokens and plain weights whose columns are a multiple of kDotColumns. The panel is
  // then [token][columns] floats from `prepare_dots`, which must split pairs for bf16 weights.
  void (*prepare_dots)(Row row, int columns, bool splits_pairs, float* token);
  void (*dot_rows)(const PlainStrip&, const Product&);
  // For any plain weights, with a panel from `float32`, which is no stored format.
  FormatKernels float32;
  void (*plain_gemm)(const PlainStrip&, const Product&);

  // h[token][16] = the activation of product[token][32] + bias[32], or h[token][32] if it has no
  // gate. `bias` may be null.
  void (*activate)(Activation, const CustomSilu&, const float* product, int tokens,
                   const float* bias, float* h, ptrdiff_t h_stride);
  // y[rows[i]][32] += weights[i] * (product[i][32] + bias[32]). `bias` may be null.
  void (*combine)(const float* product, int tokens, const float* bias, const int32_t* rows,
                  const float* weights, float* y);
  // Writes or adds one token's columns, which come in pieces of 32, `piece_stride` apart.
  void (*store)(const float* y, ptrdiff_t piece_stride, int columns, void* out, Dtype,
                bool accumulate);
  // Reads a multiple of 4 KiB in one of kReadVariants patterns, and returns the sum of its words.
  uint32_t (*read)(Span, int variant);

  // A thread calls these, unless null, around its calls of gemm and peak.
  void (*begin_gemm)();
  void (*end_gemm)();
};

// Each is defined in isa/, overrides its base's entries, and runs only on a CPU that has the ISA.
void install_scalar(Microkernels&);
void install_avx2(Microkernels&);
void install_avx_vnni(Microkernels&);
void install_avx512_vnni(Microkernels&);
void install_avx512_bf16(Microkernels&);
void install_amx(Microkernels&);
void install_neon(Microkernels&);

}  // namespace moekit::cpu_matmul
