// Tiles of up to 32 slots, for calls whose time is that of reading the weights.
//
// The blocks are persistent. In each, one warp claims pieces of work, which are a tile and four
// strips, and copies their weights and records to a ring of stages. It runs ahead across the ends
// of pieces, so the copies never pause. Each other warp multiplies one strip.
#pragma once

#include <algorithm>
#include <cstddef>

#include "kernels/gpu_experts/cuda/tiled.cuh"

namespace moekit::gpu_experts::narrow {

constexpr int kStrips = 4, kThreads = (kStrips + 1) * kWarp;
constexpr int kTokenGroups = kNarrowSlots / kMmaTokens;
constexpr int kSteps = 2;  // In a stage.
// More copies in flight only delay the claims and the counters.
constexpr int kStages = 3;
// About what memory delivers while the tokens are rounded, and the most that one block asks for.
constexpr int kPrefetchKb = 12 * 1024, kMaxBlockPrefetchKb = 128;

// The blocks whose registers fit in a multiprocessor.
template <typename F>
constexpr int kBlocks = F::kLoads == 4 || F::kHasExtras ? 3 : 4;

// A stage has each strip's lines, each strip's heads, and then the records of each 8 tokens.
template <typename F>
struct Stage {
  static constexpr bool kGrouped = F::kRounding == Rounding::kGroups;
  static constexpr int kStepLines = F::kLoads * kPieceBytes, kLines = kSteps * kStepLines;
  // fp8's steps share their scales.
  static constexpr int kHead = kHeadAndExtras<F>, kStripHeads = F::kByRows ? kHead : kSteps * kHead;
  static constexpr int kHeads = kStrips * kLines, kRecords = kHeads + kStrips * kStripHeads;
  // The values of 8 tokens are followed by any scales.
  static constexpr int kValues = kSteps * F::kValueBytes * kPieceBytes;
  static constexpr int kStepScales = kGrouped ? kMmaTokens * 16 : 0;
  static constexpr int kGroupBytes = kValues + kSteps * kStepScales;
  static constexpr int kBytes = kRecords + kTokenGroups * kGroupBytes;

  // Of a lane's first piece in its strip's lines. Two steps of an fp8 row stay side by side.
  static __device__ int piece(int step, int quad, int part) {
    if constexpr (!F::kByRows) return step * kStepLines + piece_place<F>(quad, part);
    return quad / 4 * kStepLines + quad % 4 * 128 + (step ^ quad % 2) * 64 + part * 16;
  }
};

struct Narrow : Tiled {
  Schedule schedule;
  int pieces;          // Of each tile.
  int block_prefetch;  // In bytes.
};

// As one lane has it. A tile with no slots means that no work is left.
struct Work {
  TileHead tile;
  int first_strip, slot;
};

// The loading warp puts a piece's work here before it hands over the piece's first stage.
struct Mailbox {
  TileHead tile;
  int first_strip, slots[kNarrowSlots];
};

// The mbarriers of the stages, and one that says that the mailbox has been read.
struct Barriers {
  uint64_t full[kStages], empty[kStages], read;
};

template <typename F>
struct Ring : ptx::Ring<kStages> {
  uint8_t* data;
  uint32_t barriers;

  __device__ uint8_t* start(int later = 0) const {
    return data + (stage + later) * Stage<F>::kBytes;
  }
  __device__ uint32_t full() const { return barriers + offsetof(Barriers, full) + stage * 8; }
  __device__ uint32_t empty() const { return barriers + offsetof(Barriers, empty) + stage * 8; }
  __device__ uint32_t read() const { return barriers + offsetof(Barriers, read); }
};

// A lane's copies for one piece of work, of the steps from `first` on. Neighbouring lanes copy
// neighbouring bytes, whichever lanes will use them.
template <typename F, bool kByRows = F::kByRows>
struct WeightCopies {
  using S = Stage<F>;
  // The lanes that copy a strip's heads.
  static constexpr int kHeadLanes = std::max(S::kStripHeads / 16, kSteps);
  static constexpr int kStepLanes = kHeadLanes / kSteps;

  const Strips& m;
  const int lane = threadIdx.x % kWarp;
  const int head_step = lane % kHeadLanes / kStepLanes, head_byte = lane % kStepLanes * 16;
  const bool is_extra = F::kHasExtras && head_byte >= F::kHeadBytes;
  const uint8_t *lines, *heads;
  int strips;

  __device__ __forceinline__ WeightCopies(const Strips& m, const Work& work) : m(m) {
    const Cursor<F> cursor(m, work.tile.expert, work.first_strip, lane % kQuads, lane / kQuads);
    lines = cursor.first, strips = m.strips - work.first_strip;
    heads = (is_extra ? cursor.extras(m, 0) : cursor.head(0)) + head_byte % 128 +
            lane / kHeadLanes * m.strip_bytes;
  }

