// Finds a split's rows in the paged cache, and brings them and the query into shared memory.
#pragma once

#include "kernels/sparse_kv/hopper/layout.cuh"
#include "kernels/sparse_kv/hopper/ptx.cuh"

namespace moekit::sparse_kv {

// Writes every slot's block to `blocks`. Called by both value warpgroups. Returns how many tokens of
// its sequence the query sees.
__device__ inline int64_t list_blocks(const Job& job, const Work& work, Shared& shared,
                                      int thread) {
  const Selection& selection = job.selection;
  const auto [sequence, query] = job.by_queries.divide(work.query);
  // A page's look-up waits for its block's. This way it at least finds the table in the cache.
  if (thread * 32 < selection.max_pages) {
    ptx::prefetch_to_l2(selection.block_table + int64_t{sequence} * selection.max_pages +
                        thread * 32);
  }
  const int32_t length = selection.seq_lens[sequence];
#pragma unroll 1
  for (int slot = thread; slot < selection.slots(); slot += kValueThreads) {
    shared.blocks[slot] = selection.block(work.query, slot);
  }
  return int64_t{length} - (selection.queries - 1 - query);
}

__device__ inline bool is_repeat(const Shared& shared, int slot) {
  const int32_t block = shared.blocks[slot];
  bool repeat = false;
#pragma unroll 4
  for (int i = 0; i < slot; i += 4) {
    const int4 earlier = *reinterpret_cast<const int4*>(&shared.blocks[i]);
    repeat |= (earlier.x == block) | (earlier.y == block & i + 1 < slot) |
              (earlier.z == block & i + 2 < slot) | (earlier.w == block & i + 3 < slot);
  }
  return repeat;
}

// Lists the split's segments that hold a real row, leaving out blocks that an earlier slot named.
// Called by one whole warp.
__device__ inline void list_segments(const Job& job, const Work& work, Shared& shared,
                                     int64_t visible_tokens) {
  const Selection& selection = job.selection;
  const int lane = threadIdx.x % 32;
  const int sequence = job.by_queries.divide(work.query).quotient;
  const int first = (work.part * job.cluster + work.rank) * job.split_segments;
  int listed = 0;
#pragma unroll 1
  for (int done = 0; done < job.split_segments; done += 32) {
    const auto [slot, segment] = job.by_block_segments.divide(first + done + lane);
    const bool mine = done + lane < job.split_segments && slot < selection.slots();
    const int64_t block = mine ? shared.blocks[slot] : -1;
    const int64_t position = block * selection.block_len + segment * job.segment_rows;
    int32_t start = -1;
    if (block >= 0 && position < visible_tokens) {
      const auto [entry, offset] = job.by_page_size.divide(position);
      start = selection.cache_row(sequence, entry, offset);
      if (is_repeat(shared, slot)) start = -1;
    }
    const uint32_t found = __ballot_sync(~0u, start >= 0);
    if (start >= 0) {
      const int index = listed + __popc(found & ((1u << lane) - 1));
      shared.segment_start[index] = start;
      shared.segment_length[index] = min(visible_tokens - position, int64_t{job.segment_rows});
    }
    listed += __popc(found);
  }
  if (lane == 0) shared.segments = listed;
  ptx::fence_async();  // The first tile replaces `blocks`.
  __syncwarp();
}

__device__ inline int tile_count(const Job& job, const Shared& shared) {
  return (shared.segments * job.segment_rows + kTileRows - 1) / kTileRows;
}

// Starts the copies of a tile, if there is such a tile. Called by one thread.
__device__ inline void request_tile(const Job& job, const Maps& maps, int kv_head, Shared& shared,
                                    int tile, int stage) {
  const int rows = job.segment_rows;
  const int tile_segments = kTileRows >> (__ffs(rows) - 1);
  const int first = tile * tile_segments;
  const int count = min(tile_segments, shared.segments - first);
  if (count <= 0) return;
  const uint32_t to = ptx::address(shared.tiles[stage]);
  uint64_t real = 0;
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const int band = static_cast<uint32_t>(shared.segment_start[first + i]) / kAtomRows;
    ptx::copy_box(to + i * rows * (kBandBytes / kAtomRows), maps.latent, kv_head * kLatentAtoms,
                  band, shared.loaded[stage]);
    ptx::copy_box(to + kRopeOffset + i * rows * kAtomRowBytes, maps.rope, kv_head, band,
                  shared.loaded[stage]);
    real |= ~0ull >> (64 - shared.segment_length[first + i]) << (i * rows);
  }
  shared.real_rows[stage] = real;
  ptx::arrive_expecting(shared.loaded[stage], count * rows * (kTileBytes / kTileRows));
}

constexpr int kLatentSteps = kRank / 16 - 1;

// Leaves most of the query in the score warpgroup's registers, which frees the shared memory of a
// whole stage, and the rest in `q_tail` and `q_rope`. It passes through the last stage.
__device__ inline void load_query(const Job& job, const Work& work, Shared& shared,
                                  uint32_t (&latent)[kLatentSteps][4]) {
  const uint32_t staging = ptx::address(shared.tiles[kStages - 1]);
  const int piece = threadIdx.x % 8;
#pragma unroll 1
  for (int row = threadIdx.x / 8; row < kHeads; row += kWarpgroup / 8) {
    const bool real = row < work.heads;
    const uint16_t* from =
        job.q + (work.first_row + (real ? row : 0)) * (kRank + kRope) + piece * 8;
#pragma unroll
    for (int atom = 0; atom < kLatentAtoms; ++atom) {
      uint32_t to = staging + swizzled(row, piece, kBandBytes) + atom * kAtomBytes;
      if (atom == kLatentAtoms - 1 && piece >= 6) to = ptx::address(&shared.q_tail[piece % 2][row]);
      ptx::copy_16(to, from + atom * kAtomColumns, real);
    }
    ptx::copy_16(ptx::address(shared.q_rope) + swizzled(row, piece, kAtomBytes), from + kRank, real);
  }
  ptx::wait_for_copies();
  ptx::sync<kScoreGroup, kWarpgroup>();
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 16, half = threadIdx.x % 32 / 16;
#pragma unroll
  for (int step = 0; step < kLatentSteps; ++step) {
    ptx::load_matrices(latent[step], staging + swizzled(row, step % 4 * 2 + half, kBandBytes) +
                                         step / 4 * kAtomBytes);
  }
  ptx::fence_async();
}

// A hole's weight is zero, but what the copy engine left in its row may be NaN.
__device__ inline void zero_holes(uint8_t* tile, uint64_t real_rows) {
#pragma unroll 1
  for (int row = threadIdx.x / 8; row < kTileRows; row += kWarpgroup / 8) {
    if (real_rows >> row & 1) continue;
    uint8_t* first = tile + swizzled(row, threadIdx.x % 8, kBandBytes);
#pragma unroll
    for (int atom = 0; atom < kLatentAtoms; ++atom) {
      *reinterpret_cast<uint4*>(first + atom * kAtomBytes) = uint4{};
    }
  }
}

}  // namespace moekit::sparse_kv
