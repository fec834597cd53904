// Tiles of 128 slots, for calls whose time is that of the products.
//
// A block has one tile, and a strip for each warp. Weights and records pass through a ring of
// stages in shared memory, a step at a time.
#pragma once

#include <algorithm>

#include "kernels/gpu_experts/cuda/tiled.cuh"

namespace moekit::gpu_experts::wide {

constexpr int kWarps = 8, kTokens = 128;
// A tile that is not full multiplies a multiple of this many tokens.
constexpr int kTokenUnit = 32;

// Where the parts of a stage lie in shared memory.
template <typename F>
struct Stage {
  static constexpr bool kGrouped = F::kRounding == Rounding::kGroups;
  static constexpr int kLines = F::kLoads * kPieceBytes;
  static constexpr int kHead = kHeadAndExtras<F>;
  static constexpr int kRun = kTokens * kRunBytes;

  static constexpr int kValues = kWarps * kLines;
  static constexpr int kGroups = kValues + F::kValueBytes * kRun;
  static constexpr int kHeads = kGroups + (kGrouped ? kTokens * 16 : 0);
  static constexpr int kBytes = kHeads + kWarps * kHead;
  static constexpr int kCount = std::min(4, 97 * 1024 / kBytes);
};

struct Wide : Tiled {
  Routing routing;
};

// The tiles are numbered by expert, and each warp works that out for itself.
__device__ __forceinline__ TileHead list_slots(const Routing& routing, int tile, int* slots) {
  for (int first = 0; first < routing.experts; first += kWarp) {
    const int expert = min(first + int(threadIdx.x % kWarp), routing.experts);
    const int begin = routing.offsets[expert];
    const int end = routing.offsets[min(expert + 1, routing.experts)];
    const int tiles = ceil_div(end - begin, kTokens), through = inclusive_scan(tiles);
    if (const uint32_t later = __ballot_sync(kAllLanes, tile < through)) {
      const int owner = __ffs(later) - 1;
      const int row = __shfl_sync(kAllLanes, begin + (tile - through + tiles) * kTokens, owner);
      const int count = min(kTokens, __shfl_sync(kAllLanes, end, owner) - row);
      if (threadIdx.x < count) slots[threadIdx.x] = routing.order[row + threadIdx.x];
      __syncthreads();
      return {first + owner, count};
    }
    tile -= __shfl_sync(kAllLanes, through, kWarp - 1);
  }
  return {};
}

template <typename F>
struct TileProduct {
  using S = Stage<F>;
  using Sums = typename F::Sum[kTokens / kMmaTokens][8];
  // Four threads copy a token, and each has a part in this many.
  static constexpr int kPassTokens = kWarps * kWarp / 4, kPasses = kTokens / kPassTokens;

  const Tiled& p;
  const Codebook& book;
  const uint8_t* ring;
  RowTrailer* trailers;
  const int* slots;
  TileHead tile;
  int strip;
  const int lane = threadIdx.x % kWarp, quad = lane / 4, part = lane % 4;
  const int own_lines = threadIdx.x / kWarp * S::kLines;
  const int own_heads = S::kHeads + threadIdx.x / kWarp * S::kHead;
  // Neighbouring lanes copy neighbouring bytes, whichever lanes will use them.
  const int copy_quad = F::kByRows ? quad : lane % kQuads;
  const int copy_part = F::kByRows ? part : lane / kQuads;
  const int real_strip = min(strip, p.m.strips - 1);
  const Cursor<F> cursor{p.m, tile.expert, real_strip, copy_quad, copy_part};
  const int head_byte = F::kByRows ? 0 : lane * 16;
  const bool is_extra = F::kHasExtras && head_byte >= F::kHeadBytes;
  const uint8_t* head =
      pinned((is_extra ? cursor.extras(p.m, 0) : cursor.head(0)) + head_byte % 128);
  const uint8_t* records[kPasses];

  // Each of these starts the copies for a step, to the stage at an offset.
  __device__ __forceinline__ void copy_weights(uint32_t step, int stage) const {
    const uint32_t to = ptx::shared_address(ring) + stage;
    const bool is_real = step < p.m.steps;
#pragma unroll
    for (int i = 0; i < F::kLoads; ++i) {
      copy_16_if<!F::kByRows>(
          is_real && cursor.has_piece(i),
          to + own_lines + piece_place<F>(copy_quad, copy_part) + i * kPieceBytes,
          cursor.piece(step, i));
    }
    if constexpr (F::kByRows) {
      copy_4_if(is_real && part == 0, to + own_heads + lane, head + step / 2 * sizeof(float));
    } else if constexpr (S::kHead > 0) {
      const uint32_t index = step >> (is_extra ? p.m.extras_shift : 0);
      const uint32_t stride = is_extra ? p.m.extras_stride : F::kHeadBytes;
      copy_16_if<true>(is_real && head_byte < S::kHead, to + own_heads + head_byte,
                       head + uint64_t{index} * stride);
    }
  }

