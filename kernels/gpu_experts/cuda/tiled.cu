// The product of each slot's record with its expert's matrix, for any number of tokens.
//
// A block has a tile of one expert's slots, and a strip for each warp. Weights and records pass
// through a ring of stages in shared memory. A warp decodes a step once, for all the tile's tokens.

#include <algorithm>

#include "kernels/gpu_experts/cuda/gate.cuh"
#include "kernels/gpu_experts/cuda/launch.cuh"
#include "kernels/gpu_experts/cuda/tokens.cuh"

namespace moekit::gpu_experts {
namespace {

constexpr int kMmaTokens = 8;
// As in _mma.py. Up to this many, each block can find its slots among the ids.
constexpr int kMaxUnsortedSlots = 512;

// Small blocks with many bytes in flight, for when the weights' bytes take the time.
struct Narrow {
  static constexpr int kWarps = 4, kTokens = 32, kStageSteps = 2, kTokenUnit = 8, kBlocks = 4;
};

// For when the products take the time.
struct Wide {
  static constexpr int kWarps = 8, kTokens = 128, kStageSteps = 1, kTokenUnit = 32, kBlocks = 1;
};

// Where the parts of a step lie in shared memory.
template <typename F, typename Tile>
struct StepLayout {
  static constexpr int kHead = F::kLoads * kWarp * 16;
  static constexpr int kExtras = kHead + F::kHeadBytes;
  static constexpr int kStrip = kExtras + (F::kHasExtras ? F::kHeadBytes : 0);
  static constexpr int kValues = Tile::kWarps * kStrip;
  static constexpr int kRun = Tile::kTokens * kRunBytes;
  static constexpr int kGroups = kValues + F::kValueBytes * kRun;
  static constexpr int kBytes = kGroups + (F::kRounding == Rounding::kGroups) * Tile::kTokens * 16;

  // Of a lane's first piece. The swizzle spreads both the copies and the loads over the banks.
  static __device__ int piece(int quad, int part) { return part * 128 + (quad ^ 2 * part) * 16; }
};

struct TiledCall {
  Matrix matrix;
  const uint8_t* records;  // One for each `slots_per_record` slots.
  const void* expert_ids;
  int* table;        // The sorted routing, or null.
  uint16_t* output;  // bfloat16 [slots, strips * 32 / parts]
  Activation activation;
  int is_activated, id_bytes, slots, slots_per_record, experts, tile_tokens, stages, knobs;
  float scale, gate_limit, up_limit, up_offset, gate_cap, up_cap;