  __device__ __forceinline__ void start(uint32_t first, uint32_t stage) const {
    const int left = m.steps - first;
    const LaneAddress to(stage + S::piece(0, lane % kQuads, lane / kQuads));
    const uint8_t* from = lines + first * S::kStepLines;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip, from += m.strip_bytes) {
#pragma unroll
      for (int i = 0; i < kSteps * F::kLoads; ++i) {
        copy_once_if(strip < strips && (i < F::kLoads || left > 1), to,
                     strip * S::kLines + i * kPieceBytes, from + i * kPieceBytes);
      }
    }
    if constexpr (S::kHead > 0) {
      const uint32_t index = (first + head_step) >> (is_extra ? m.extras_shift : 0);
      from = heads + index * (is_extra ? m.extras_stride : F::kHeadBytes);
#pragma unroll
      for (int strip = 0; strip < kStrips; strip += kWarp / kHeadLanes) {
        copy_16_if<true>(left > head_step && strip + lane / kHeadLanes < min(strips, kStrips),
                         stage + S::kHeads + strip * S::kStripHeads + lane * 16,
                         from + strip * m.strip_bytes);
      }
    }
  }
};

// A copy is 128 bytes of a row in each of four quads. fp8 has an even number of steps.
template <typename F>
struct WeightCopies<F, true> {
  using S = Stage<F>;

  const Strips& m;
  const int lane = threadIdx.x % kWarp, quad = lane / 8, step = lane / 4 % 2, part = lane % 4;
  const uint8_t *rows, *scales;
  int rows_left;

  __device__ __forceinline__ WeightCopies(const Strips& m, const Work& work) : m(m) {
    const int expert = work.tile.expert, strip = work.first_strip;
    const Cursor<F> cursor(m, expert, strip, quad, part);
    rows = cursor.piece(step, 0), rows_left = cursor.rows_left;
    scales = Cursor<F>(m, expert, strip + lane / kQuads, lane % kQuads, 0).head(0);
  }

  __device__ __forceinline__ void start(uint32_t first, uint32_t stage) const {
    const LaneAddress to(stage + S::piece(step, quad, part));
    const bool is_gated = m.parts == 2;
    const int strip_rows = is_gated ? kGateRows : kStripRows;
    const uint32_t half_rows = is_gated ? m.rows : kGateRows;
    const uint8_t* from = pinned(rows + first * kDepthStep);
#pragma unroll
    for (int j = 0; j < kStrips * kSteps * kQuadRows; ++j) {
      const int half = j / kQuadRows % 2, row = j / (2 * kQuadRows) * strip_rows + j % kQuadRows;
      copy_once_if(row + (is_gated ? 0 : half * kGateRows) < rows_left, to, j * kPieceBytes,
                   from + uint64_t{row + half * half_rows} * uint32_t(m.depth));
    }
    copy_4_if(true, stage + S::kHeads + lane * 4, scales + first / 2 * sizeof(float));
  }
};

template <typename F>
struct RecordCopies {
  using S = Stage<F>;

  const Strips& m;
  const int count, lane = threadIdx.x % kWarp, quad = lane / 4, part = lane % 4;
  const uint8_t* records[kTokenGroups];

  __device__ __forceinline__ RecordCopies(const Narrow& p, const Work& work)
      : m(p.m), count(work.tile.count) {
    const uint32_t own = uint32_t(work.slot) / p.slots_per_record;
#pragma unroll
    for (int group = 0; group < kTokenGroups; ++group) {
      const uint64_t record = __shfl_sync(kAllLanes, own, group * kMmaTokens + quad);
      records[group] = pinned(p.records + record * record_bytes<F>(m.depth) + part * 16);
    }
  }

  __device__ __forceinline__ void start(uint32_t first, uint32_t stage) const {
#pragma unroll
    for (int group = 0; group < kTokenGroups; ++group) {
      if (group * kMmaTokens >= count) break;
      const int left = group * kMmaTokens + quad < count ? m.steps - first : 0;
      const uint32_t to = stage + S::kRecords + group * S::kGroupBytes;
      const uint8_t* values = records[group] + first * (F::kValueBytes * kRunBytes);
#pragma unroll
      for (int run = 0; run < kSteps * F::kValueBytes; ++run) {
        copy_16_if(left > run / F::kValueBytes, to + run * kPieceBytes + lane * 16,
                   values + run * kRunBytes);
      }
      if constexpr (S::kGrouped) {
        copy_16_if(left > part && part < kSteps,
                   to + S::kValues + part * S::kStepScales + quad * 16,
                   records[group] + (m.depth + first * 16));
      }
    }
  }
};

