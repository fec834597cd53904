// The persistent grouped GEMM that all six products of the layer share.
//
// A block has three warp groups. The first, the producers, claim 128 x 256 tiles from a counter and
// load their operands into a ring of stages. The other two multiply 64 rows each and run the
// epilogue, while the producers are already on the next tile. A tile's result does not depend on
// which block claimed it, so every run gives the same bits.
//
// Where experts have enough rows, blocks run in pairs. A pair claims 256 rows, in four slabs of 64,
// and each block loads half of the right operand for both.
//
// A `Problem` names its element type and how its operands are loaded, and has the epilogue.
#pragma once

#include "kernels/base/cuda/ptx/mma.cuh"
#include "kernels/gpu_moe/cuda/hopper_load.cuh"

namespace moekit {
namespace gemm {

__device__ __forceinline__ uint64_t operand(uint32_t boxes, int offset) {
  // The low word is summed here in 32 bits, which takes fewer instructions in the main loop.
  const uint32_t low = (kBoxBytes >> 4 << 16) + ((boxes & 0x3ffff) >> 4) + (offset >> 4);
  return ptx::descriptor(0, 0, 8 * kBoxRowBytes) | low;
}

// A multiplying warp group's place in the ring.
struct Reader {
  Shared& shared;
  int group, cluster;
  Ring ring = {};
  int warp = uniform(threadIdx.x / kWarp % 4);

  __device__ __forceinline__ void await() const {
    ptx::wait(ptx::shared_address(&shared.full[ring.stage]), ring.phase);
  }

  __device__ __forceinline__ void release(int stage) const {
    const int lane = threadIdx.x % kWarp;
    if (lane < cluster) ptx::arrive_in_block(ptx::shared_address(&shared.empty[stage]), lane);
  }

  // This group's part of the tile that starts with the current stage.
  //
  // Racecheck may report this read against the producer's next write to the same place. They are
  // ordered: the `__syncwarp` puts every lane's read before the warp's `release`, and the producer
  // writes only after its wait for that stage's `empty` barrier, which needs all warps.
  template <Left kLeft>
  __device__ __forceinline__ Tile tile(const Operands& operands) const {
    const Tile next = shared.tiles[ring.stage];
    const Tile tile{uniform(next.expert), uniform(next.start),
                    uniform(next.count),  uniform(next.m) + group * slab_stride<kLeft>(operands),
                    uniform(next.n),      warp};
    __syncwarp();
    return tile;
  }

  // Leaves the tensor cores to the other group, in a half-empty tile.
  __device__ __forceinline__ void skip(int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      await();
      __syncwarp();
      release(ring.stage);
    }
  }

  __device__ __forceinline__ uint32_t left(int stage) const {
    return ptx::shared_address(shared.left[stage]) + group * kBoxBytes;
  }

  __device__ __forceinline__ uint32_t right(int stage) const {
    return ptx::shared_address(shared.right[stage]);
  }
};

// The multiplying groups' loop for 16-bit operands. One for scaled operands has `kScaleBytes` of
// shared memory after `Shared`, which every producer helps to fill through its `ScaleLoader`.
struct HalfLoop {
  static constexpr int kScaleBytes = 0;
  // Whether blocks may set themselves up while the stream's previous kernel ends.
  static constexpr bool kStartsEarly = false;
  static constexpr bool kPairs = true;
  // A producer and two multiplying threads have 504 between them.
  static constexpr int kProducerRegisters = 40;

  struct ScaleLoader {
    template <typename Problem>
    __device__ ScaleLoader(const Problem&, const Tile&) {}
    __device__ void copy(Shared&, int /*stage*/, int /*step*/) const {}
  };

  template <typename Problem>
  static __device__ __forceinline__ void multiply(Reader& reader, int steps, Sums& sums) {
    constexpr bool kTransposeA = Problem::kLeft == Left::kTokenColumns;
    constexpr bool kTransposeB =
        Problem::kRight == Right::kColumns || Problem::kRight == Right::kRows;
    // Sixteen of depth are 32 bytes along a row, or 16 rows.
    constexpr int kStepA = kTransposeA ? 16 * kBoxRowBytes : 32,
                  kStepB = kTransposeB ? 16 * kBoxRowBytes : 32;
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, reader.ring.advance()) {
      reader.await();
      const int stage = uniform(reader.ring.stage);
      const uint32_t a = reader.left(stage), b = reader.right(stage);
      ptx::begin_mmas();
#pragma unroll
      for (int k = 0; k < kTileK / 16; ++k) {
        ptx::wgmma_256<typename Problem::Element, kTransposeA, kTransposeB>(
            sums, operand(a, k * kStepA), operand(b, k * kStepB), step > 0 || k > 0);
      }
      ptx::commit_mmas();
      ptx::wait_for_mmas<1>();
      if (step > 0) reader.release(previous);
      previous = reader.ring.stage;
    }
    ptx::wait_for_mmas<0>();
    ptx::fence_sums(sums);
    reader.release(previous);
  }

