// Attention of up to 64 query heads over one split of a query's selected rows.
//
// One warpgroup turns each tile's keys into softmax weights while two others, with half the
// columns each, add up the previous tile's values and then request the next free stage's tile.
// The splits of a cluster merge their results through each other's shared memory.
#pragma once

#include <math_constants.h>

#include "kernels/sparse_kv/hopper/layout.cuh"
#include "kernels/sparse_kv/hopper/loading.cuh"
#include "kernels/sparse_kv/hopper/merging.cuh"
#include "kernels/sparse_kv/hopper/ptx.cuh"

namespace moekit::sparse_kv {

// Weights may reach 2^8 before the running maximum moves, so most tiles rescale nothing.
constexpr float kExponentSlack = 8.0f;
// The value warpgroups take about this many products of keys to wake up.
constexpr int kLeadSteps = 4;

struct Ring {
  int stage = 0, parity = 0;

  __device__ void next() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

// Queues the products that give a tile's scores. `before_last` runs when nearly all are under way.
template <typename Element, typename Function>
__device__ void multiply_keys(float (&scores)[32], const uint32_t (&latent)[kLatentSteps][4],
                              Shared& shared, int stage, Function before_last) {
  const uint32_t tile = ptx::address(shared.tiles[stage]);
  const uint64_t keys = ptx::operand(tile, kBandBytes);
  const uint64_t k_rope = ptx::operand(tile + kRopeOffset, kAtomBytes);
  const uint64_t q_rope = ptx::operand(ptx::address(shared.q_rope), kAtomBytes);
  const auto columns = [&](int step) {
    return ptx::advance(keys, step / 4 * kAtomBytes + step % 4 * 32);
  };
  ptx::begin_products(scores);
  ptx::product_64<Element, false>(scores, ptx::narrow_operand(ptx::address(shared.q_tail)),
                                  columns(kLatentSteps));
#pragma unroll
  for (int step = 0; step < kRope / 16; ++step) {
    ptx::product_64<Element, true>(scores, ptx::advance(q_rope, step * 32),
                                   ptx::advance(k_rope, step * 32));
  }
#pragma unroll
  for (int step = 0; step < kLatentSteps; ++step) {
    if (step == kLatentSteps - kLeadSteps) before_last();
    ptx::product_64<Element>(scores, latent[step], columns(step));
  }
  ptx::finish_products(scores);
}

constexpr uint32_t kExponentOfOne = 127;

__device__ inline float power_of_two(uint32_t field) { return __uint_as_float(field << 23); }

// Raises the exponent of the thread's first (0) or second (1) row if its scores need that. Returns
// the power of two by which everything summed before must be multiplied.
template <int kRow>
__device__ uint32_t follow_maximum(const float (&scores)[32], float& exponent) {
  float largest = -CUDART_INF_F;
#pragma unroll
  for (int i = 2 * kRow; i < 32; i += 4) largest = fmaxf(largest, fmaxf(scores[i], scores[i + 1]));
  largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 1));
  largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 2));
  const float before = exponent;
  if (largest - exponent > kExponentSlack) exponent = ceilf(largest);
  return __float2uint_rn(before - exponent + kExponentOfOne);  // Saturates at zero.
}

template <typename Element>
__device__ void compute_weights(const Job& job, Shared& shared) {
  uint32_t latent[kLatentSteps][4];
  load_query(job, Work(job), shared, latent);
  ptx::sync<kEveryone, kThreads>();

  float scores[32] = {};
  float exponent[2] = {-CUDART_MAX_NORMAL_F, -CUDART_MAX_NORMAL_F}, sum[2] = {};
  Ring ring;
  bool held_back = false;
  for (int left = tile_count(job, shared); left > 0; --left) {
    ptx::wait(shared.loaded[ring.stage], ring.parity);
    multiply_keys<Element>(scores, latent, shared, ring.stage, [&] {
      ptx::arrive_if(held_back, shared.weighted[ring.stage ? ring.stage - 1 : kStages - 1]);
    });
    // No warp may write to the tile while another still reads it.
    ptx::sync<kScoreGroup, kWarpgroup>();
#pragma unroll
    for (float& score : scores) score *= job.scale_log2;
    if (const uint64_t real_rows = shared.real_rows[ring.stage]; ~real_rows) {
      const uint64_t mine = real_rows >> first_column();
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        if (!(mine >> (i / 4 * 8 + i % 2) & 1)) scores[i] = -CUDART_INF_F;
      }
      zero_holes(shared.tiles[ring.stage], real_rows);
    }
    const uint32_t first = follow_maximum<0>(scores, exponent[0]);
    const uint32_t second = follow_maximum<1>(scores, exponent[1]);
    sum[0] *= power_of_two(first);
    sum[1] *= power_of_two(second);
    if (first_column() == 0) {
      shared.rescale[ring.stage][first_row()] = first;
      shared.rescale[ring.stage][first_row() + 8] = second;
    }
    const uint32_t weights = ptx::address(shared.tiles[ring.stage]) + kRopeOffset;
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 16, half = threadIdx.x % 32 / 16;
#pragma unroll
    for (int step = 0; step < kTileRows / 16; ++step) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] = ptx::pack<Element>(ptx::exp2(scores[step * 8 + 2 * i] - exponent[i % 2]),
                                      ptx::exp2(scores[step * 8 + 2 * i + 1] - exponent[i % 2]));
        // Summed as rounded, so that a dominant weight's rounding cancels in the quotient.
        const float2 rounded = ptx::unpack<Element>(pairs[i]);
        sum[i % 2] += rounded.x + rounded.y;
      }
      ptx::store_matrices(weights + swizzled(row, step * 2 + half, kAtomBytes), pairs);
    }
    ptx::fence_async();
    // Products of values that start together with the next tile's keys leave the tensor cores idle
    // during its softmax. They are held back until then, unless that tile is still on its way.
    const int stage = ring.stage;
    ring.next();
    held_back = ptx::is_complete(shared.loaded[ring.stage], ring.parity) && left > 1;
    ptx::arrive_if(!held_back, shared.weighted[stage]);
  }
