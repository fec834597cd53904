// The persistent grouped GEMM that all six products of the layer share.
//
// A block has three warp groups. The first draws 128 x 256 tiles from a ticket counter and loads
// their operands into a ring of stages. The other two multiply 64 rows each and run the epilogue,
// while the loaders are already on the next tile. A tile's result does not depend on which block
// drew it, so every run gives the same bits.
//
// A `Problem` names its element type and how its operands are loaded, and has the epilogue.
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
};

struct Tile {
  int expert;  // negative once there are no more tiles
  int start;   // of the expert's rows
  int count;
  int m;  // first row within the expert's result
  int n;  // index along N
};

namespace gemm {

constexpr int kStages = 4;
constexpr int kThreads = 3 * kGroupThreads;
constexpr int kBoxBytes = 64 * kBoxRowBytes;
constexpr int kLeftBytes = kTileM * kBoxRowBytes;
constexpr int kRightBytes = kTileN * kBoxRowBytes;
// Tiles run down bands of this many, so that those in flight share operands in the L2 cache.
constexpr int kBandTiles = 16;
// How many steps before its epilogue a tile may prefetch that epilogue's inputs.
constexpr int kPrefetchSteps = 8;

struct Shared {
  char left[kStages][kLeftBytes];
  char right[kStages][kRightBytes];
  char staging[2 * kGroupStagingBytes];
  uint64_t full[kStages];
  uint64_t empty[kStages];
  Tile tiles[kStages];  // beside a tile's first stage
  int drawn[2];
};

struct Ring {
  int stage = 0;
  int phase = 0;

  __device__ __forceinline__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

template <Left kLeft>
__device__ __forceinline__ int depth_steps(const Operands& operands, const Tile& tile) {
  // An expert with no rows still takes a step, of zeros, which clears its sums.
  return ceil_div(kLeft == Left::kTokenColumns ? max(tile.count, 1) : operands.left_columns, kTileK);
}

// Turns ascending tile numbers into tiles. A warp holds 32 experts at a time, one in each lane.
template <Left kLeft>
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
            int(top + within % band_height) * kTileM, int(within / band_height)};
  }

 private:
  __device__ __forceinline__ int m_tiles(int count) const {
    return ceil_div(kLeft == Left::kTokenColumns ? operands_.left_columns : count, kTileM);
  }

  const Operands& operands_;
  int first_expert_ = -kWarp;
  int start_ = 0;
  int count_ = 0;
  int end_ = 0;  // one past this lane's expert's last tile
};

// Copies tokens into a stage. The copy engine cannot gather, so 128 threads take 16 bytes at a time.
template <Left kLeft>
class Gatherer {
 public:
  __device__ __forceinline__ Gatherer(const Operands& operands, const Tile& tile)
      : operands_(operands), tile_(tile) {
    if constexpr (kLeft == Left::kTokens) {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) tokens_[i] = token(tile.m + threadIdx.x / 8 + 16 * i);
    } else if constexpr (kLeft == Left::kTokenColumns) {
      tokens_[0] = token(warp_row() + threadIdx.x % 16);
    }
  }

  __device__ __forceinline__ void copy(uint32_t stage, int step) {
    const int piece = threadIdx.x % 8;
    if constexpr (kLeft == Left::kTokens) {
      const uint32_t to = stage + Store::swizzled(threadIdx.x / 8, piece);
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        copy_piece(to + 16 * i * kBoxRowBytes, tokens_[i], step * kTileK + 8 * piece);
      }
    } else {
      // A warp takes 16 tokens, two at a time, and fetches the next step's numbers meanwhile.
      const int mine = tokens_[0], column = tile_.m + threadIdx.x % 16 * 8;
      tokens_[0] = token((step + 1) * kTileK + warp_row() + threadIdx.x % 16);
      const uint32_t box = stage + threadIdx.x / 8 % 2 * kBoxBytes;
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        const int row = 2 * i + threadIdx.x / 16 % 2;
        copy_piece(box + warp_row() * kBoxRowBytes + Store::swizzled(row, piece),
                   __shfl_sync(kAllLanes, mine, row), column);
      }
    }
  }

 private:
  static constexpr int kCopies = kLeftBytes / 16 / kGroupThreads;

  static __device__ __forceinline__ int warp_row() { return threadIdx.x / kWarp * 16; }

  __device__ __forceinline__ int token(int row) const {
    return row < tile_.count ? operands_.routing.tokens[tile_.start + row] : -1;
  }

  __device__ __forceinline__ void copy_piece(uint32_t to, int token, int column) const {
    const uint16_t* from = static_cast<const uint16_t*>(operands_.by_token) + column;
    ptx::copy_16(to, from + int64_t{token} * operands_.left_columns,
                 token >= 0 && column < operands_.left_columns);
  }

  const Operands& operands_;
  const Tile& tile_;
  int tokens_[kCopies];
};