  template <typename Problem>
  static __device__ __forceinline__ void run(const Problem& problem, Reader& reader, Store& store) {
    constexpr bool kTransposeA = Problem::kLeft == Left::kTokenColumns;
    Sums sums;
    while (true) {
      reader.await();
      const Tile tile = reader.tile<Problem::kLeft>(problem.operands);
      if (tile.expert < 0) break;
      const int steps = depth_steps<Problem::kLeft>(problem.operands, tile);
      if (tile.m >= (kTransposeA ? problem.operands.left_columns : tile.count)) {
        reader.skip(steps);
        continue;
      }
      multiply<Problem>(reader, steps, sums);
      problem.finish(tile, sums, store);
    }
  }
};

template <typename Loop, typename Problem>
__global__ void __launch_bounds__(kThreads, 1) kernel(const __grid_constant__ Problem problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char memory[];  // The swizzle repeats every 1024 bytes.
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    constexpr int kProducers = kAllProduce<Loop, Problem> ? 1 + kGroupThreads : 1;
    const int readers = problem.operands.cluster * 2 * kGroupThreads / kWarp;
    for (uint64_t& barrier : shared.full) ptx::init_barrier(barrier, kProducers);
    for (uint64_t& barrier : shared.empty) ptx::init_barrier(barrier, readers);
    for (uint64_t& barrier : shared.claimed) ptx::init_barrier(barrier, 1);
    ptx::fence_async();
  }
  __syncthreads();
  if (problem.operands.cluster > 1) ptx::fence_barrier_init(), ptx::sync_cluster();
  if constexpr (Loop::kStartsEarly) {
    if (threadIdx.x == 0) ptx::prefetch_map(problem.operands.right);
    if (threadIdx.x == 0 && Problem::kLeft == Left::kRows) ptx::prefetch_map(problem.operands.left);
    ptx::follow_previous_kernel();
  }
  const int group = uniform(threadIdx.x / kGroupThreads);
  if (group == 0) {
    ptx::shrink_registers<Loop::kProducerRegisters>();
    load_tiles<Loop>(problem, shared);
  } else {
    ptx::grow_registers<(504 - Loop::kProducerRegisters) / 2>();
    Reader reader{shared, group - 1, problem.operands.cluster};
    Store store(ptx::shared_address(shared.staging), group - 1);
    Loop::run(problem, reader, store);
    ptx::wait_for_stores<0>();
  }
  // The other block may still be arriving on this one's barriers.
  if (problem.operands.cluster > 1) ptx::fence_barrier_init(), ptx::sync_cluster();
#else
  __trap();
#endif
}

}  // namespace gemm

// The first row of this warp, within its warp group's `tile`.
__device__ __forceinline__ int warp_row(const Tile& tile) { return tile.m + tile.warp * kWarpRows; }

// This lane's upper (0) or lower (1) row.
__device__ __forceinline__ int lane_row(const Tile& tile, int half) {
  return warp_row(tile) + threadIdx.x % kWarp / 4 + 8 * half;
}

template <typename Loop = gemm::HalfLoop, typename Problem>
void launch_gemm(int device, cudaStream_t stream, Problem problem) {
  constexpr int kSharedBytes = sizeof(gemm::Shared) + Loop::kScaleBytes;
  const auto kernel = gemm::kernel<Loop, Problem>;
  thread_local int prepared_device = -1, processors = 0;
  if (prepared_device != device) {
    check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
    prepared_device = device;
  }
  Operands& operands = problem.operands;
  const bool is_tall = operands.routing.slots >= gemm::kPairedSlots &&
                       operands.routing.slots / operands.routing.experts >= gemm::kPairedRows;
  operands.cluster = Loop::kPairs && is_tall ? 2 : 1;
  cudaLaunchAttribute attributes[] = {cluster_of(operands.cluster), early_start()};
  const dim3 blocks(processors / operands.cluster * operands.cluster);
  const cudaLaunchConfig_t config{blocks, gemm::kThreads, kSharedBytes,
                                  stream, attributes,     1 + Loop::kStartsEarly};
  check(cudaLaunchKernelEx(&config, kernel, problem));
}

}  // namespace moekit
