// Takes results from the accumulators to global memory, through shared memory and TMA.
//
// A warp holds 16 rows of a tile. Lane l has rows l / 4 and l / 4 + 8, and of each 8 columns the
// two from 2 * (l % 4):   sums[4 * (column / 8) + 2 * (row / 8) + column % 2].
#pragma once

#include "kernels/base/cuda/ptx/copy.cuh"
#include "kernels/gpu_moe/cuda/common.cuh"

namespace moekit {

constexpr int kWarpRows = 16;
constexpr int kGroupRows = 64;
constexpr int kGroupThreads = 128;
// Two buffers, so that one fills while the other is stored.
constexpr int kGroupStagingBytes = 2 * kGroupRows * kBoxRowBytes;

using Sums = float[128];
// 64 columns of a warp's rows, as pairs of 16-bit values in the order of `Sums`.
using Chunk = uint32_t[16];

template <typename T>
__device__ __forceinline__ void pack_chunk(const Sums& sums, int index, Chunk& chunk) {
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    chunk[i] = pack<T>(sums[32 * index + 2 * i], sums[32 * index + 2 * i + 1]);
  }
}

// Adds bias[column] to `kColumns` columns of the sums, starting with column `kFirst`.
template <typename T, int kFirst, int kColumns>
__device__ __forceinline__ void add_bias(Sums& sums, const T* bias, int real_columns) {
#pragma unroll
  for (int column = 0; column < kColumns; column += 8) {
    const uint32_t* pairs = reinterpret_cast<const uint32_t*>(bias + column);
    const float2 pair = unpack<T>(column < real_columns ? __ldg(pairs + threadIdx.x % 4) : 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[(kFirst + column) / 2 + i] += i % 2 ? pair.y : pair.x;
  }
}

// A kernel uses only one of the three ways to store.
class Store {
 public:
  __device__ Store(uint32_t staging, int group)
      : staging_(staging + group * kGroupStagingBytes), barrier_(kFirstBarrier + group) {}

  // Stores a box of 16 rows. Warps do not wait for each other.
  template <typename At>
  __device__ __forceinline__ void rows(const Chunk& chunk, const CUtensorMap& map, At at) {
    const int lane = threadIdx.x % kWarp;
    const uint32_t box = next_buffer() + warp_ * kWarpRows * kBoxRowBytes;
    ptx::wait_for_stores<1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ptx::store_matrices(box + swizzled(lane % 16, 2 * i + lane / 16), chunk + 4 * i);
    }
    ptx::fence_async();
    __syncwarp();
    if (lane == 0) ptx::store_box(box, map, at);
  }

  // `put` and `get` regroup four boxes of 8 rows for ordinary 16-byte stores. They need no fence,
  // which would wait for the caller's loads in flight. `put` takes one half of a box's columns.
  __device__ __forceinline__ void put(int box, int half, const uint32_t (&values)[4]) const {
    const int lane = threadIdx.x % kWarp;
    ptx::store_matrices(small_box(box) + swizzled(lane % 8, 4 * half + lane / 8), values);
  }

  // Lane l gets piece l % 8 of row l / 8 of one half of a box's rows.
  __device__ __forceinline__ uint4 get(int box, int half) const {
    const int lane = threadIdx.x % kWarp;
    return ptx::load_16(small_box(box) + swizzled(4 * half + lane / 8, lane % 8));
  }

  // Stores the transpose of the warp group's 64 x 64 values.
  __device__ __forceinline__ void columns(const Chunk& chunk, const CUtensorMap& map, InStack at) {
    const int lane = threadIdx.x % kWarp;
    const bool is_leader = threadIdx.x % kGroupThreads == 0;
    const uint32_t box = next_buffer();
    if (is_leader) ptx::wait_for_stores<1>();
    ptx::sync_threads<kGroupThreads>(barrier_);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = 16 * i + lane / 16 * 8 + lane % 8;
      ptx::store_matrices<true>(box + swizzled(row, 2 * warp_ + lane / 8 % 2), chunk + 4 * i);
    }
    ptx::fence_async();
    ptx::sync_threads<kGroupThreads>(barrier_);
    if (is_leader) ptx::store_box(box, map, at);
  }

  // The place of a row's 16-byte piece in a box.
  static __device__ __forceinline__ uint32_t swizzled(int row, int piece) {
    return row * kBoxRowBytes + (piece ^ row % 8) * 16;
  }

 private:
  static constexpr int kFirstBarrier = 1;  // 0 is __syncthreads'.

  __device__ __forceinline__ uint32_t small_box(int box) const {
    return staging_ + (4 * warp_ + box) * 8 * kBoxRowBytes;
  }

  __device__ __forceinline__ uint32_t next_buffer() {
    buffer_ ^= kGroupStagingBytes / 2;
    return staging_ + buffer_;
  }

  uint32_t staging_;
  int barrier_;
  int warp_ = uniform(threadIdx.x / kWarp % 4);
  uint32_t buffer_ = 0;
};

}  // namespace moekit
