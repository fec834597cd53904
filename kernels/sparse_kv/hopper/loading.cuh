// Finds a split's rows in the paged cache, and brings them and the query into shared memory.
#pragma once

#include "kernels/sparse_kv/hopper/layout.cuh"

namespace moekit::sparse_kv {

// Writes every slot's block to `blocks`. Called by both value warpgroups. Returns how many tokens
// of its sequence the query sees.
__device__ inline int64_t list_blocks(const Job& job, const Work& work, Shared& shared,
                                      int thread) {
  const Selection& selection = job.selection;
  const auto [sequence, query] = job.by_queries.divide(work.query);
  // Pages can be looked up only once the blocks are known, so the table is prefetched meanwhile.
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
    const uint32_t found = __ballot_sync(kAllLanes, start >= 0);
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
  const uint32_t to = ptx::shared_address(shared.tiles[stage]);
  uint64_t real = 0;
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const int band = static_cast<uint32_t>(shared.segment_start[first + i]) / kAtomRows;
    ptx::load_box(to + i * rows * (kBandBytes / kAtomRows), maps.latent,
                  int4{0, 0, kv_head * kLatentAtoms, band},
                  ptx::shared_address(&shared.loaded[stage]));
    ptx::load_box(to + kRopeOffset + i * rows * kAtomRowBytes, maps.rope, int4{0, 0, kv_head, band},
                  ptx::shared_address(&shared.loaded[stage]));
    real |= ~0ull >> (64 - shared.segment_length[first + i]) << (i * rows);
  }
  shared.real_rows[stage] = real;
  ptx::arrive_expecting(shared.loaded[stage], count * rows * (kTileBytes / kTileRows));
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
    ptx::fence_barrier_init();
  }
  const int64_t visible_tokens = list_blocks(job, work, shared, thread);
  ptx::sync_threads<kValueThreads>(kValueGroups);
  if (thread < 32) list_segments(job, work, shared, visible_tokens);
#pragma unroll 1
  for (int tile = 0; tile < kStages; ++tile) {
    __syncwarp();
    if (tile == kStages - 1)
      ptx::sync_threads<kThreads>(kAllThreads);  // The query has left this stage.
    if (thread == 0) request_tile(job, maps, work.kv_head, shared, tile, tile);
  }
  __syncwarp();
}

// Called by both value warpgroups when they are done with a tile.
__device__ inline void replace_tile(const Job& job, const Maps& maps, const Work& work,
                                    Shared& shared, int tile, int stage) {
  ptx::sync_threads<kValueThreads>(kValueGroups);
  if (threadIdx.x == kWarpgroup)
    request_tile(job, maps, work.kv_head, shared, tile + kStages, stage);
  __syncwarp();
}

}  // namespace moekit::sparse_kv