// Memory would be idle while the records and the schedule are made. The first slots' experts are
// sure to be needed, so each block brings a part of one to L2.
__device__ __forceinline__ void prefetch_first_experts(const Narrow& p) {
  const int slots = min(p.slots, kNarrowSlots);
  const int expert = Ids{p.expert_ids, p.id_bytes, p.experts}[blockIdx.x % slots];
  const int64_t bytes = p.m.expert_bytes(), start = int64_t{blockIdx.x / slots} * p.block_prefetch;
  if (expert == p.experts || start >= bytes) return;
  prefetch_bytes(p.m.data + expert * bytes + start, min(bytes - start, int64_t{p.block_prefetch}));
}

template <typename F>
__device__ __forceinline__ void load(const Narrow& p, Ring<F> ring, Mailbox& mailbox) {
  const Schedule& schedule = p.schedule;
  const int lane = threadIdx.x % kWarp, stages = ceil_div(p.m.steps, kSteps);
  const auto claim = [&] { return lane == 0 ? atomicAdd(schedule.claims + !p.is_first, 1) : 0; };
  const auto look_up = [&](uint32_t piece) {
    const int tile = piece / p.pieces;
    Work work{{}, int(piece - tile * p.pieces) * kStrips, 0};
    if (tile < schedule.tiles) {
      work.tile = schedule.heads[tile];
      work.slot = schedule.members[tile * kNarrowSlots + lane];
    }
    return work;
  };
  int mail_phase = 0;
  const auto announce = [&](const Work& work) {
    wait_for_phase(ring.read(), mail_phase ^= 1);
    if (lane == 0) mailbox.tile = work.tile, mailbox.first_strip = work.first_strip;
    mailbox.slots[lane] = work.slot;
    __syncwarp();
  };
  const auto hand_over = [&] {
    ptx::arrive_after_copies(ring.full());
    if (lane == 0) ptx::arrive(ring.full());
    ring.advance();
  };

  // The blocks of gate and up start together, so they need not claim their first pieces. Those of
  // down start one by one, and the earliest should have the pieces whose records are ready first.
  const int unclaimed = p.is_first ? gridDim.x : 0;
  Work work = look_up(p.is_first ? blockIdx.x : uniform(claim()));
  // Before its first records are ready, a block of down can fill the ring with weights.
  int early = p.is_first ? 0 : min(stages, kStages);
  for (; work.tile.count > 0; early = 0) {
    const WeightCopies<F> weights(p.m, work);
#pragma unroll 1
    for (int i = 0; i < early; ++i) weights.start(i * kSteps, ptx::shared_address(ring.start(i)));
    if (!p.is_first) {
      if (lane < work.tile.count) wait_for_count(schedule.progress + work.slot, p.ready);
      __syncwarp();
    }
    const RecordCopies<F> records(p, work);
    int next = 0;
#pragma unroll 1
    for (int i = 0; i < stages; ++i) {
      // A later claim would leave the ring empty, and an earlier one would share the work unevenly.
      if (i == max(stages - 3, 0)) next = claim();
      wait_for_phase(ring.empty(), ring.phase ^ 1);
      const uint32_t stage = ptx::shared_address(ring.start());
      if (i >= early) weights.start(i * kSteps, stage);
      records.start(i * kSteps, stage);
      if (i == 0) announce(work);
      hand_over();
      if (i == max(stages - 2, 0)) work = look_up(uniform(next) + unclaimed);
    }
  }
  wait_for_phase(ring.empty(), ring.phase ^ 1);
  announce(work);
  hand_over();
  ptx::wait_for_copies();
}

