// The producers' side of the grouped GEMM: claims tiles and fills the ring of stages.
#pragma once

#include "kernels/gpu_moe/cuda/hopper_tiles.cuh"

namespace moekit::gemm {

// Copies tokens into a stage. TMA cannot gather, so 128 threads take 16 bytes at a time: thread t
// has piece t % 8 of rows t / 8, t / 8 + 16 and so on, in each of two boxes.
//
// The producers' instructions run one after another with nothing to hide their latency, so each one
// between `prepare` and the last copy delays the whole pipeline.
template <Left kLeft>
class Gatherer {
 public:
  // TMA brings sorted rows, so there is nothing to do.
  __device__ Gatherer(const Operands&, const Tile&) {}
  __device__ void prepare(int /*step*/) {}
};

template <>
class Gatherer<Left::kTokenColumns> {
 public:
  __device__ __forceinline__ Gatherer(const Operands& operands, const Tile& tile)
      : operands_(operands), tile_(tile), next_(fetch(0)) {}

  __device__ __forceinline__ void prepare(int step) {
    if (step % 2 == 0) fetched_ = next_;
    const int lane = step % 2 * 16 + threadIdx.x / 8 % 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) tokens_[i] = __shfl_sync(kAllLanes, fetched_, lane + 4 * i);
    if (step % 2 == 0) next_ = fetch(step + 2);
  }

  __device__ __forceinline__ void copy(uint32_t stage, int /*step*/) const {
    const int column = tile_.m + threadIdx.x % 8 * 8;
    const uint32_t to = stage + Store::swizzled(threadIdx.x / 8, threadIdx.x % 8);
    const char* first = static_cast<const char*>(operands_.by_token) + 2 * column;
    const int row_bytes = 2 * operands_.left_columns;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = i / 2, box = i % 2, token = tokens_[row], across = box * kBoxColumns;
      ptx::copy_16<true>(to + box * kBoxBytes + 16 * row * kBoxRowBytes,
                         first + int64_t{token} * row_bytes + 2 * across,
                         token >= 0 && column + across < operands_.left_columns);
    }
  }

 private:
  __device__ __forceinline__ int token(int row) const {
    return row < tile_.count ? operands_.routing.tokens[tile_.start + row] : -1;
  }

  // The 32 tokens that this warp copies in `step` and the next, one in each lane.
  __device__ __forceinline__ int fetch(int step) const {
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    return token(step * kTileK + lane / 4 * 16 + 4 * warp + lane % 4);
  }

  const Operands& operands_;
  const Tile& tile_;
  int tokens_[4];
  int fetched_;
  int next_;
};

// Each of a step's copies has its address in registers of its own. A copy holds them until it
// leaves the queue to shared memory, so copies that shared them would wait for each other.
template <>
class Gatherer<Left::kTokens> {
 public:
  __device__ __forceinline__ Gatherer(const Operands& operands, const Tile& tile)
      : operands_(operands), rows_left_(tile.count - tile.m - threadIdx.x / 8) {
    const int* tokens = operands.routing.tokens + tile.start + tile.m + threadIdx.x / 8;
    const char* first =
        static_cast<const char*>(operands.by_token) + threadIdx.x % 8 * 16 - kBoxRowBytes;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int token = row(i) < rows_left_ ? tokens[row(i)] : 0;
      from_[i] = first + int64_t{token} * (2 * operands.left_columns);
    }
  }

  __device__ __forceinline__ void prepare(int /*step*/) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // The compiler would otherwise add the step to each row's start, in one pair of registers.
      asm volatile("add.s64 %0, %0, %1;" : "+l"(from_[i]) : "n"(kBoxRowBytes));
    }
  }

  __device__ __forceinline__ void copy(uint32_t stage, int step) const {
    const uint32_t to = stage + Store::swizzled(threadIdx.x / 8, threadIdx.x % 8);
    const int rows = step * kTileK + threadIdx.x % 8 * 8 < operands_.left_columns ? rows_left_ : 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // Unlike a size of zero, this way to ask for zeros leaves the address as it is.
      asm volatile(
          "{ .reg .pred zeros;\n"
          "setp.ge.s32 zeros, %2, %3;\n"
          "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, zeros; }" ::"r"(
              to + 16 * i * kBoxRowBytes),
          "l"(from_[i]), "r"(row(i)), "r"(rows)
          : "memory");
    }
  }

 private:
  // Counted from this thread's first row.
  __device__ __forceinline__ int row(int i) const {
    return i / 4 * slab_stride<Left::kTokens>(operands_) + i % 4 * 16;
  }

  const Operands& operands_;
  int rows_left_;
  const char* from_[8];
};

// Loads the quarter of the right operand that starts at column 64 * `quarter`, if that is this
// block's to load. Where a box is half of the operand, it comes with the odd quarter.
template <Right kRight>
__device__ __forceinline__ void load_quarter(const Operands& operands, const Tile& tile, int depth,
                                             int quarter, uint32_t stage, uint32_t full) {
  const int half = quarter / 2;
  const auto load = [&](int first_quarter, auto at) {
    const uint32_t to = stage + first_quarter * kBoxBytes;
    if (tile.count <= operands.read_once_rows) {
      ptx::load_box_once(to, operands.right, at, full);
    } else if (operands.cluster == 1) {
      ptx::load_box(to, operands.right, at, full);
    } else if (half == rank(operands)) {
      ptx::load_box<true>(to, operands.right, at, full);
    }
  };
  const int n = tile.n * kTileN;
  if constexpr (kRight == Right::kGateUp) {
    if (quarter % 2) load(2 * half, InStack{depth, n / 2, 2 * tile.expert + half});
  } else if constexpr (kRight == Right::kWeights) {
    if (quarter % 2) load(2 * half, InStack{depth, n + half * kTileN / 2, tile.expert});
  } else if constexpr (kRight == Right::kColumns) {
    load(quarter, InStack{n + quarter * kBoxColumns, depth, tile.expert});
  } else {
    load(quarter, InRows{n + quarter * kBoxColumns, depth, tile.start, tile.count});
  }
}