template <Right kRight>
__device__ __forceinline__ void load_right(const CUtensorMap& map, const Tile& tile, int depth,
                                           uint32_t stage, uint32_t full) {
  constexpr int kBoxes = kRight == Right::kWeights ? 1 : kRight == Right::kGateUp ? 2 : 4;
#pragma unroll
  for (int box = 0; box < kBoxes; ++box) {
    const uint32_t to = stage + box * (kRightBytes / kBoxes);
    const int n = tile.n * kTileN + box * kBoxColumns;
    if constexpr (kRight == Right::kGateUp) {
      ptx::load_box(to, map, ptx::InStack{depth, tile.n * kTileN / 2, 2 * tile.expert + box}, full);
    } else if constexpr (kRight == Right::kWeights) {
      ptx::load_box(to, map, ptx::InStack{depth, n, tile.expert}, full);
    } else if constexpr (kRight == Right::kColumns) {
      ptx::load_box(to, map, ptx::InStack{n, depth, tile.expert}, full);
    } else {
      ptx::load_box(to, map, ptx::InRows{n, depth, tile.start, tile.count}, full);
    }
  }
}

template <Left kLeft, Right kRight>
__device__ __forceinline__ void load_tiles(const Operands& operands, Shared& shared) {
  constexpr bool kGathers = kLeft != Left::kRows;
  if (!kGathers && threadIdx.x >= kWarp) return;
  const bool leads = threadIdx.x == 0;
  TileFinder<kLeft> finder(operands);
  const int total = finder.total();
  Ring ring;
  for (int number = blockIdx.x, turn = 0; number < total; turn ^= 1) {
    const Tile tile = finder.find(number);
    Gatherer<kLeft> gatherer(operands, tile);
    const int steps = depth_steps<kLeft>(operands, tile);
    unsigned ticket = 0;
    for (int step = 0; step < steps; ++step, ring.advance()) {
      // Each tile draws once, so the last draw wraps the counter to zero for the next kernel.
      if (leads && step == max(steps - 2, 0)) {
        ticket = atomicInc(reinterpret_cast<unsigned*>(operands.routing.ticket), total - 1);
      }
      const uint32_t full = ptx::shared_address(&shared.full[ring.stage]);
      const uint32_t left = ptx::shared_address(shared.left[ring.stage]);
      ptx::wait(ptx::shared_address(&shared.empty[ring.stage]), ring.phase ^ 1);
      if (leads) {
        if (step == 0) shared.tiles[ring.stage] = tile;
        ptx::arrive_expecting(full, kRightBytes + (kGathers ? 0 : kLeftBytes));
        load_right<kRight>(operands.right, tile, step * kTileK,
                           ptx::shared_address(shared.right[ring.stage]), full);
        if constexpr (!kGathers) {
          const ptx::InRows at{step * kTileK, tile.m, tile.start, tile.count};
          ptx::load_box(left, operands.left, at, full);
        }
      }
      __syncwarp();
      if constexpr (kGathers) {
        gatherer.copy(left, step);
        ptx::arrive_after_copies(full);
      }
    }
    if (leads) shared.drawn[turn] = gridDim.x + ticket;
    ptx::sync_threads<kGathers ? kGroupThreads : kWarp>(1);
    number = shared.drawn[turn];
  }
  const uint32_t full = ptx::shared_address(&shared.full[ring.stage]);
  ptx::wait(ptx::shared_address(&shared.empty[ring.stage]), ring.phase ^ 1);
  if (leads) {
    shared.tiles[ring.stage].expert = -1;
    ptx::arrive(full);
  }
  if constexpr (kGathers) {
    ptx::arrive(full);
    asm volatile("cp.async.wait_all;" ::: "memory");
  }
}

