// The producers' side of the packed GEMM: claims tiles and fills the ring of stages.
#pragma once

#include "kernels/gpu_experts/cuda/hopper_tiles.cuh"

namespace moekit::gpu_experts::strips {

// An expert's tiles share its tokens evenly, since a narrow tile decodes as much as a wide one.
__device__ __forceinline__ Work work_of(const Tile& tile) {
  const unsigned tiles = ceil_div(tile.count, kTileTokens), index = tile.m / kTileTokens;
  const unsigned units = ceil_div(tile.count, kTokenStep), each = units / tiles;
  const unsigned longer = units - each * tiles;
  const int first = (index * each + min(index, longer)) * kTokenStep;
  const int tokens = min(int(each + (index < longer)) * kTokenStep, tile.count - first);
  return {tile.expert, tile.start + first, tokens, tile.n * kTileStrips};
}

// TMA brings the lines, and tokens that are sorted. It cannot gather the others, so thread t copies
// piece t % 8 of tokens t / 8, t / 8 + 16 and so on. It also copies one piece of the heads. Rows
// past the last token may hold anything, since nobody stores their sums.
template <typename Codec>
__device__ __forceinline__ void produce(const Problem& problem, Shared<Codec>& shared) {
  constexpr int kCopies = kTileTokens / 16, kHeadPieces = Codec::kHeadBytes / 16;
  const Operands& operands = problem.operands;
  const int thread = threadIdx.x, warp = uniform(thread / kWarp), steps = problem.steps;
  const int row_bytes = 2 * operands.left_columns;
  gemm::TileFinder<Left::kTokens, kTileTokens> finder(operands);
  const int total = finder.total();
  ptx::Ring<Codec::kStages> ring;
  ptx::Ring<Shared<Codec>::kTurns> turn;
  for (int number = blockIdx.x, parity = 0; number < total; turn.advance(), parity ^= 1) {
    const Tile tile = finder.find(number);
    const Work work = work_of(tile);
    const auto source = [&](int index) {
      const int row = work.first_row + min(index, work.tokens - 1);
      return problem.sources ? problem.sources[row] : row;
    };
    int tokens[kCopies], scaled[2];
#pragma unroll
    for (int i = 0; i < kCopies; ++i) tokens[i] = source(thread / 8 + 16 * i);
    if constexpr (kIsInteger<Codec>) scaled[0] = source(thread), scaled[1] = source(thread + 128);
    const int gathered = problem.sources ? work.tokens : 0;
    const int boxes = problem.sources ? 0 : ceil_div(work.tokens, kBoxTokens);
    unsigned claim = 0;
    for (int step = 0; step < steps; ++step, ring.advance()) {
      // Each tile claims once, so the last claim wraps the counter to zero for the next kernel.
      if (thread == 0 && step == max(steps - 2, 0)) {
        claim = atomicInc(reinterpret_cast<unsigned*>(operands.routing.next_tile), total - 1);
      }
      const uint32_t full = ptx::shared_address(&shared.full[ring.stage]);
      ptx::wait(shared.empty[ring.stage], ring.phase ^ 1);
      if (warp == 0 && ptx::elect()) {
        if (step == 0) shared.work[turn.stage] = work;
        ptx::arrive_expecting(full, sizeof shared.lines[0] + boxes * kBoxTokens * kBoxRowBytes);
        const uint32_t lines = ptx::shared_address(shared.lines[ring.stage]);
        const int4 at = int4{0, step * Codec::kLines, work.first_strip, work.expert};
        if (tile.count <= operands.read_once_rows) {
          ptx::load_box_once(lines, operands.right, at, full);
        } else {
          ptx::load_box(lines, operands.right, at, full);
        }
      }
      if (warp > 0 && ptx::elect()) {
#pragma unroll 1
        for (int box = warp - 1; box < boxes; box += 3) {
          ptx::load_box(
              ptx::shared_address(shared.tokens[ring.stage]) + box * kBoxTokens * kBoxRowBytes,
              operands.left, InStack{step * kTileK, work.first_row + box * kBoxTokens, 0}, full);
        }
      }
      __syncwarp();
      if constexpr (kHeadPieces > 0) {
        const int strip = work.first_strip + thread / kHeadPieces;
        const HeadSource head = Codec::head_source(problem.matrix, thread % kHeadPieces);
        const uint8_t* from =
            problem.matrix.strip(work.expert, min(strip, problem.matrix.strips - 1));
        if (thread < kTileStrips * kHeadPieces) {
          ptx::copy_16<true>(ptx::shared_address(shared.heads[ring.stage]) + 16 * thread,
                             from + head.offset + (step >> head.shift) * head.stride,
                             strip < problem.matrix.strips);
        }
      }
      const int column = step * kBoxRowBytes + thread % 8 * 16;
      const char* from = static_cast<const char*>(operands.by_token) + column;
      const uint32_t to =
          ptx::shared_address(shared.tokens[ring.stage]) + Store::swizzled(thread / 8, thread % 8);
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        if (i % 4 == 0 && 16 * i >= gathered) break;
        ptx::copy_16_if(16 * i < gathered, to + 16 * i * kBoxRowBytes, from, tokens[i], row_bytes,
                        column < row_bytes);
      }
      if (kIsInteger<Codec> && step == 0) {
        const uint32_t scales = ptx::shared_address(shared.token_scales[turn.stage] + thread);
        ptx::copy_8(scales, problem.token_scales + scaled[0]);
        if (thread + 128 < kTileTokens)
          ptx::copy_8(scales + 1024, problem.token_scales + scaled[1]);
      }
      ptx::arrive_after_copies(full);
    }
    if (thread == 0) shared.claims[parity] = claim;
    ptx::sync_threads<kGroupThreads>(kProducersBarrier);
    number = gridDim.x + uniform(shared.claims[parity]);
  }
  const uint32_t full = ptx::shared_address(&shared.full[ring.stage]);
  ptx::wait(shared.empty[ring.stage], ring.phase ^ 1);
  if (thread == 0) {
    shared.work[turn.stage].expert = -1;
    ptx::arrive(full);
  }
  ptx::arrive(full);
  ptx::wait_for_copies();
}

}  // namespace moekit::gpu_experts::strips