// Starts a stage's copies by TMA: all of them, or if four warps gather, `warp`'s part.
template <Left kLeft, Right kRight>
__device__ __forceinline__ void load_boxes(const Operands& operands, const Tile& tile, int depth,
                                           int warp, uint32_t left, uint32_t right, uint32_t full) {
  if (warp == 0) ptx::arrive_expecting(full, kRightBytes + (kLeft == Left::kRows ? kLeftBytes : 0));
  if constexpr (kLeft == Left::kRows) {
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      load_quarter<kRight>(operands, tile, depth, quarter, right, full);
    }
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      const int row = tile.m + group * slab_stride<kLeft>(operands);
      const InRows at{depth, row, tile.start, tile.count};
      ptx::load_box(left + group * kBoxBytes, operands.left, at, full);
    }
  } else {
    load_quarter<kRight>(operands, tile, depth, warp, right, full);
  }
}

// Gives every producer of the cluster the number that its first thread claimed.
__device__ __forceinline__ int broadcast_claim(const Operands& operands, Shared& shared, int turn,
                                               int claim) {
  const uint32_t claimed = ptx::shared_address(&shared.claimed[turn % kClaims]);
  int& place = shared.claims[turn % kClaims];
  if (threadIdx.x == 0 && operands.cluster == 1) {
    place = claim;
    ptx::arrive(claimed);
  } else if (threadIdx.x == 0) {
    ptx::arrive_expecting(claimed, sizeof place);
    for (int block = 0; rank(operands) == 0 && block < 2; ++block) {
      ptx::send(ptx::in_block(ptx::shared_address(&place), block), claim,
                ptx::in_block(claimed, block));
    }
  }
  __syncwarp();
  ptx::wait(claimed, turn / kClaims % 2);
  return place;
}

// Whether all four producer warps copy. One is enough where TMA brings everything.
template <typename Loop, typename Problem>
constexpr bool kAllProduce = Problem::kLeft != Left::kRows || Loop::kScaleBytes > 0;

template <typename Loop, typename Problem>
__device__ __forceinline__ void load_tiles(const Problem& problem, Shared& shared) {
  constexpr Left kLeft = Problem::kLeft;
  constexpr Right kRight = Problem::kRight;
  constexpr bool kGathers = kLeft != Left::kRows, kAll = kAllProduce<Loop, Problem>;
  const Operands& operands = problem.operands;
  const int warp = uniform(threadIdx.x / kWarp);
  if (!kAll && warp > 0) return;
  const bool is_leader = threadIdx.x == 0;
  TileFinder<kLeft> finder(operands);
  const int total = finder.total();
  Ring ring;
  for (int number = blockIdx.x / operands.cluster, turn = 0; number < total; ++turn) {
    const Tile tile = finder.find(number);
    Gatherer<kLeft> gatherer(operands, tile);
    const typename Loop::ScaleLoader scales(problem, tile);
    const int steps = depth_steps<kLeft>(operands, tile);
    unsigned claim = 0;
    for (int step = 0; step < steps; ++step, ring.advance()) {
      // Each tile claims once, so the last claim wraps the counter to zero for the next kernel.
      if (is_leader && rank(operands) == 0 && step == max(steps - 2, 0)) {
        claim = atomicInc(reinterpret_cast<unsigned*>(operands.routing.next_tile), total - 1);
      }
      const uint32_t full = ptx::shared_address(&shared.full[ring.stage]);
      const uint32_t left = ptx::shared_address(shared.left[ring.stage]);
      gatherer.prepare(step);
      ptx::wait(ptx::shared_address(&shared.empty[ring.stage]), ring.phase ^ 1);
      if ((kGathers || !kAll || warp == 0) && ptx::elect()) {
        if (warp == 0 && step == 0) shared.tiles[ring.stage] = tile;
        load_boxes<kLeft, kRight>(operands, tile, step * kTileK, warp, left,
                                  ptx::shared_address(shared.right[ring.stage]), full);
      }
      __syncwarp();
      scales.copy(shared, ring.stage, step);
      if constexpr (kGathers) gatherer.copy(left, step);
      if constexpr (kAll) ptx::arrive_after_copies(full);
    }
    number = gridDim.x / operands.cluster + broadcast_claim(operands, shared, turn, claim);
  }
  const uint32_t full = ptx::shared_address(&shared.full[ring.stage]);
  ptx::wait(ptx::shared_address(&shared.empty[ring.stage]), ring.phase ^ 1);
  if (is_leader) {
    shared.tiles[ring.stage].expert = -1;
    ptx::arrive(full);
  }
  if constexpr (kAll) {
    ptx::arrive(full);
    ptx::wait_for_copies();
  }
}

}  // namespace moekit::gemm
