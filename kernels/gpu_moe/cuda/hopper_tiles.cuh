// The grouped GEMM's operands, tiles and shared memory. hopper_gemm.cuh has the overview.
#pragma once

#include "kernels/gpu_moe/cuda/hopper_store.cuh"

namespace moekit {

constexpr int kTileM = 128;
constexpr int kTileN = 256;
constexpr int kTileK = 64;

enum class Left {
  kRows,         // an expert's rows of a sorted matrix
  kTokens,       // its tokens, gathered
  kTokenColumns  // their transpose: the rows are the depth, as in a weight's gradient
};

enum class Right {
  kGateUp,   // 128 rows of the gate and the same rows of the up projection
  kWeights,  // a matrix of [N, depth]
  kColumns,  // a matrix of [depth, N]
  kRows      // an expert's rows of a sorted matrix, as the depth
};

struct Operands {
  CUtensorMap left;  // for Left::kRows
  CUtensorMap right;
  const void* by_token;  // for the others
  int left_columns;
  int n_tiles;
  Routing routing;
  int cluster = 1;          // 2 if blocks run in pairs; `launch_gemm` decides
  int read_once_rows = -1;  // An expert with no more rows keeps its `right` out of the L2 cache.
};

struct Tile {
  int expert;  // negative once there are no more tiles
  int start;   // of the expert's rows
  int count;
  int m;         // first row of the block or warp group, within the expert's result
  int n;         // index along N
  int warp = 0;  // within the warp group, for an epilogue
};

namespace gemm {

constexpr int kStages = 4;
constexpr int kThreads = 3 * kGroupThreads;
constexpr int kBoxBytes = 64 * kBoxRowBytes;
constexpr int kLeftBytes = kTileM * kBoxRowBytes;
constexpr int kRightBytes = kTileN * kBoxRowBytes;
// Tiles run down bands of this many, so that those in flight share operands in the L2 cache.
constexpr int kBandTiles = 16;
// With fewer rows, for an expert or in all, the pairs' coarser tiles cost more than their shared
// loads save.
constexpr int kPairedRows = 512;
constexpr int kPairedSlots = 16384;
// More than the tiles by which one block of a pair can lead the other, which is kStages + 1.
constexpr int kClaims = 8;

struct Shared {
  char left[kStages][kLeftBytes];
  char right[kStages][kRightBytes];
  char staging[2 * kGroupStagingBytes];
  uint64_t full[kStages];
  uint64_t empty[kStages];
  uint64_t claimed[kClaims];
  int claims[kClaims];
  Tile tiles[kStages];  // beside a tile's first stage
};

using Ring = ptx::Ring<kStages>;

__device__ __forceinline__ int rank(const Operands& operands) {
  return blockIdx.x & (operands.cluster - 1);
}

// The rows between a block's two slabs. Taking slabs in turn shares a ragged end between a pair.
template <Left kLeft>
__device__ __forceinline__ int slab_stride(const Operands& operands) {
  return kLeft == Left::kTokenColumns ? kGroupRows : kGroupRows * operands.cluster;
}

template <Left kLeft>
__device__ __forceinline__ int depth_steps(const Operands& operands, const Tile& tile) {
  // An expert with no rows still takes a step, of zeros, which clears its sums.
  return ceil_div(kLeft == Left::kTokenColumns ? max(tile.count, 1) : operands.left_columns,
                  kTileK);
}

// Turns ascending tile numbers into tiles. A warp holds 32 experts at a time, one in each lane.
template <Left kLeft, int kRows = kTileM>
class TileFinder {
 public:
  __device__ explicit TileFinder(const Operands& operands) : operands_(operands) {}

  __device__ __forceinline__ int total() const {
    int tiles = 0;
    for (int expert = threadIdx.x % kWarp; expert < operands_.routing.experts; expert += kWarp) {
      tiles += m_tiles(operands_.routing.counts[expert]);
    }
    return __reduce_add_sync(kAllLanes, tiles) * operands_.n_tiles;
  }

  __device__ __forceinline__ Tile find(int number) {
    for (int last; number >= (last = __shfl_sync(kAllLanes, end_, kWarp - 1));) {
      first_expert_ += kWarp;
      const int expert = first_expert_ + threadIdx.x % kWarp;
      const bool exists = expert < operands_.routing.experts;
      start_ = exists ? operands_.routing.offsets[expert] : 0;
      count_ = exists ? operands_.routing.counts[expert] : 0;
      end_ = last + inclusive_scan(exists ? m_tiles(count_) * operands_.n_tiles : 0);
    }
    const int lane = __popc(__ballot_sync(kAllLanes, end_ <= number));
    const int count = __shfl_sync(kAllLanes, count_, lane), height = m_tiles(count);
    const unsigned index = number - __shfl_sync(kAllLanes, end_, lane) + height * operands_.n_tiles;
    const unsigned band_size = kBandTiles * operands_.n_tiles;
    const unsigned top = index / band_size * kBandTiles, within = index % band_size;
    const unsigned band_height = min(kBandTiles, height - int(top));
    return {first_expert_ + lane, __shfl_sync(kAllLanes, start_, lane), count,
            int(top + within % band_height) * kRows * operands_.cluster +
                rank(operands_) * (kLeft == Left::kTokenColumns ? kTileM : kGroupRows),
            int(within / band_height)};
  }

 private:
  __device__ __forceinline__ int m_tiles(int count) const {
    const int rows = kLeft == Left::kTokenColumns ? operands_.left_columns : count;
    return operands_.cluster == 1 ? ceil_div(rows, kRows) : ceil_div(rows, 2 * kRows);
  }

  const Operands& operands_;
  int first_expert_ = -kWarp;
  int start_ = 0;
  int count_ = 0;
  int end_ = 0;  // one past this lane's expert's last tile
};

}  // namespace gemm
}  // namespace moekit
