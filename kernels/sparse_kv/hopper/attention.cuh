// Attention of up to 64 query heads over one split of a query's selected rows.
//
// One warpgroup turns each tile's keys into softmax weights while two others, with half the
// columns each, add up the previous tile's values and then request the next free stage's tile.
// The splits of a cluster merge their results through each other's shared memory.
#pragma once

#include <cooperative_groups.h>
#include <math_constants.h>

#include "kernels/sparse_kv/hopper/layout.cuh"
#include "kernels/sparse_kv/hopper/loading.cuh"
#include "kernels/sparse_kv/hopper/ptx.cuh"

namespace moekit::sparse_kv {

// Weights may reach 2^8 before the running maximum moves, so most tiles rescale nothing.
constexpr float kExponentSlack = 8.0f;

// In a wgmma's result, a thread holds parts of two rows, eight apart. Its value `i` is in row
// `first_row() + 8 * (i / 2 % 2)` and column `i / 4 * 8 + first_column() + i % 2`.
__device__ inline int first_row() {
  return threadIdx.x % kWarpgroup / 32 * 16 + threadIdx.x % 32 / 4;
}
__device__ inline int first_column() { return threadIdx.x % 4 * 2; }

struct Ring {
  int stage = 0, parity = 0;

  __device__ void next() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

template <typename Element>
__device__ void multiply_keys(float (&scores)[32], const uint32_t (&latent)[kLatentSteps][4],
                              Shared& shared, int stage) {
  const uint64_t keys = ptx::operand(ptx::address(shared.tiles[stage]));
  const uint64_t rope = ptx::operand(ptx::address(shared.q_rope));
  ptx::begin_products(scores);
  ptx::product_64<Element, false>(scores, rope, ptx::advance(keys, kRopeOffset));
#pragma unroll
  for (int step = 1; step < kRope / 16; ++step) {
    ptx::product_64<Element, true>(scores, ptx::advance(rope, step * 32),
                                   ptx::advance(keys, kRopeOffset + step * 32));
  }
#pragma unroll
  for (int step = 0; step < kLatentSteps; ++step) {
    ptx::product_64<Element>(scores, latent[step],
                             ptx::advance(keys, step / 4 * kPanelBytes + step % 4 * 32));
  }
  ptx::product_64<Element, true>(scores, ptx::narrow_operand(ptx::address(shared.q_tail)),
                                 ptx::advance(keys, kRopeOffset - kPanelBytes + 3 * 32));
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
__device__ void compute_weights(const Problem& problem, Shared& shared) {
  uint32_t latent[kLatentSteps][4];
  load_query(problem, Work(problem), shared, latent);
  ptx::sync<kEveryone, kThreads>();

  float scores[32] = {};
  float exponent[2] = {-CUDART_MAX_NORMAL_F, -CUDART_MAX_NORMAL_F}, sum[2] = {};
  Ring ring;
  for (int left = tile_count(problem, shared.segments); left > 0; --left, ring.next()) {
    ptx::wait(shared.loaded[ring.stage], ring.parity);
    multiply_keys<Element>(scores, latent, shared, ring.stage);
    // No warp may write to the tile while another still reads it.
    ptx::sync<kScoreGroup, kWarpgroup>();
#pragma unroll
    for (float& score : scores) score *= problem.scale_log2;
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
      ptx::store_matrices(weights + swizzled(row, step * 2 + half), pairs);
    }
    ptx::fence_async();
    ptx::arrive(shared.weighted[ring.stage]);
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    sum[i] += __shfl_xor_sync(~0u, sum[i], 1);
    sum[i] += __shfl_xor_sync(~0u, sum[i], 2);
    if (first_column() == 0) shared.softmax[first_row() + 8 * i] = {exponent[i], sum[i]};
  }
}

template <typename Element>
__device__ void sum_values(const Problem& problem, const Maps& maps, Shared& shared, int half) {
  const Work work(problem);
  const int thread = threadIdx.x - kWarpgroup;
  const bool requests = thread < 32;
  if (thread == 0) {
    ptx::prefetch_map(maps.latent);
    ptx::prefetch_map(maps.rope);
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::init_barrier(shared.loaded[stage], 1);
      ptx::init_barrier(shared.weighted[stage], kWarpgroup);
    }
  }
  const int tiles = tile_count(problem, list_segments(problem, work, shared, thread));
  for (int tile = 0; requests && tile < kStages - 1; ++tile) {
    request_tile(problem, maps, work.kv_head, shared, tile, tile);
  }
  ptx::sync<kEveryone, kThreads>();  // The query has left the last stage.
  if (requests) request_tile(problem, maps, work.kv_head, shared, kStages - 1, kStages - 1);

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
    const uint64_t weights = ptx::operand(start + kRopeOffset);
    const uint64_t values = ptx::operand(start + half * (kRopeOffset / 2));
    ptx::begin_products(sums);
#pragma unroll
    for (int step = 0; step < kTileRows / 16; ++step) {
      ptx::product_256<Element>(sums, ptx::advance(weights, step * 32),
                                ptx::advance(values, step * 16 * kPanelRowBytes));
    }
    ptx::finish_products(sums);
    ptx::sync<kValueGroups, kValueThreads>();
    if (requests) request_tile(problem, maps, work.kv_head, shared, tile + kStages, ring.stage);
  }
  if (first_row() < work.heads) {
#pragma unroll
    for (int i = 0; i < 128; i += 2) {
      float* row = shared.sums[first_row() + 8 * (i / 2 % 2)] + half * (kRank / 2);
      *reinterpret_cast<float2*>(row + i / 4 * 8 + first_column()) = {sums[i], sums[i + 1]};
    }
  }
}

