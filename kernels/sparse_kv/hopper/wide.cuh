// The two roles for up to 64 heads, by wgmma. Each value warpgroup sums half the columns.
#pragma once

#include "kernels/sparse_kv/hopper/layout.cuh"
#include "kernels/sparse_kv/hopper/loading.cuh"
#include "kernels/sparse_kv/hopper/merging.cuh"
#include "kernels/sparse_kv/hopper/softmax.cuh"

namespace moekit::sparse_kv::wide {

// The value warpgroups take about this many products of keys to resume.
constexpr int kLeadSteps = 4;

constexpr int kLatentSteps = kRank / 16 - 1;

__device__ inline uint64_t operand(uint32_t atoms, int band_bytes) {
  return ptx::descriptor(atoms, kAtomBytes, band_bytes);
}

// Leaves most of the query in the score warpgroup's registers, which frees the shared memory of a
// whole stage, and the rest in `q_tail` and `q_rope`. It passes through the last stage.
__device__ inline void load_query(const Job& job, const Work& work, Shared& shared,
                                  uint32_t (&latent)[kLatentSteps][4]) {
  const uint32_t staging = ptx::shared_address(shared.tiles[kStages - 1]);
  const int piece = threadIdx.x % 8;
#pragma unroll 1
  for (int row = threadIdx.x / 8; row < kHeads; row += kWarpgroup / 8) {
    const bool real = row < work.heads;
    const uint16_t* from =
        job.q + (work.first_row + (real ? row : 0)) * (kRank + kRope) + piece * 8;
#pragma unroll
    for (int atom = 0; atom < kLatentAtoms; ++atom) {
      uint32_t to = staging + swizzled(row, piece, kBandBytes) + atom * kAtomBytes;
      if (atom == kLatentAtoms - 1 && piece >= 6)
        to = ptx::shared_address(&shared.q_tail[piece % 2][row]);
      ptx::copy_16(to, from + atom * kAtomColumns, real);
    }
    ptx::copy_16(ptx::shared_address(shared.q_rope) + swizzled(row, piece, kAtomBytes),
                 from + kRank, real);
  }
  ptx::wait_for_copies();
  ptx::sync_threads<kWarpgroup>(kScoreGroup);
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 16, half = threadIdx.x % 32 / 16;
#pragma unroll
  for (int step = 0; step < kLatentSteps; ++step) {
    ptx::load_matrices(latent[step], staging + swizzled(row, step % 4 * 2 + half, kBandBytes) +
                                         step / 4 * kAtomBytes);
  }
  ptx::fence_async();
}

// Queues the products that give a tile's scores. `before_last` runs when nearly all are under way.
template <typename Element, typename Function>
__device__ void multiply_keys(float (&scores)[32], const uint32_t (&latent)[kLatentSteps][4],
                              Shared& shared, int stage, Function before_last) {
  const uint32_t tile = ptx::shared_address(shared.tiles[stage]);
  const uint64_t keys = operand(tile, kBandBytes);
  const uint64_t k_rope = operand(tile + kRopeOffset, kAtomBytes);
  const uint64_t q_rope = operand(ptx::shared_address(shared.q_rope), kAtomBytes);
  // `q_tail` is two unswizzled runs of 64 rows by 8 columns.
  const uint64_t q_tail = ptx::descriptor(ptx::shared_address(shared.q_tail), 1024, 128, 0);
  const auto columns = [&](int step) {
    return ptx::advance(keys, step / 4 * kAtomBytes + step % 4 * 32);
  };
  ptx::fence_sums(scores);
  ptx::begin_mmas();
  ptx::wgmma_64<Element, false>(scores, q_tail, columns(kLatentSteps));
#pragma unroll
  for (int step = 0; step < kRope / 16; ++step) {
    ptx::wgmma_64<Element, true>(scores, ptx::advance(q_rope, step * 32),
                                 ptx::advance(k_rope, step * 32));
  }
#pragma unroll
  for (int step = 0; step < kLatentSteps; ++step) {
    if (step == kLatentSteps - kLeadSteps) before_last();
    ptx::wgmma_64<Element>(scores, latent[step], columns(step));
  }
  ptx::commit_mmas();
  ptx::wait_for_mmas<0>();
  ptx::fence_sums(scores);
}

template <typename Element>
__device__ void compute_weights(const Job& job, Shared& shared) {
  uint32_t latent[kLatentSteps][4];
  load_query(job, Work(job), shared, latent);
  ptx::sync_threads<kThreads>(kAllThreads);

  float scores[32] = {};
  float exponent[2] = {-CUDART_MAX_NORMAL_F, -CUDART_MAX_NORMAL_F}, sum[2] = {};
  Ring ring;
  bool held_back = false;
  for (int left = tile_count(job, shared); left > 0; --left) {
    ptx::wait(shared.loaded[ring.stage], ring.phase);
    multiply_keys<Element>(scores, latent, shared, ring.stage, [&] {
      ptx::arrive_if(held_back, shared.weighted[ring.stage ? ring.stage - 1 : kStages - 1]);
    });
    // No warp may write to the tile while another still reads it.
    ptx::sync_threads<kWarpgroup>(kScoreGroup);
#pragma unroll
    for (float& score : scores) score *= job.scale_log2;
    mask_holes(scores, 0, shared, ring.stage);
    const uint32_t first = update_maximum(row_maximum<0>(scores), exponent[0]);
    const uint32_t second = update_maximum(row_maximum<1>(scores), exponent[1]);
    sum[0] *= power_of_two(first);
    sum[1] *= power_of_two(second);
    if (first_column() == 0) {
      shared.rescale[ring.stage][first_row()] = first;
      shared.rescale[ring.stage][first_row() + 8] = second;
    }
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 16, half = threadIdx.x % 32 / 16;
    const uint32_t weights = ptx::shared_address(shared.tiles[ring.stage]) + kRopeOffset +
                             swizzled(row, half, kAtomBytes);
#pragma unroll
    for (int step = 0; step < kTileRows / 16; ++step) {
      uint32_t pairs[4];
      weigh<Element>(pairs, &scores[step * 8], exponent, sum);
      ptx::store_matrices(weights ^ step * 32, pairs);  // Under the swizzle, ^ steps along a row.
    }
    ptx::fence_async();
    // Products of values that start together with the next tile's keys leave the tensor cores idle
    // during its softmax. They are held back until then, unless that tile is still on its way.
    const int stage = ring.stage;
    ring.advance();
    held_back = ptx::is_complete(shared.loaded[ring.stage], ring.phase) && left > 1;
    ptx::arrive_if(!held_back, shared.weighted[stage]);
  }
  for (float& value : sum) value = row_total(value);
  const Work work(job);
  wait_until_tiles_are_free(job);
  send_softmax(job, work, shared, first_row(), exponent, sum);
}

template <typename Element>
__device__ void sum_values(const Job& job, const Maps& maps, Shared& shared) {
  const Work work(job);
  const int half = uniform(threadIdx.x / kWarpgroup - 1);
  start_loading(job, maps, work, shared);
  const int tiles = tile_count(job, shared);
  float sums[128] = {};
  Ring ring;
  for (int tile = 0; tile < tiles; ++tile, ring.advance()) {
    ptx::wait(shared.loaded[ring.stage], ring.phase);
    ptx::wait(shared.weighted[ring.stage], ring.phase);
    const float rescale[2] = {power_of_two(shared.rescale[ring.stage][first_row()]),
                              power_of_two(shared.rescale[ring.stage][first_row() + 8])};
    if (__any_sync(kAllLanes, tile > 0 && (rescale[0] != 1.0f || rescale[1] != 1.0f))) {
#pragma unroll
      for (int i = 0; i < 128; ++i) sums[i] *= rescale[i / 2 % 2];
    }
    const uint32_t start = ptx::shared_address(shared.tiles[ring.stage]);
    const uint64_t weights = operand(start + kRopeOffset, kAtomBytes);
    const uint64_t values = operand(start + half * (kBandBytes / 2), kBandBytes);
    ptx::fence_sums(sums);
    ptx::begin_mmas();
#pragma unroll
    for (int step = 0; step < kTileRows / 16; ++step) {
      ptx::wgmma_256<Element, false, true>(sums, ptx::advance(weights, step * 32),
                                           ptx::advance(values, step * 2 * kBandBytes), true);
    }
    ptx::commit_mmas();
    ptx::wait_for_mmas<0>();
    ptx::fence_sums(sums);
    replace_tile(job, maps, work, shared, tile, ring.stage);
  }
  wait_until_tiles_are_free(job);
  send_sums(job, work, shared, first_row(), half * (kRank / 2), sums);
}

}  // namespace moekit::sparse_kv::wide
