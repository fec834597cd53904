// The narrow tiles of a call, and the counters by which its kernels overlap.
//
// Each slot has a count of its progress: one for each strip of gate and up that is stored, and one
// more once its activations are rounded. So the later kernels start on the first experts while the
// last are still being multiplied. No wait can last for ever, since a kernel starts only after
// every block of the previous one has.
#pragma once

#include "kernels/gpu_experts/cuda/instructions.cuh"
#include "kernels/gpu_moe/cuda/common.cuh"

namespace moekit::gpu_experts {

constexpr int kNarrowSlots = 32;

struct alignas(8) TileHead {
  int expert, count;  // The tiles with no slots come last.
};

// One int32 allocation; see _mma.py.
struct Schedule {
  int* claims;      // [2] How many pieces of work the blocks of each product have claimed.
  TileHead* heads;  // [tiles]
  int* members;     // [tiles, kNarrowSlots]
  int* progress;    // [slots]
  int slots, tiles;

  Schedule() = default;
  // Each expert may end with a tile that is not full.
  Schedule(int* table, int slots, int experts)
      : slots(slots), tiles(min(slots, experts + slots / kNarrowSlots)) {
    claims = table;
    heads = reinterpret_cast<TileHead*>(table + 2);
    members = table + 2 + 2 * tiles;
    progress = members + tiles * kNarrowSlots;
  }
};

// Adds one to the place of each slot's expert. If `is_placed`, the slot is listed at that place.
static __device__ __forceinline__ void deal_slots(const Schedule& s, Ids ids, int* places,
                                                  bool is_placed) {
  constexpr int kBatch = 8;
  const uint32_t* words = static_cast<const uint32_t*>(ids.data);
  const int threads = blockDim.x, is_long = ids.bytes == 8;
#pragma unroll 1
  for (int first = threadIdx.x; first < s.slots; first += kBatch * threads) {
    // `Ids` has a branch, which would keep these loads from travelling together.
    uint32_t low[kBatch], high[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int at = min(first + i * threads, s.slots - 1) << is_long;
      low[i] = words[at], high[i] = words[at + is_long];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int slot = first + i * threads;
      if (slot >= s.slots) break;
      if (low[i] >= ids.experts || (is_long && high[i])) continue;
      const int place = atomicAdd(places + low[i], 1);
      if (is_placed) s.members[place] = slot;
    }
  }
}

// One block does this, with `ids.experts + 1` shared ints. The order of the tiles, and of an
// expert's slots, differs from run to run, but changes no result.
static __device__ __forceinline__ void make_schedule(const Schedule& s, Ids ids, int* places) {
  const int thread = threadIdx.x, threads = blockDim.x;
  int* used_tiles = places + ids.experts;
#pragma unroll 1
  for (int i = thread; i <= ids.experts; i += threads) places[i] = 0;
#pragma unroll 1
  for (int slot = thread; slot < s.slots; slot += threads) s.progress[slot] = 0;
  if (thread < 2) s.claims[thread] = 0;
  // The first round counts each expert's slots. A loop is quicker to compile than two copies.
#pragma unroll 1
  for (int round = 0;; ++round) {
    __syncthreads();
    deal_slots(s, ids, places, round > 0);
    if (round > 0) break;
    __syncthreads();
#pragma unroll 1
    for (int expert = thread; expert < ids.experts; expert += threads) {
      const int count = places[expert];
      if (count == 0) continue;
      int tile = atomicAdd(used_tiles, ceil_div(count, kNarrowSlots));
      places[expert] = tile * kNarrowSlots;
#pragma unroll 1
      for (int left = count; left > 0; left -= kNarrowSlots)
        s.heads[tile++] = {expert, min(left, kNarrowSlots)};
    }
  }
#pragma unroll 1
  for (int tile = *used_tiles + thread; tile < s.tiles; tile += threads) s.heads[tile] = {};
}

// Publishes what the thread, and those that have passed a barrier with it, wrote before.
__device__ __forceinline__ void count_up(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

// After this, the thread and those that pass a barrier with it may read what was published.
__device__ __forceinline__ void wait_for_count(const int* counter, int target) {
  for (int count;; __nanosleep(40)) {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    if (count >= target) return;
  }
}

}  // namespace moekit::gpu_experts
