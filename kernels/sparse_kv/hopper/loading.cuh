// Finds a split's rows in the paged cache, and brings them and the query into shared memory.
#pragma once

#include "kernels/sparse_kv/hopper/layout.cuh"
#include "kernels/sparse_kv/hopper/ptx.cuh"

namespace moekit::sparse_kv {

// Lists the split's segments that hold a real row, leaving out blocks that an earlier slot named.
// Called by both value warpgroups. Returns how many there are.
__device__ inline int list_segments(const Problem& problem, const Work& work, Shared& shared,
                                    int thread) {
  const Selection& selection = problem.selection;
  const int64_t sequence = work.query / selection.queries;
  // The page's look-up waits for the block's. This way it at least finds the table in the cache.
  if (thread * 32 < selection.max_pages) {
    ptx::prefetch_to_l2(selection.block_table + sequence * selection.max_pages + thread * 32);
  }
  const int32_t length = selection.seq_lens[sequence];
  for (int slot = thread; slot < selection.slots(); slot += kValueThreads) {
    shared.blocks[slot] = selection.block(work.query, slot);
  }
  const int later_queries = selection.queries - 1 - work.query % selection.queries;
  const int block_segments = selection.block_len / problem.segment_rows;
  const int segment = work.split * problem.split_segments + thread;
  const int slot = segment / block_segments;
  const int offset = segment % block_segments * problem.segment_rows;
  ptx::sync<kValueGroups, kValueThreads>();

  int32_t start = -1;
  int64_t rows = 0;
  if (thread < problem.split_segments && slot < selection.slots()) {
    const int32_t block = shared.blocks[slot];
    const int64_t position = int64_t{block} * selection.block_len + offset;
    rows = int64_t{length} - later_queries - position;
    if (block >= 0 && rows > 0) {
      bool repeated = false;
#pragma unroll 8
      for (int earlier = 0; earlier < slot; ++earlier) repeated |= shared.blocks[earlier] == block;
      if (!repeated) start = selection.cache_row(sequence, static_cast<int32_t>(position));
    }
  }

  const int warp = thread / 32, lane = thread % 32;
  const uint32_t found = __ballot_sync(~0u, start >= 0);
  if (lane == 0) shared.found_by_warp[warp] = __popc(found);
  ptx::fence_async();  // The first tile replaces `blocks`.
  ptx::sync<kValueGroups, kValueThreads>();
  int index = __popc(found & ((1u << lane) - 1)), total = 0;
#pragma unroll
  for (int other = 0; other < kValueThreads / 32; ++other) {
    if (other < warp) index += shared.found_by_warp[other];
    total += shared.found_by_warp[other];
  }
  if (start >= 0) {
    shared.segment_start[index] = start;
    shared.segment_length[index] = min(rows, int64_t{problem.segment_rows});
  }
  if (thread == 0) shared.segments = total;
  ptx::sync<kValueGroups, kValueThreads>();
  return total;
}

__device__ inline int tile_count(const Problem& problem, int segments) {
  return (segments * problem.segment_rows + kTileRows - 1) / kTileRows;
}

// Starts the copies of a tile, if there is such a tile. Called by one whole warp.
__device__ inline void request_tile(const Problem& problem, const Maps& maps, int kv_head,
                                    Shared& shared, int tile, int stage) {
  const int rows = problem.segment_rows;
  const int tile_segments = kTileRows >> (__ffs(rows) - 1);
  const int first = tile * tile_segments;
  const int count = min(tile_segments, shared.segments - first);
  if (count <= 0) return;
  const int lane = threadIdx.x % 32;
  if (lane == 0) {
    uint64_t real = 0;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      real |= ~0ull >> (64 - shared.segment_length[first + i]) << (i * rows);
    }
    shared.real_rows[stage] = real;
    ptx::arrive_expecting(shared.loaded[stage], count * rows * kPanels * kPanelRowBytes);
  }
  __syncwarp();
#pragma unroll 1
  for (int box = lane; box < count * kPanels; box += 32) {
    const int segment = box / kPanels, panel = box % kPanels;
    const bool is_rope = panel == kLatentPanels;
    ptx::copy_box(
        ptx::address(shared.tiles[stage]) + panel * kPanelBytes + segment * rows * kPanelRowBytes,
        is_rope ? &maps.rope : &maps.latent,
        is_rope ? kv_head * kRope : kv_head * kRank + panel * kPanelColumns,
        shared.segment_start[first + segment], shared.loaded[stage]);
  }
  __syncwarp();
}

constexpr int kLatentSteps = kRank / 16 - 1;

// Leaves most of the query in the score warpgroup's registers, which frees the shared memory of a
// whole stage, and the rest in `q_tail` and `q_rope`. It passes through the last stage.
__device__ inline void load_query(const Problem& problem, const Work& work, Shared& shared,
                                  uint32_t (&latent)[kLatentSteps][4]) {
  const uint32_t staging = ptx::address(shared.tiles[kStages - 1]);
  const int piece = threadIdx.x % 8;
#pragma unroll
  for (int pass = 0; pass < kHeads * 8 / kWarpgroup; ++pass) {
    const int row = pass * (kWarpgroup / 8) + threadIdx.x / 8;
    const bool real = row < work.heads;
    const uint16_t* from =
        problem.q + (work.first_row + (real ? row : 0)) * (kRank + kRope) + piece * 8;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      uint32_t to = swizzled(row, piece) + (panel < kLatentPanels ? staging + panel * kPanelBytes
                                                                  : ptx::address(shared.q_rope));
      if (panel == kLatentPanels - 1 && piece >= 6)
        to = ptx::address(&shared.q_tail[piece % 2][row]);
      ptx::copy_16(to, from + panel * kPanelColumns, real);
    }
  }
  ptx::wait_for_copies();
  ptx::sync<kScoreGroup, kWarpgroup>();
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 16, half = threadIdx.x % 32 / 16;
#pragma unroll
  for (int step = 0; step < kLatentSteps; ++step) {
    ptx::load_matrices(latent[step],
                       staging + step / 4 * kPanelBytes + swizzled(row, step % 4 * 2 + half));
  }
  ptx::fence_async();
}

// A hole's weight is zero, but what the copy engine left in its row may be NaN.
__device__ inline void zero_holes(uint8_t* tile, uint64_t real_rows) {
#pragma unroll 1
  for (int row = threadIdx.x / 8; row < kTileRows; row += kWarpgroup / 8) {
    if (real_rows >> row & 1) continue;
#pragma unroll
    for (int panel = 0; panel < kLatentPanels; ++panel) {
      reinterpret_cast<uint4*>(tile + panel * kPanelBytes + row * kPanelRowBytes)[threadIdx.x % 8] =
          uint4{};
    }
  }
}

}  // namespace moekit::sparse_kv