  __device__ __forceinline__ void copy_tokens(uint32_t step, int stage) const {
    const uint32_t to = ptx::shared_address(ring) + stage;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = pass * kPassTokens + threadIdx.x / 4;
      const bool is_real = token < tile.count && step < p.m.steps;
      const uint8_t* values = records[pass] + uint64_t{step} * (F::kValueBytes * kRunBytes);
#pragma unroll
      for (int run = 0; run < F::kValueBytes; ++run) {
        copy_16_if(is_real, to + S::kValues + run * S::kRun + token * kRunBytes + part * 16,
                   values + run * kRunBytes);
      }
      if constexpr (S::kGrouped) {
        copy_16_if(is_real && part == 0, to + S::kGroups + token * 16,
                   records[pass] + (p.m.depth + step * 16));
      }
    }
  }

  // The columns past the count multiply whatever is in the ring, and are never stored.
  __device__ __forceinline__ void multiply(const uint8_t* stage, Sums& sums) const {
    WeightStep<F> bytes;
    const uint8_t* lines = stage + own_lines + piece_place<F>(quad, part);
#pragma unroll
    for (int i = 0; i < F::kLoads; ++i) bytes.pieces[i] = read<uint4>(lines + i * kPieceBytes);
    const uint8_t* heads = stage + own_heads + (F::kByRows ? quad * 4 : 0);
    bytes.head = F::read_head(heads, heads + F::kHeadBytes, quad, part);
    const auto weights = F::decode(bytes, p.m, book, quad);
#pragma unroll
    for (int first = 0; first < kTokens; first += kMmaTokens) {
      if (first > 0 && first % kTokenUnit == 0 && first >= tile.count) break;
      TokenStep<F> token;
#pragma unroll
      for (int run = 0; run < F::kValueBytes; ++run) {
        token.values[run] =
            read<uint4>(stage + S::kValues + run * S::kRun + first * kRunBytes + lane * 16);
      }
#pragma unroll
      for (int i = 0; i < 2 * S::kGrouped; ++i) {
        token.groups[i] = read<float4>(stage + S::kGroups + (first + 2 * part + i) * 16);
      }
      F::multiply(weights, token, sums[first / kMmaTokens]);
    }
  }

  __device__ __forceinline__ void run() {
    constexpr int kAhead = S::kCount - 1;
    // The first weights travel while the previous kernel is still making the records.
#pragma unroll 1
    for (int step = 0; step < kAhead; ++step) copy_weights(step, step * S::kBytes);
    const float4 row_scales = row_scales_of<F>(p.m, tile.expert, real_strip);
    wait_for_previous_kernel();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = pass * kPassTokens + threadIdx.x / 4;
      const int64_t record = slots[min(token, tile.count - 1)] / p.slots_per_record;
      records[pass] = pinned(p.records + record * record_bytes<F>(p.m.depth) + part * 16);
      copy_8_if(!S::kGrouped && part == 0, ptx::shared_address(trailers + token),
                records[pass] + p.m.depth * F::kValueBytes);
    }
#pragma unroll 1
    for (int step = 0; step < kAhead; ++step) {
      copy_tokens(step, step * S::kBytes);
      commit_copies();
    }

    Sums sums = {};
    int stage = 0, free_stage = kAhead * S::kBytes;
#pragma unroll 1
    for (int step = 0; step < p.m.steps; ++step) {
      wait_for_commits<kAhead - 1>();
      __syncthreads();
      copy_weights(step + kAhead, free_stage);
      copy_tokens(step + kAhead, free_stage);
      commit_copies();
      multiply(ring + stage, sums);
      free_stage = stage;
      stage = stage == kAhead * S::kBytes ? 0 : stage + S::kBytes;
    }
    if (strip >= p.m.strips) return;
    store_strip<F>(p, tile, strip, sums, row_scales,
                   [&](int token) { return Member{slots[token], trailers[token]}; });
  }
};

template <typename F>
__global__ void __launch_bounds__(kWarps* kWarp, 1) wide_kernel(const __grid_constant__ Wide p) {
  extern __shared__ __align__(128) uint8_t ring[];
  __shared__ Codebook book;
  __shared__ int slots[kTokens];
  __shared__ RowTrailer trailers[kTokens];
  allow_next_kernel();
  const int blocks = ceil_div(p.m.strips, kWarps);
  const TileHead tile = list_slots(p.routing, blockIdx.x / blocks, slots);
  if (tile.count == 0) return end_after_previous_kernel();
  if constexpr (std::is_same_v<F, Int4>) copy_codebook(book);
  const int strip = blockIdx.x % blocks * kWarps + threadIdx.x / kWarp;
  TileProduct<F>{p, book, ring, trailers, slots, tile, strip}.run();
}

template <typename F>
void launch(const Tiled& call, cudaStream_t stream) {
  // Each expert may end with a tile that is not full.
  const int64_t tiles = std::min(call.slots, call.experts + call.slots / kTokens);
  launch_early(wide_kernel<F>, tiles * ceil_div(call.m.strips, kWarps), kWarps * kWarp,
               Stage<F>::kCount * Stage<F>::kBytes, stream,
               Wide{call, Routing(call.table, call.slots, call.experts)});
}

}  // namespace moekit::gpu_experts::wide
