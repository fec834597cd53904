// The Hopper kernel's arguments, its division of work and its shared memory.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "kernels/sparse_kv/selection.h"

namespace moekit::sparse_kv {

constexpr int kRank = 512;
constexpr int kRope = 64;
constexpr int kHeads = 64;     // Query heads of a thread block: the height of a wgmma.
constexpr int kTileRows = 64;  // Tokens of a tile.
constexpr int kStages = 3;
constexpr int kWarpgroup = 128;
constexpr int kThreads = 3 * kWarpgroup;
constexpr int kValueThreads = 2 * kWarpgroup;
constexpr int kMaxSegments = 128;  // Of one split.

// A tile is nine panels of 64 rows by 64 columns, each row 128 bytes:
//
//   | latent 0..63 | latent 64..127 | ... | latent 448..511 | rope, later the softmax weights |
//
// The first eight are both keys and values.
constexpr int kPanelColumns = 64;
constexpr int kPanelRowBytes = 128;
constexpr int kPanelBytes = kTileRows * kPanelRowBytes;
constexpr int kLatentPanels = kRank / kPanelColumns;
constexpr int kPanels = kLatentPanels + 1;
constexpr int kTileBytes = kPanels * kPanelBytes;
constexpr int kRopeOffset = kLatentPanels * kPanelBytes;

// Where the 128-byte swizzle puts a row's `piece`th 16 bytes.
__device__ inline int swizzled(int row, int piece) {
  return row * kPanelRowBytes + ((piece ^ row) & 7) * 16;
}

// `_Problem` in _hopper.py has the same fields in the same order.
struct Problem {
  Selection selection;
  const uint16_t* q;  // [queries, kv_heads * group, kRank + kRope]
  const uint16_t* latent;
  const uint16_t* rope;
  uint16_t* out;   // [queries, kv_heads * group, kRank], if one cluster sees all of a query's rows.
  float* partial;  // Otherwise [splits / cluster, queries, kv_heads * group, kRank],
  float* log_sum;  // and the base-2 logarithm of each row's softmax denominator.
  int64_t latent_stride, rope_stride;
  int32_t group;         // Query heads of a KV head.
  int32_t segment_rows;  // Divides kTileRows, block_len and page_size: one copy fetches a segment.
  int32_t split_segments, splits, cluster;
  int32_t is_bf16;
  float scale_log2;
};

struct Maps {
  CUtensorMap latent, rope;
};

// What one thread block computes.
struct Work {
  int query, kv_head, split;
  int heads;          // At most kHeads.
  int64_t first_row;  // Of q and out.

  __device__ explicit Work(const Problem& problem) {
    const int head_tiles = (problem.group + kHeads - 1) / kHeads;
    split = blockIdx.x % problem.splits;
    const int unit = blockIdx.x / problem.splits;
    const int first_head = unit % head_tiles * kHeads;
    const int query_head = unit / head_tiles;
    kv_head = query_head % problem.selection.kv_heads;
    query = query_head / problem.selection.kv_heads;
    heads = min(kHeads, problem.group - first_head);
    first_row = int64_t{query_head} * problem.group + first_head;
  }
};

constexpr int kSumStride = kRank + 8;  // Padded against bank conflicts.

struct Shared {
  union {
    int32_t blocks[kTileBytes / sizeof(int32_t)];  // Before the first tile: every slot's block.
    uint8_t tiles[kStages][kTileBytes];
    float sums[kHeads][kSumStride];  // After the last tile: the weighted values.
  };
  union {
    uint8_t q_rope[kPanelBytes];
    float2 softmax[kHeads];  // At the end: the exponent that was subtracted, and the weights' sum.
  };
  uint4 q_tail[2][kHeads];      // The last 16 latent columns, for which the registers have no room.
  uint64_t loaded[kStages];     // Barrier: the tile has arrived.
  uint64_t weighted[kStages];   // Barrier: its weights and `rescale` are written.
  uint64_t real_rows[kStages];  // A bit for each row that is no hole.
  uint8_t rescale[kStages][kHeads];  // Powers of two, as a float's exponent field.
  int32_t segment_start[kMaxSegments];
  uint8_t segment_length[kMaxSegments];
  int32_t found_by_warp[kValueThreads / 32];
  int32_t segments;
};

static_assert(sizeof(Shared) <= 227 * 1024);

enum Barrier { kEveryone = 1, kScoreGroup, kValueGroups };

}  // namespace moekit::sparse_kv