template <typename Problem>
__device__ __forceinline__ void multiply_tiles(const Problem& problem, Shared& shared, int group) {
  constexpr bool kTransposeA = Problem::kLeft == Left::kTokenColumns;
  constexpr bool kTransposeB = Problem::kRight == Right::kColumns || Problem::kRight == Right::kRows;
  // Sixteen of depth are 32 bytes along a row, or 16 rows.
  constexpr int kStepA = kTransposeA ? 16 * kBoxRowBytes : 32, kStepB = kTransposeB ? 16 * kBoxRowBytes : 32;
  const auto await = [&](const Ring& ring) {
    ptx::wait(ptx::shared_address(&shared.full[ring.stage]), ring.phase);
  };
  const auto release = [&](int stage) {
    if (threadIdx.x % kWarp == 0) ptx::arrive(ptx::shared_address(&shared.empty[stage]));
  };
  Store store(ptx::shared_address(shared.staging), group);
  Ring ring;
  Sums sums;
  while (true) {
    await(ring);
    const Tile next = shared.tiles[ring.stage];
    const Tile tile{ptx::uniform(next.expert), ptx::uniform(next.start), ptx::uniform(next.count),
                    ptx::uniform(next.m) + group * kGroupRows, ptx::uniform(next.n)};
    __syncwarp();
    if (tile.expert < 0) break;
    const int steps = depth_steps<Problem::kLeft>(problem.operands, tile);
    if (tile.m >= (kTransposeA ? problem.operands.left_columns : tile.count)) {
      // A half-empty tile leaves the tensor cores to the other group.
      for (int step = 0; step < steps; ++step, ring.advance()) {
        await(ring);
        __syncwarp();
        release(ring.stage);
      }
      continue;
    }
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      await(ring);
      const int stage = ptx::uniform(ring.stage);
      const uint32_t a = ptx::shared_address(shared.left[stage]) + group * kBoxBytes;
      const uint32_t b = ptx::shared_address(shared.right[stage]);
      ptx::begin_mmas();
#pragma unroll
      for (int k = 0; k < kTileK / 16; ++k) {
        ptx::mma<typename Problem::Element, kTransposeA, kTransposeB>(
            sums, ptx::describe(a, k * kStepA), ptx::describe(b, k * kStepB), step > 0 || k > 0);
      }
      ptx::commit_mmas();
      if (step == max(steps - kPrefetchSteps, 0)) problem.prefetch(tile);
      ptx::wait_for_mmas<1>();
      if (step > 0) release(previous);
      previous = ring.stage;
    }
    ptx::wait_for_mmas<0>();
    ptx::pin(sums);
    release(previous);
    problem.finish(tile, sums, store);
  }
  ptx::wait_for_stores<0>();
}

template <typename Problem>
__global__ void __launch_bounds__(kThreads, 1) kernel(const __grid_constant__ Problem problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char memory[];  // The swizzle repeats every 1024 bytes.
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < kStages) {
    constexpr int kLoaders = Problem::kLeft == Left::kRows ? 1 : 1 + kGroupThreads;
    ptx::init_barrier(ptx::shared_address(&shared.full[threadIdx.x]), kLoaders);
    ptx::init_barrier(ptx::shared_address(&shared.empty[threadIdx.x]), 2 * kGroupThreads / kWarp);
    ptx::fence_async();
  }
  __syncthreads();
  const int group = ptx::uniform(threadIdx.x / kGroupThreads);
  if (group == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    load_tiles<Problem::kLeft, Problem::kRight>(problem.operands, shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    multiply_tiles(problem, shared, group - 1);
  }
#else
  __trap();
#endif
}

}  // namespace gemm

// The first row of this warp, within its warp group's `tile`.
__device__ __forceinline__ int warp_row(const Tile& tile) {
  return tile.m + threadIdx.x / kWarp % 4 * kWarpRows;
}

// This lane's upper (0) or lower (1) row.
__device__ __forceinline__ int lane_row(const Tile& tile, int half) {
  return warp_row(tile) + threadIdx.x % kWarp / 4 + 8 * half;
}

template <typename Problem>
void launch_gemm(int device, cudaStream_t stream, const Problem& problem) {
  int processors;
  check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
  check(cudaFuncSetAttribute(gemm::kernel<Problem>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             sizeof(gemm::Shared)));
  launch(gemm::kernel<Problem>, processors, gemm::kThreads, sizeof(gemm::Shared), stream, problem);
}

}  // namespace moekit