#pragma unroll
  for (float& value : sum) {
    value += __shfl_xor_sync(~0u, value, 1);
    value += __shfl_xor_sync(~0u, value, 2);
  }
  const Work work(job);
  wait_until_tiles_are_free(job);
  if (const int column = first_column(); column < 4) {
    const float2 softmax = column ? float2{exponent[1], sum[1]} : float2{exponent[0], sum[0]};
    send_softmax(job, work, shared, first_row() + 4 * column, softmax);
  }
}

// Returns once the first tiles are requested and the query is loaded.
__device__ inline void start_loading(const Job& job, const Maps& maps, const Work& work,
                                     Shared& shared) {
  const int thread = threadIdx.x - kWarpgroup;
  if (thread == kValueThreads - 1) {
    ptx::prefetch_map(maps.latent);
    ptx::prefetch_map(maps.rope);
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::init_barrier(shared.loaded[stage], 1);
      ptx::init_barrier(shared.weighted[stage], kWarpgroup);
    }
    ptx::init_barrier(shared.received, 1);
    ptx::arrive_expecting(shared.received, bytes_to_receive(job, work));
    ptx::publish_barriers();
  }
  const int64_t visible_tokens = list_blocks(job, work, shared, thread);
  ptx::sync<kValueGroups, kValueThreads>();
  if (thread < 32) list_segments(job, work, shared, visible_tokens);
#pragma unroll 1
  for (int tile = 0; tile < kStages; ++tile) {
    __syncwarp();
    if (tile == kStages - 1) ptx::sync<kEveryone, kThreads>();  // The query has left this stage.
    if (thread == 0) request_tile(job, maps, work.kv_head, shared, tile, tile);
  }
  __syncwarp();
}

template <typename Element>
__device__ void sum_values(const Job& job, const Maps& maps, Shared& shared, int half) {
  const Work work(job);
  start_loading(job, maps, work, shared);
  const int tiles = tile_count(job, shared);
  float sums[128] = {};
  Ring ring;
  for (int tile = 0; tile < tiles; ++tile, ring.next()) {
    ptx::wait(shared.loaded[ring.stage], ring.parity);
    ptx::wait(shared.weighted[ring.stage], ring.parity);
    const float rescale[2] = {power_of_two(shared.rescale[ring.stage][first_row()]),
                              power_of_two(shared.rescale[ring.stage][first_row() + 8])};
    if (__any_sync(~0u, tile > 0 && (rescale[0] != 1.0f || rescale[1] != 1.0f))) {
#pragma unroll
      for (int i = 0; i < 128; ++i) sums[i] *= rescale[i / 2 % 2];
    }
    const uint32_t start = ptx::address(shared.tiles[ring.stage]);
    const uint64_t weights = ptx::operand(start + kRopeOffset, kAtomBytes);
    const uint64_t values = ptx::operand(start + half * (kBandBytes / 2), kBandBytes);
    ptx::begin_products(sums);
#pragma unroll
    for (int step = 0; step < kTileRows / 16; ++step) {
      ptx::product_256<Element>(sums, ptx::advance(weights, step * 32),
                                ptx::advance(values, step * 2 * kBandBytes));
    }
    ptx::finish_products(sums);
    ptx::sync<kValueGroups, kValueThreads>();
    if (threadIdx.x == kWarpgroup) {
      request_tile(job, maps, work.kv_head, shared, tile + kStages, ring.stage);
    }
    __syncwarp();
  }
  wait_until_tiles_are_free(job);
  send_sums<0>(job, work, shared, half, sums);
  send_sums<1>(job, work, shared, half, sums);
}

template <typename Element>
__global__ void __launch_bounds__(kThreads, 1)
    attend(const __grid_constant__ Job job, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  // The shuffle tells the compiler that the branch is the same for the whole warp.
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == 0) {
    ptx::grow_registers<184>();
    compute_weights<Element>(job, shared);
  } else {
    ptx::shrink_registers<160>();
    sum_values<Element>(job, maps, shared, warpgroup - 1);
  }
  __syncwarp();
  merge_shares<Element>(job, shared);
}

}  // namespace moekit::sparse_kv