// Each warp of the cluster takes whole heads, and adds the splits in their order.
template <typename Element>
__device__ void merge_splits(const Problem& problem, Shared& shared) {
  constexpr int kPieces = kRank / (32 * 4);
  const auto cluster = cooperative_groups::this_cluster();
  const Work work(problem);
  const int lane = threadIdx.x % 32;
  const int first_head = threadIdx.x / 32 * problem.cluster + cluster.block_rank();
  cluster.sync();
  for (int head = first_head; head < work.heads; head += kThreads / 32 * problem.cluster) {
    float2 softmax = {-CUDART_MAX_NORMAL_F, 0.0f};
    if (lane < problem.cluster) softmax = *cluster.map_shared_rank(&shared.softmax[head], lane);
    float exponent = softmax.x;
#pragma unroll
    for (int i = 1; i < 32; i *= 2) exponent = fmaxf(exponent, __shfl_xor_sync(~0u, exponent, i));
    float share = ptx::exp2(softmax.x - exponent), total = share * softmax.y;
#pragma unroll
    for (int i = 1; i < 32; i *= 2) total += __shfl_xor_sync(~0u, total, i);
    share = total == 0.0f ? 0.0f : __fdividef(share, total);

    float4 merged[kPieces] = {};
#pragma unroll 4
    for (int split = 0; split < problem.cluster; ++split) {
      const auto* theirs =
          reinterpret_cast<const float4*>(cluster.map_shared_rank(&shared.sums[head][0], split));
      const float factor = __shfl_sync(~0u, share, split);
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const float4 piece = theirs[i * 32 + lane];
        merged[i] = {merged[i].x + factor * piece.x, merged[i].y + factor * piece.y,
                     merged[i].z + factor * piece.z, merged[i].w + factor * piece.w};
      }
    }

    int64_t row = work.first_row + head;
    if (problem.splits == problem.cluster) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        reinterpret_cast<uint2*>(problem.out + row * kRank)[i * 32 + lane] = {
            ptx::pack<Element>(merged[i].x, merged[i].y),
            ptx::pack<Element>(merged[i].z, merged[i].w)};
      }
    } else {
      const Selection& selection = problem.selection;
      row += int64_t{work.split / problem.cluster} * selection.batch * selection.queries *
             selection.kv_heads * problem.group;
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        reinterpret_cast<float4*>(problem.partial + row * kRank)[i * 32 + lane] = merged[i];
      }
      if (lane == 0) problem.log_sum[row] = exponent + log2f(total);
    }
  }
  // A block's shared memory goes when it exits. No ordering is needed, so no store is waited for.
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

template <typename Element>
__global__ void __launch_bounds__(kThreads, 1)
    attend(const __grid_constant__ Problem problem, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  // The shuffle tells the compiler that the branch is the same for the whole warp.
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == 0) {
    ptx::grow_registers<184>();
    compute_weights<Element>(problem, shared);
    merge_splits<Element>(problem, shared);
  } else {
    ptx::shrink_registers<160>();
    sum_values<Element>(problem, maps, shared, warpgroup - 1);
    merge_splits<Element>(problem, shared);
  }
}

}  // namespace moekit::sparse_kv
