// The packed GEMM's arguments, tiles and shared memory. hopper_packed.cu has the overview.
#pragma once

#include "kernels/gpu_experts/cuda/gate.cuh"
#include "kernels/gpu_experts/cuda/hopper_strips.cuh"
#include "kernels/gpu_moe/cuda/hopper_tiles.cuh"

namespace moekit::gpu_experts::strips {

constexpr int kGroups = 3;
constexpr int kThreads = (1 + kGroups) * kGroupThreads;
constexpr int kGroupStrips = kGroupRows / kStripRows;
constexpr int kTileStrips = kGroups * kGroupStrips;
constexpr int kTileTokens = 192;
constexpr int kTokenStep = 32;
constexpr int kBoxTokens = 32;  // in one copy by TMA
// The epilogue takes this many tokens at a time through shared memory.
constexpr int kChunkTokens = 32;
constexpr int kProducersBarrier = 1 + kGroups;

using TileSums = uint32_t[kTileTokens / 2];
using Staging = uint4[2][kChunkTokens][8];

enum class Result {
  kProduct,
  kHidden,            // the activation's result
  kInterleavedHidden  // the same, in the order that a group format needs
};

struct Problem {
  Operands operands;   // `right` has the lines, and `by_token` the rows of tokens.
  const int* sources;  // The token of each sorted row, or null if the tokens are sorted rows.
  const RowScale* token_scales;
  Strips matrix;
  uint4* result;
  int width;  // of the result. Columns past the matrix's rows are zero.
  Result kind;
  Dtype dtype;
  Gate gating;
  int steps;  // Stages in a tile.
};

// A tile: some of an expert's sorted rows, and kTileStrips of its strips.
struct Work {
  int expert;  // negative once there is no more
  int first_row, tokens, first_strip;
};

template <typename Codec>
struct Shared {
  static constexpr int kStages = Codec::kStages;
  // A tile's work and scales must outlast its stages, for the epilogue.
  static constexpr int kTurns = kStages + 1;

  char tokens[kStages][kTileTokens * kBoxRowBytes];
  char lines[kStages][kTileStrips][Codec::kLines * kLineBytes];
  Staging staging[kGroups];
  char heads[kStages][kTileStrips][Codec::kHeadBytes ? Codec::kHeadBytes : 16];
  alignas(16) RowScale token_scales[kTurns][kTileTokens];
  Work work[kTurns];
  typename Codec::Tables tables;
  uint64_t full[kStages], empty[kStages];
  int claims[2];
};

template <typename Codec>
constexpr bool kIsInteger = std::is_same_v<typename Codec::Element, int8_t>;

}  // namespace moekit::gpu_experts::strips