template <typename F>
__device__ __forceinline__ void multiply(const Narrow& p, Ring<F> ring, const Mailbox& mailbox,
                                         const Codebook& book) {
  using S = Stage<F>;
  const int warp = uniform(threadIdx.x / kWarp), lane = threadIdx.x % kWarp;
  const int quad = lane / 4, part = lane % 4;
  while (true) {
    wait_for_phase(ring.full(), ring.phase);
    const TileHead tile{uniform(mailbox.tile.expert), uniform(mailbox.tile.count)};
    if (tile.count == 0) return;
    const int strip = mailbox.first_strip + warp;
    Member own{mailbox.slots[lane]};
    ptx::arrive(ring.read());
    if (!S::kGrouped && lane < tile.count) {
      const uint64_t record = uint32_t(own.slot) / p.slots_per_record;
      const uint2 bits = __ldcg(reinterpret_cast<const uint2*>(
          p.records + record * record_bytes<F>(p.m.depth) + p.m.depth * F::kValueBytes));
      own.trailer = {__uint_as_float(bits.x), int(bits.y)};
    }
    const float4 row_scales = row_scales_of<F>(p.m, tile.expert, min(strip, p.m.strips - 1));

    // Whatever is in the ring stands for the tokens past the count, and the strips past the last.
    typename F::Sum sums[kTokenGroups][8] = {};
#pragma unroll 1
    for (int left = p.m.steps;;) {
      const uint8_t* stage = ring.start();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (!F::kByRows && step > 0 && left <= step) break;
        WeightStep<F> bytes;
        const uint8_t* lines = stage + warp * S::kLines + S::piece(step, quad, part);
#pragma unroll
        for (int i = 0; i < F::kLoads; ++i) bytes.pieces[i] = read<uint4>(lines + i * kPieceBytes);
        const uint8_t* head =
            stage + S::kHeads + warp * S::kStripHeads + (F::kByRows ? quad * 4 : step * S::kHead);
        bytes.head = F::read_head(head, head + F::kHeadBytes, quad, part);
        const auto weights = F::decode(bytes, p.m, book, quad);
#pragma unroll
        for (int group = 0; group < kTokenGroups; ++group) {
          if (group > 0 && group * kMmaTokens >= tile.count) break;
          const uint8_t* records = stage + S::kRecords + group * S::kGroupBytes;
          TokenStep<F> token;
#pragma unroll
          for (int run = 0; run < F::kValueBytes; ++run) {
            token.values[run] =
                read<uint4>(records + (step * F::kValueBytes + run) * kPieceBytes + lane * 16);
          }
#pragma unroll
          for (int i = 0; i < 2 * S::kGrouped; ++i) {
            token.groups[i] =
                read<float4>(records + S::kValues + step * S::kStepScales + (2 * part + i) * 16);
          }
          F::multiply(weights, token, sums[group]);
        }
      }
      __syncwarp();
      if (lane == 0) ptx::arrive(ring.empty());
      ring.advance();
      if ((left -= kSteps) <= 0) break;
      wait_for_phase(ring.full(), ring.phase);
    }
    if (strip >= p.m.strips) continue;

    store_strip<F>(p, tile, strip, sums, row_scales, [&](int token) {
      const auto of = [&](auto value) { return __shfl_sync(kAllLanes, value, token); };
      if constexpr (S::kGrouped) return Member{of(own.slot)};
      return Member{of(own.slot), {of(own.trailer.scale), of(own.trailer.excess)}};
    });
    if (p.is_first) {
      __syncwarp();
      if (lane < tile.count) count_up(p.schedule.progress + own.slot);
    }
  }
}

template <typename F>
__global__ void __launch_bounds__(kThreads, kBlocks<F>)
    narrow_kernel(const __grid_constant__ Narrow p) {
  extern __shared__ __align__(128) uint8_t stages[];
  __shared__ Codebook book;
  __shared__ Mailbox mailbox;
  __shared__ Barriers barriers;
  const bool is_loader = uniform(threadIdx.x / kWarp) == kStrips;
  if constexpr (std::is_same_v<F, Int4>) copy_codebook(book);
  if (threadIdx.x < kStages) {
    // Each lane of the loading warp arrives after its copies, and one also after the mailbox.
    ptx::init_barrier(ptx::shared_address(barriers.full + threadIdx.x), kWarp + 1);
    ptx::init_barrier(ptx::shared_address(barriers.empty + threadIdx.x), kStrips);
  }
  if (threadIdx.x == 0) ptx::init_barrier(ptx::shared_address(&barriers.read), kStrips * kWarp);
  ptx::wait_for_copies();
  __syncthreads();
  if (p.is_first && threadIdx.x == 0) prefetch_first_experts(p);
  // The later kernels read the schedule at once, so they are held back until it is complete.
  if (p.is_first) wait_for_previous_kernel();
  allow_next_kernel();
  // The shuffle keeps the address in a register. It is slow to work out again.
  const Ring<F> ring{{}, stages, uint32_t(uniform(ptx::shared_address(&barriers)))};
  if (is_loader) return load(p, ring, mailbox);
  multiply(p, ring, mailbox, book);
  end_after_previous_kernel();
}

template <typename F>
void launch(const Tiled& call, int device, cudaStream_t stream) {
  // Beside the ring, a block has under 1 KB of static arrays, and CUDA takes 1 KB.
  constexpr int kRingBytes = kStages * Stage<F>::kBytes, kBytes = kRingBytes + 2048;
  int processors, shared_bytes;
  check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
  check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device));
  const Schedule schedule(call.table, call.slots, call.experts);
  const int pieces = ceil_div(call.m.strips, kStrips);
  const int room = processors * std::min(kBlocks<F>, shared_bytes / kBytes);
  const int blocks = std::min<int64_t>(int64_t{schedule.tiles} * pieces, room);
  launch_early(narrow_kernel<F>, blocks, kThreads, kRingBytes, stream,
               Narrow{call, schedule, pieces,
                      std::clamp(kPrefetchKb / blocks, 1, kMaxBlockPrefetchKb) * 1024});
}

}  // namespace moekit::gpu_experts::narrow
