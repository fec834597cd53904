// The two roles for up to 16 heads, by mma, whose 16 rows waste none of the work that a wgmma's 64
// would. Each score warp takes 16 tokens of a tile, and each value warp 64 columns.
#pragma once

#include "kernels/sparse_kv/hopper/layout.cuh"
#include "kernels/sparse_kv/hopper/loading.cuh"
#include "kernels/sparse_kv/hopper/merging.cuh"
#include "kernels/sparse_kv/hopper/softmax.cuh"

namespace moekit::sparse_kv::narrow {

constexpr int kSteps = (kRank + kRope) / 16;
constexpr int kLatentSteps = kRank / 16;

// Where the 16 bytes `piece` of a step's 16 columns are in a tile's `row`.
__device__ inline uint32_t in_tile(uint32_t tile, int row, int step, int piece) {
  const int within_atom = step % 4 * 2 + piece;
  if (step >= kLatentSteps) return tile + kRopeOffset + swizzled(row, within_atom, kAtomBytes);
  return tile + swizzled(row, within_atom, kBandBytes) + step / 4 * kAtomBytes;
}

// Gives every score warp the whole query. It passes through the last stage.
__device__ inline void load_query(const Job& job, const Work& work, Shared& shared,
                                  uint32_t (&query)[kSteps][4]) {
  const uint32_t staging = ptx::shared_address(shared.tiles[kStages - 1]);
  const int row = threadIdx.x / 8, piece = threadIdx.x % 8, lane = threadIdx.x % 32;
  const bool real = row < work.heads;
  const uint16_t* from = job.q + (work.first_row + (real ? row : 0)) * (kRank + kRope) + piece * 8;
#pragma unroll
  for (int step = 0; step < kSteps; step += 4) {
    ptx::copy_16(in_tile(staging, row, step, piece), from + step * 16, real);
  }
  ptx::wait_for_copies();
  ptx::sync_threads<kWarpgroup>(kScoreGroup);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    ptx::load_matrices(query[step], in_tile(staging, lane % 16, step, lane / 16));
  }
  ptx::fence_async();
}

template <typename Element>
__device__ void multiply_keys(float (&scores)[8], const uint32_t (&query)[kSteps][4],
                              uint32_t tile) {
  constexpr int kChains = 3;  // Independent sums hide an mma's latency.
  const int row = threadIdx.x / 16 * 8 + threadIdx.x % 8, piece = threadIdx.x / 8 % 2;
  float chains[kChains][8] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    uint32_t keys[4];
    ptx::load_matrices(keys, in_tile(tile, row, step, piece));
    ptx::mma_16<Element>(chains[step % kChains], query[step], keys);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) scores[i] = chains[0][i] + chains[1][i] + chains[2][i];
}

// Replaces a value of each of the thread's two rows by all four score warps' values.
__device__ inline void exchange(float4 (&table)[kNarrowHeads], float first, float second,
                                float4 (&all)[2]) {
  const int head = threadIdx.x % 32 / 4, warp = threadIdx.x / 32;
  if (first_column() == 0) {
    reinterpret_cast<float*>(&table[head])[warp] = first;
    reinterpret_cast<float*>(&table[head + 8])[warp] = second;
  }
  ptx::sync_threads<kWarpgroup>(kScoreGroup);
  all[0] = table[head];
  all[1] = table[head + 8];
}

template <typename Element>
__device__ void compute_weights(const Job& job, Shared& shared) {
  const Work work(job);
  uint32_t query[kSteps][4];
  load_query(job, work, shared, query);
  ptx::sync_threads<kThreads>(kAllThreads);

  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  float exponent[2] = {-CUDART_MAX_NORMAL_F, -CUDART_MAX_NORMAL_F}, sum[2] = {};
  float4 all[2];
  Ring ring;
  for (int left = tile_count(job, shared); left > 0; --left, ring.advance()) {
    const uint32_t tile = ptx::shared_address(shared.tiles[ring.stage]);
    float scores[8];
    ptx::wait(shared.loaded[ring.stage], ring.phase);
    multiply_keys<Element>(scores, query, tile);
#pragma unroll
    for (float& score : scores) score *= job.scale_log2;
    // Another warp may still be reading the holes that this zeroes, but it discards their scores.
    mask_holes(scores, warp * 16, shared, ring.stage);
    exchange(shared.by_warp[ring.stage], row_maximum<0>(scores), row_maximum<1>(scores), all);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float largest = fmaxf(fmaxf(all[i].x, all[i].y), fmaxf(all[i].z, all[i].w));
      const uint32_t rescale = update_maximum(largest, exponent[i]);
      sum[i] *= power_of_two(rescale);
      if (warp == 0 && first_column() == 0) shared.rescale[ring.stage][lane / 4 + 8 * i] = rescale;
    }
    uint32_t pairs[4];
    weigh<Element>(pairs, scores, exponent, sum);
    ptx::store_matrices(in_tile(tile, lane % 16, kLatentSteps, warp * 2 + lane / 16), pairs);
    ptx::fence_async();
    ptx::arrive_if(true, shared.weighted[ring.stage]);
  }
  exchange(shared.by_warp[kStages], row_total(sum[0]), row_total(sum[1]), all);
  for (int i = 0; i < 2; ++i) sum[i] = all[i].x + all[i].y + all[i].z + all[i].w;
  wait_until_tiles_are_free(job);
  if (warp == 0) send_softmax(job, work, shared, lane / 4, exponent, sum);
}

template <typename Element>
__device__ void sum_values(const Job& job, const Maps& maps, Shared& shared) {
  const Work work(job);
  start_loading(job, maps, work, shared);
  const int tiles = tile_count(job, shared);
  const int atom = (threadIdx.x - kWarpgroup) / 32, lane = threadIdx.x % 32;
  float sums[kAtomColumns / 2] = {};
  Ring ring;
  for (int tile = 0; tile < tiles; ++tile, ring.advance()) {
    const uint32_t start = ptx::shared_address(shared.tiles[ring.stage]);
    ptx::wait(shared.loaded[ring.stage], ring.phase);
    ptx::wait(shared.weighted[ring.stage], ring.phase);
#pragma unroll
    for (int i = 0; i < kAtomColumns / 2; ++i) {
      sums[i] *= power_of_two(shared.rescale[ring.stage][lane / 4 + i / 2 % 2 * 8]);
    }
#pragma unroll
    for (int step = 0; step < kTileRows / 16; ++step) {
      uint32_t weights[4], values[4][4];
      ptx::load_matrices(weights, in_tile(start, lane % 16, kLatentSteps + step, lane / 16));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::load_matrices<true>(values[i], in_tile(start, lane % 16, i, lane / 16) +
                                                step * 2 * kBandBytes + atom * kAtomBytes);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) ptx::mma_16<Element>(&sums[8 * i], weights, values[i]);
    }
    replace_tile(job, maps, work, shared, tile, ring.stage);
  }
  wait_until_tiles_are_free(job);
  send_sums(job, work, shared, lane / 4, atom * kAtomColumns, sums);
}

}  // namespace moekit::sparse_kv::narrow
