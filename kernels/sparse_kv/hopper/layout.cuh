// The Hopper kernel's arguments, its division of work and its shared memory.
#pragma once

#include "kernels/base/cuda/ptx/copy.cuh"
#include "kernels/base/cuda/ptx/mma.cuh"
#include "kernels/base/cuda/warp.cuh"
#include "kernels/formats/dtype.h"
#include "kernels/sparse_kv/selection.h"

namespace moekit::sparse_kv {

constexpr int kRank = 512;
constexpr int kRope = 64;
constexpr int kHeads = 64;        // Query heads of a thread block: the height of a wgmma.
constexpr int kNarrowHeads = 16;  // The height of an mma.
constexpr int kTileRows = 64;     // Tokens of a tile.
constexpr int kStages = 3;
constexpr int kWarpgroup = 128;
constexpr int kThreads = 3 * kWarpgroup;
constexpr int kValueThreads = 2 * kWarpgroup;
constexpr int kMaxSegments = 128;  // Of one split.
constexpr int kMaxCluster = 8;

// wgmma reads shared memory in atoms of 8 rows by 64 columns, with the 128-byte swizzle. A tile is
//
//   rows  0..7   | columns 0..63 | 64..127 | ... | 448..511 |      the latent part,
//   ...                                                            both keys and values
//   rows 56..63  | columns 0..63 | 64..127 | ... | 448..511 |
//   | rows 0..7 | 8..15 | ... | 56..63 |                           rope, later the softmax weights
//
// so that neighbouring rows of the cache arrive as one box, in the order in which they are stored.
constexpr int kAtomRows = 8;
constexpr int kAtomColumns = 64;
constexpr int kAtomRowBytes = 128;
constexpr int kAtomBytes = kAtomRows * kAtomRowBytes;
constexpr int kLatentAtoms = kRank / kAtomColumns;
constexpr int kBandBytes = kLatentAtoms * kAtomBytes;  // The latent part of eight rows.
constexpr int kRopeOffset = kTileRows / kAtomRows * kBandBytes;
constexpr int kRopeBytes = kTileRows * kAtomRowBytes;
constexpr int kTileBytes = kRopeOffset + kRopeBytes;

// Where a row's `piece`th 16 bytes are, if bands of eight rows lie `band_bytes` apart.
__device__ inline int swizzled(unsigned row, unsigned piece, int band_bytes) {
  return row / kAtomRows * band_bytes + row % kAtomRows * kAtomRowBytes + piece / 8 * kAtomBytes +
         (piece ^ row) % 8 * 16;
}

// The arguments that _launch.py passes.
struct Problem {
  Selection selection;
  const uint16_t* q;  // [queries, kv_heads * group, kRank + kRope]
  const uint16_t* latent;
  const uint16_t* rope;
  uint16_t* out;   // [queries, kv_heads * group, kRank], if one cluster sees all of a query's rows.
  float* partial;  // Otherwise [clusters, queries, kv_heads * group, kRank],
  float* log_sum;  // and the base-2 logarithm of each row's softmax denominator.
  int64_t latent_stride, rope_stride;
  int32_t group;         // Query heads of a KV head.
  int32_t block_heads;   // Those of a thread block, at most kHeads.
  int32_t segment_rows;  // Divides kTileRows, block_len and page_size: one copy fetches a segment.
  int32_t split_segments, cluster, clusters;
  Dtype dtype;
  float scale_log2;
};

// Divides values below 2^31 by a multiplication. A block's first load waits for several divisions.
class Divisor {
 public:
  explicit Divisor(uint32_t divisor) : divisor_(divisor) {
    while (uint64_t{1} << (shift_ - 31) < divisor) ++shift_;
    factor_ = static_cast<uint32_t>(((uint64_t{1} << shift_) + divisor - 1) / divisor);
  }

  struct Result {
    int quotient, remainder;
  };

  __device__ Result divide(uint32_t value) const {
    const auto quotient = static_cast<uint32_t>(uint64_t{value} * factor_ >> shift_);
    return {static_cast<int>(quotient), static_cast<int>(value - quotient * divisor_)};
  }

 private:
  uint32_t divisor_, factor_, shift_ = 31;
};

struct Job : Problem {
  Divisor by_clusters, by_head_tiles, by_kv_heads, by_queries, by_block_segments, by_page_size;
  Divisor by_owned_heads;
  int32_t owned_heads;  // Each block of a cluster merges this many of its heads.
};

struct Maps {
  CUtensorMap latent, rope;
};

// What one thread block computes.
struct Work {
  int query, kv_head;
  int part, rank;     // Which of the query's clusters, and which block of that cluster.
  int heads;          // At most kHeads.
  int64_t first_row;  // Of q and out.

  __device__ explicit Work(const Job& job) {
    const auto unit = job.by_clusters.divide(blockIdx.x);
    const auto query_head = job.by_head_tiles.divide(unit.quotient);
    const auto by_head = job.by_kv_heads.divide(query_head.quotient);
    const int first_head = query_head.remainder * job.block_heads;
    query = by_head.quotient;
    kv_head = by_head.remainder;
    part = unit.remainder;
    rank = blockIdx.y;
    heads = min(job.block_heads, job.group - first_head);
    first_row = int64_t{query_head.quotient} * job.group + first_head;
  }
};

// One split's result for one head.
struct alignas(16) Partial {
  float sums[kRank];  // The weighted values. merging.cuh has their order.
  float2 softmax;     // The exponent that was subtracted, and the sum of the weights.
  float padding[14];  // Against bank conflicts.
};

struct Shared {
  union {
    int32_t blocks[kTileBytes / sizeof(int32_t)];  // Before the first tile: every slot's block.
    uint8_t tiles[kStages][kTileBytes];
    Partial partials[kHeads + kMaxCluster];  // After the last tile, by split and owned head.
  };
  union {
    uint8_t q_rope[kRopeBytes];                 // Of the wide kernel.
    float4 by_warp[kStages + 1][kNarrowHeads];  // Of the narrow one: maxima by stage, then sums.
  };
  uint4 q_tail[2][kHeads];      // The last 16 latent columns, for which the registers have no room.
  uint64_t loaded[kStages];     // Barrier: the tile has arrived.
  uint64_t weighted[kStages];   // Barrier: its weights and `rescale` are written.
  uint64_t received;            // Barrier: the other splits' partial results have arrived.
  uint64_t real_rows[kStages];  // A bit for each row that is no hole.
  uint8_t rescale[kStages][kHeads];  // Powers of two, as a float's exponent field.
  int32_t segment_start[kMaxSegments];
  uint8_t segment_length[kMaxSegments];
  int32_t segments;
};

static_assert(sizeof(Shared) <= 227 * 1024);

// In a wgmma's result, a thread holds parts of two rows, eight apart. Its value `i` is in row
// `first_row() + 8 * (i / 2 % 2)` and column `i / 4 * 8 + first_column() + i % 2`.
__device__ inline int first_row() {
  return threadIdx.x % kWarpgroup / 32 * 16 + threadIdx.x % 32 / 4;
}
__device__ inline int first_column() { return threadIdx.x % 4 * 2; }

using Ring = ptx::Ring<kStages>;

enum Barrier { kAllThreads = 1, kScoreGroup, kValueGroups };

}  // namespace moekit::sparse_kv