  void run(int, cudaStream_t stream) const;
};

struct Tiled : TiledCall {
  Strips m;
  Gate gate;
  Routing routing;
};

// The slots that a block has listed.
struct Share {
  int expert, count;
};

// The tiles are numbered by expert, and each warp works that out for itself.
template <int kTokens>
__device__ Share list_sorted(const Routing& routing, int tile, int* slots) {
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

// `index` is an expert. With fewer slots than experts it is a slot, and an expert's first slot does
// the work of all. Their order in the list changes no result.
__device__ Share list_unsorted(Ids ids, int all_slots, int index, int* slots) {
  __shared__ int count;
  const bool by_slot = all_slots < ids.experts;
  const int expert = by_slot ? ids[index] : index;
  if (threadIdx.x == 0) count = 0;
  int id = threadIdx.x < all_slots ? ids[threadIdx.x] : -1;
  __syncthreads();
  bool is_repeat = false;
  for (int slot = threadIdx.x; slot < all_slots; slot += blockDim.x) {
    const bool is_own = id == expert;
    if (slot + blockDim.x < all_slots) id = ids[slot + blockDim.x];
    if (!is_own) continue;
    slots[atomicAdd(&count, 1)] = slot;
    is_repeat |= by_slot && slot < index;
  }
  if (__syncthreads_or(is_repeat) || expert == ids.experts) return {};
  return {expert, count};
}

// A function, because the kernel would otherwise have a copy for each 8 tokens.
__device__ __noinline__ uint2 activate_four(const Gate& form, float4 gates, float4 ups) {
  const float gate[] = {gates.x, gates.y, gates.z, gates.w};
  float up[] = {ups.x, ups.y, ups.z, ups.w};
  form.apply(gate, up);
  return {pack<nv_bfloat16>(up[0], up[1]), pack<nv_bfloat16>(up[2], up[3])};
}

// One block's work on up to `Tile::kTokens` slots.
template <typename F, typename Tile>
struct TileProduct {
  using Layout = StepLayout<F, Tile>;
  using Sums = typename F::Sum[Tile::kTokens / kMmaTokens][8];
  static constexpr bool kGrouped = F::kRounding == Rounding::kGroups;
  static constexpr int kStageBytes = Tile::kStageSteps * Layout::kBytes;
  // Four threads copy a token, and each has a part in this many.
  static constexpr int kPassTokens = Tile::kWarps * kWarp / 4, kPasses = Tile::kTokens / kPassTokens;

  const Tiled& p;
  const Codebook& book;
  const uint8_t* ring;
  float* token_scales;
  const int* slots;
  int count, expert, strip;
  const int lane = threadIdx.x % kWarp, quad = lane / 4, part = lane % 4;
  const int own_strip = threadIdx.x / kWarp * Layout::kStrip;
  // Neighbouring lanes copy neighbouring bytes, whichever lanes will use them.
  const int copy_quad = F::kByRows ? quad : lane % kQuads, copy_part = F::kByRows ? part : lane / kQuads;
  const Cursor<F> cursor{p.m, expert, min(strip, p.m.strips - 1), copy_quad, copy_part};
  const uint64_t policy = cache_policy(p.knobs & 1);
  const uint8_t* records[kPasses];

  // Each of these starts the copies for the steps from `first` on, to a stage.
  __device__ __forceinline__ void copy_weights(int first, int stage) const {
#pragma unroll
    for (int at = 0; at < Tile::kStageSteps; ++at) {
      const int step = first + at;
      const bool is_real = step < p.m.steps;
      const uint32_t to = ptx::shared_address(ring) + offset_of(stage, at) + own_strip;
#pragma unroll
      for (int i = 0; i < F::kLoads; ++i) {
        copy_16_if(is_real, to + Layout::piece(copy_quad, copy_part) + i * 512,
                   cursor.piece(step, i), policy);
      }
      if constexpr (F::kByRows) {
        copy_4_if(is_real && part == 0, to + Layout::kHead + lane, cursor.head(step));
      } else if constexpr (F::kHeadBytes > 0) {
        const bool is_extra = F::kHasExtras && lane >= 8;
        const uint8_t* from = is_extra ? cursor.extras(p.m, step) : cursor.head(step);
        copy_16_if(is_real && lane * 16 < Layout::kStrip - Layout::kHead,
                   to + Layout::kHead + lane * 16, from + lane % 8 * 16, policy);
      }
    }
  }

  __device__ __forceinline__ void copy_tokens(int first, int stage) const {
#pragma unroll
    for (int i = 0; i < Tile::kStageSteps * kPasses; ++i) {
      const int pass = i % kPasses, token = pass * kPassTokens + threadIdx.x / 4;
      const int64_t step = int64_t{first} + i / kPasses;
      const bool is_real = first + i / kPasses < p.m.steps && token < count;
      const uint32_t to = ptx::shared_address(ring) + offset_of(stage, i / kPasses);
#pragma unroll
      for (int run = 0; run < F::kValueBytes; ++run) {
        copy_16_if(is_real, to + Layout::kValues + run * Layout::kRun + token * kRunBytes + part * 16,
                   records[pass] + (step * F::kValueBytes + run) * kRunBytes);
      }
      if constexpr (kGrouped) {
        copy_16_if(is_real && part == 0, to + Layout::kGroups + token * 16,
                   records[pass] + uint32_t(p.m.depth) + step * 16);
      }
    }
  }

  static __device__ int offset_of(int stage, int step) {
    return stage * kStageBytes + step * Layout::kBytes;
  }

  // The columns past `count` multiply whatever is in the ring, and are never stored.
  __device__ __forceinline__ void multiply(int offset, Sums& sums) const {
    const uint8_t *step = ring + offset, *own = step + own_strip;
    WeightStep<F> bytes;
#pragma unroll
    for (int i = 0; i < F::kLoads; ++i) {
      bytes.pieces[i] = read<uint4>(own + Layout::piece(quad, part) + i * 512);
    }
    bytes.head = F::read_head(own + Layout::kHead + (F::kByRows ? quad * 4 : 0),
                              own + Layout::kExtras, quad, part);
    const auto weights = F::decode(bytes, p.m, book, quad);
#pragma unroll
    for (int first = 0; first < Tile::kTokens; first += kMmaTokens) {
      if (first > 0 && first % Tile::kTokenUnit == 0 && first >= count) break;
      TokenStep<F> token;
#pragma unroll
      for (int run = 0; run < F::kValueBytes; ++run) {
        token.values[run] =
            read<uint4>(step + Layout::kValues + run * Layout::kRun + first * kRunBytes + lane * 16);
      }
#pragma unroll
      for (int i = 0; i < 2 * kGrouped; ++i) {
        token.groups[i] = read<float4>(step + Layout::kGroups + (first + 2 * part + i) * 16);
      }
      F::multiply(weights, token, sums[first / kMmaTokens]);
    }
  }

  __device__ __forceinline__ void store(const Sums& sums, float4 row_scales) const {
    const Strips& m = p.m;
    const float scales[] = {row_scales.x, row_scales.y, row_scales.z, row_scales.w};
    float biases[kQuadRows];
#pragma unroll
    for (int i = 0; i < kQuadRows; ++i) biases[i] = m.bias_of(expert, strip, quad * kQuadRows + i);
    const bool is_gated = m.parts == 2, has_up = lane >= kGateRows;
    const int outputs = is_gated ? kGateRows : kStripRows, stride = m.strips * outputs;
    uint16_t* column = p.output + strip * outputs + (quad * kQuadRows & (outputs - 1));
    const auto write = [&](int token, uint2 four) {
      if (token < count) *reinterpret_cast<uint2*>(column + int64_t{slots[token]} * stride) = four;
    };
#pragma unroll
    for (int first = 0; first < Tile::kTokens; first += kMmaTokens) {
      if (first >= count) break;
      const int token = first + 2 * part;
      float v[2][kQuadRows];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float scale = kGrouped ? 1.0f : token_scales[token + i % 2] * scales[i / 2];
        v[i % 2][i / 2] = fmaf(sums[first / kMmaTokens][i], scale, biases[i / 2]);
      }
      if (is_gated) {
        // The lanes with the gate's rows finish the first token, and the others the second.
#pragma unroll
        for (int i = 0; i < kQuadRows; ++i) {
          const float other = __shfl_xor_sync(kAllLanes, has_up ? v[0][i] : v[1][i], kGateRows);
          v[0][i] = has_up ? other : v[0][i], v[1][i] = has_up ? v[1][i] : other;
        }
      }
      const float4 a{v[0][0], v[0][1], v[0][2], v[0][3]}, b{v[1][0], v[1][1], v[1][2], v[1][3]};
      if (is_gated) {
        write(token + has_up, activate_four(p.gate, a, b));
      } else if (p.is_activated) {
        write(token, activate_four(p.gate, a, a));
        write(token + 1, activate_four(p.gate, b, b));
      } else {
        write(token, {pack<nv_bfloat16>(a.x, a.y), pack<nv_bfloat16>(a.z, a.w)});
        write(token + 1, {pack<nv_bfloat16>(b.x, b.y), pack<nv_bfloat16>(b.z, b.w)});
      }
    }
  }

  __device__ __forceinline__ void run() {
    const int ahead = p.stages - 1;
    // The first weights travel while the previous kernel is still making the records.
#pragma unroll 1
    for (int stage = 0; stage < ahead; ++stage) copy_weights(stage * Tile::kStageSteps, stage);
    float4 row_scales{1, 1, 1, 1};
    if constexpr (F::kRounding == Rounding::kRotated) row_scales = read<float4>(cursor.strip + quad * 16);
    wait_for_previous_kernel();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = pass * kPassTokens + threadIdx.x / 4;
      const int64_t record = slots[min(token, count - 1)] / p.slots_per_record;
      records[pass] = pinned(p.records + record * record_bytes<F>(p.m.depth) + part * 16);
      copy_4_if(!kGrouped && part == 0, ptx::shared_address(token_scales + token),
                records[pass] + p.m.depth * F::kValueBytes);
    }
#pragma unroll 1
    for (int stage = 0; stage < ahead; ++stage) {
      copy_tokens(stage * Tile::kStageSteps, stage);
      commit_copies();
    }

    Sums sums = {};
    int stage = 0, free_stage = ahead;
#pragma unroll 1
    for (int first = 0; first < p.m.steps; first += Tile::kStageSteps) {
      if (ahead == 1) wait_for_commits<0>();
      if (ahead == 2) wait_for_commits<1>();
      if (ahead == 3) wait_for_commits<2>();
      if (ahead >= 4) wait_for_commits<3>();
      __syncthreads();
      copy_weights(first + ahead * Tile::kStageSteps, free_stage);
      copy_tokens(first + ahead * Tile::kStageSteps, free_stage);
      commit_copies();
#pragma unroll
      for (int i = 0; i < Tile::kStageSteps; ++i) {
        if (i == 0 || first + i < p.m.steps) multiply(offset_of(stage, i), sums);
      }
      free_stage = stage;
      stage = stage == ahead ? 0 : stage + 1;
    }
    if (strip < p.m.strips) store(sums, row_scales);
  }
};

template <typename F, typename Tile>
__global__ void __launch_bounds__(Tile::kWarps* kWarp, Tile::kBlocks)
    tiled_kernel(const __grid_constant__ Tiled p) {
  extern __shared__ __align__(128) uint8_t ring[];
  __shared__ Codebook book;
  __shared__ int slots[kMaxUnsortedSlots];
  __shared__ float token_scales[Tile::kTokens];
  allow_next_kernel();
  const int blocks = ceil_div(p.m.strips, Tile::kWarps), index = blockIdx.x / blocks;
  const int strip = blockIdx.x % blocks * Tile::kWarps + threadIdx.x / kWarp;
  const Share share = p.table ? list_sorted<Tile::kTokens>(p.routing, index, slots)
                              : list_unsorted({p.expert_ids, p.id_bytes, p.experts}, p.slots, index, slots);
  if (share.count == 0) {
    if (blockIdx.x == 0) wait_for_previous_kernel();
    return;
  }
  if constexpr (std::is_same_v<F, Int4>) copy_codebook(book);
#pragma unroll 1
  for (int first = 0; first < share.count; first += Tile::kTokens) {
    if (first > 0) __syncthreads();
    const int count = min(share.count - first, Tile::kTokens);
    TileProduct<F, Tile>{p, book, ring, token_scales, slots + first, count, share.expert, strip}.run();
  }
}

template <typename F, typename Tile>
void launch_tiles(Tiled p, cudaStream_t stream) {
  constexpr int kStageBytes = TileProduct<F, Tile>::kStageBytes;
  p.stages = std::min(p.stages, kMaxSharedBytes / kStageBytes);
  // Each expert may end with a tile that is not full.
  const int64_t tiles = std::min(p.slots, p.experts + (p.table ? p.slots / Tile::kTokens : 0));
  launch_early(tiled_kernel<F, Tile>, tiles * ceil_div(p.m.strips, Tile::kWarps),
               Tile::kWarps * kWarp, p.stages * kStageBytes, stream, p);
}

void TiledCall::run(int, cudaStream_t stream) const {
  if (!table && slots > kMaxUnsortedSlots) throw std::runtime_error("so many slots must be sorted");
  const Gate gate{activation, {scale, gate_limit, up_limit, up_offset, gate_cap, up_cap}};
  const Tiled p{*this, Strips(matrix), gate, table ? Routing(table, slots, experts) : Routing{}};
  with_format(matrix.format, [&](auto tag) {
    using F = decltype(tag);
    if (tile_tokens == Wide::kTokens) return launch_tiles<F, Wide>(p, stream);
    if constexpr (!std::is_same_v<F, Fp8ByFp8>) return launch_tiles<F, Narrow>(p, stream);
    throw std::runtime_error("e4m3 tokens need wide tiles");
  });
}

}  // namespace

MOEKIT_EXPORT_EXPANDED(tiled, TiledCall, MOEKIT_MATRIX_FIELDS(matrix), records, expert_ids, table,
                       output, activation, is_activated, id_bytes, slots, slots_per_record, experts,
                       tile_tokens, stages, knobs, scale, gate_limit, up_limit, up_offset, gate_cap,
                       up_cap)

}  // namespace moekit::gpu_experts
