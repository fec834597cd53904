// The product of each slot's record with its expert's matrix, for any number of tokens.
//
// A block has a tile of one expert's slots, and a strip for each warp. Weights and records pass
// through a ring of stages in shared memory. A warp decodes a step once, for all the tile's tokens.

#include <algorithm>

#include "kernels/gpu_experts/cuda/gate.cuh"
#include "kernels/gpu_experts/cuda/tokens.cuh"

namespace moekit::gpu_experts {
namespace {

constexpr int kMmaTokens = 8;
// As in _mma.py. Up to this many, each block can find its slots among the ids.
constexpr int kMaxUnsortedSlots = 2048;

// Small blocks with many bytes in flight, for when the weights' bytes take the time.
struct Narrow {
  static constexpr int kWarps = 4, kTokens = 32, kStageSteps = 2, kTokenUnit = 8, kBlocks = 4;
  static constexpr int kMaxStages = 3;
  static constexpr bool kIsNarrow = true;
};

// For when the products take the time.
struct Wide {
  static constexpr int kWarps = 8, kTokens = 128, kStageSteps = 1, kTokenUnit = 32, kBlocks = 1;
  static constexpr int kMaxStages = 4;
  static constexpr bool kIsNarrow = false;
};

// Where the parts of a stage lie in shared memory. Each is an array by step, but for fp8's rows.
template <typename F, typename Tile>
struct Stage {
  static constexpr int kSteps = Tile::kStageSteps;
  static constexpr int kLines = F::kLoads * kPieceBytes;
  static constexpr int kHead = kHeadAndExtras<F>;
  static constexpr int kRun = Tile::kTokens * kRunBytes;
  static constexpr int kGroup = F::kRounding == Rounding::kGroups ? Tile::kTokens * 16 : 0;

  static constexpr int kValues = Tile::kWarps * kSteps * kLines;
  static constexpr int kGroups = kValues + kSteps * F::kValueBytes * kRun;
  static constexpr int kHeads = kGroups + kSteps * kGroup;
  static constexpr int kBytes = kHeads + Tile::kWarps * kSteps * kHead;
  // With three of fp8's large stages, fewer narrow blocks would share a multiprocessor.
  static constexpr int kCount =
      std::min(F::kByRows && Tile::kIsNarrow ? 2 : Tile::kMaxStages, 97 * 1024 / kBytes);

  // Of a lane's first piece in its warp's lines. Two steps of an fp8 row stay side by side.
  static __device__ int piece(int step, int quad, int part) {
    if constexpr (!F::kByRows || kSteps == 1) return step * kLines + piece_place<F>(quad, part);
    return quad / 4 * kLines + quad % 4 * 128 + (step ^ quad % 2) * 64 + part * 16;
  }
};

struct TiledCall {
  Matrix matrix;
  const uint8_t* records;  // One for each `slots_per_record` slots.
  const void* expert_ids;
  int* table;        // The sorted routing, or null.
  uint16_t* output;  // bfloat16 [slots, strips * 32 / parts]
  Activation activation;
  int is_activated, id_bytes, slots, slots_per_record, experts, tile_tokens;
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
__device__ Share list_unsorted(Ids ids, int all_slots, int index, uint16_t* slots) {
  constexpr int kBatch = 4, kThreads = Narrow::kWarps * kWarp;
  __shared__ int count;
  const bool by_slot = all_slots < ids.experts;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  const int expert = by_slot ? ids[index] : index;
  const int* words = static_cast<const int*>(ids.data);
  bool is_repeat = false;
#pragma unroll 1
  for (int first = threadIdx.x; first < all_slots; first += kBatch * kThreads) {
    // Only an id whose low word matches is read whole.
    uint32_t matches = 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int slot = first + i * kThreads;
      matches |= (words[min(slot, all_slots - 1) * (ids.bytes >> 2)] == expert) << i;
    }
    for (; matches; matches &= matches - 1) {
      const int slot = first + (__ffs(matches) - 1) * kThreads;
      if (slot >= all_slots || ids[slot] != expert) continue;
      slots[atomicAdd(&count, 1)] = slot;
      is_repeat |= by_slot && slot < index;
    }
  }
  if (__syncthreads_or(is_repeat) || expert == ids.experts) return {};
  return {expert, count};
}

// A function, because the kernel would otherwise have a copy for each 8 tokens.
__device__ __noinline__ uint2 activate_four(Gate form, float4 gates, float4 ups) {
  const float gate[] = {gates.x, gates.y, gates.z, gates.w};
  float up[] = {ups.x, ups.y, ups.z, ups.w};
  form.apply(gate, up);
  return {pack<nv_bfloat16>(up[0], up[1]), pack<nv_bfloat16>(up[2], up[3])};
}

// One block's work on up to `Tile::kTokens` slots.
template <typename F, typename Tile>
struct TileProduct {
  using S = Stage<F, Tile>;
  using Sums = typename F::Sum[Tile::kTokens / kMmaTokens][8];
  static constexpr bool kGrouped = F::kRounding == Rounding::kGroups;
  // Four threads copy a token, and each has a part in this many.
  static constexpr int kPassTokens = Tile::kWarps * kWarp / 4,
                       kPasses = Tile::kTokens / kPassTokens;

  const Tiled& p;
  const Codebook& book;
  const uint8_t* ring;
  RowTrailer* trailers;
  const int* slots;
  int count, expert, strip;
  const int lane = threadIdx.x % kWarp, quad = lane / 4, part = lane % 4;
  const int own_lines = threadIdx.x / kWarp * S::kSteps * S::kLines;
  const int own_heads = S::kHeads + threadIdx.x / kWarp * S::kSteps * S::kHead;
  // Neighbouring lanes copy neighbouring bytes, whichever lanes will use them.
  const int copy_step = F::kByRows ? quad % S::kSteps : 0;
  const int copy_quad = F::kByRows ? quad / S::kSteps : lane % kQuads;
  const int copy_part = F::kByRows ? part : lane / kQuads;
  const int real_strip = min(strip, p.m.strips - 1);
  const Cursor<F> cursor{p.m, expert, real_strip, copy_quad, copy_part};
  const Cursor<F> second{p.m, expert, real_strip, copy_quad + 4, copy_part};
  // Each half of the warp copies the head of a step, and a quarter its extras.
  const int head_step = lane / 16, head_byte = lane % 16 * 16;
  const bool is_extra = F::kHasExtras && head_byte >= F::kHeadBytes;
  const uint8_t* head = first_head();
  const uint8_t* records[kPasses];

  __device__ __forceinline__ const uint8_t* first_head() const {
    if constexpr (F::kByRows) return pinned(Cursor<F>(p.m, expert, real_strip, quad, 0).head(0));
    return pinned((is_extra ? cursor.extras(p.m, 0) : cursor.head(0)) + head_byte % 128);
  }

  // Each of these starts the copies for the steps from `first` on, to the stage at an offset.
  __device__ __forceinline__ void copy_weights(uint32_t first, int stage) const {
    const uint32_t to = ptx::shared_address(ring) + stage;
    const int left = p.m.steps - first;
#pragma unroll
    for (int j = 0; j < S::kSteps * F::kLoads; ++j) {
      const int at = j / F::kLoads, i = j % F::kLoads;
      const int place = S::piece(copy_step, copy_quad, copy_part) + j * kPieceBytes;
      // fp8 has an even number of steps, and `at` is the half of its rows.
      const uint8_t* from = F::kByRows ? (at ? second : cursor).piece(first + copy_step, i)
                                       : cursor.piece(first, 0) + j * kPieceBytes;
      copy_16_if<!F::kByRows>(left > (F::kByRows ? 0 : at), to + own_lines + place, from);
    }
    if constexpr (F::kByRows) {
      copy_4_if(left > 0 && part == 0, to + own_heads + lane, head + first / 2 * sizeof(float));
    } else if constexpr (S::kHead > 0) {
      const uint32_t index = (first + head_step) >> (is_extra ? p.m.extras_shift : 0);
      const uint32_t stride = is_extra ? p.m.extras_stride : F::kHeadBytes;
      copy_16_if<true>(left > head_step && head_step < S::kSteps && head_byte < S::kHead,
                       to + own_heads + head_step * S::kHead + head_byte,
                       head + uint64_t{index} * stride);
    }
  }

  __device__ __forceinline__ void copy_tokens(uint32_t first, int stage) const {
    const uint32_t to = ptx::shared_address(ring) + stage;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = pass * kPassTokens + threadIdx.x / 4;
      const int left = token < count ? p.m.steps - first : 0;
      const uint8_t* values = records[pass] + uint64_t{first} * (F::kValueBytes * kRunBytes);
#pragma unroll
      for (int run = 0; run < S::kSteps * F::kValueBytes; ++run) {
        copy_16_if(left > run / F::kValueBytes,
                   to + S::kValues + run * S::kRun + token * kRunBytes + part * 16,
                   values + run * kRunBytes);
      }
      if constexpr (kGrouped) {
        copy_16_if(left > part && part < S::kSteps, to + S::kGroups + part * S::kGroup + token * 16,
                   records[pass] + (p.m.depth + first * 16));
      }
    }
  }

  // The columns past `count` multiply whatever is in the ring, and are never stored.
  __device__ __forceinline__ void multiply(const uint8_t* stage, int at, Sums& sums) const {
    WeightStep<F> bytes;
#pragma unroll
    for (int i = 0; i < F::kLoads; ++i) {
      bytes.pieces[i] = read<uint4>(stage + own_lines + S::piece(at, quad, part) + i * kPieceBytes);
    }
    const uint8_t* heads = stage + own_heads + (F::kByRows ? quad * 4 : at * S::kHead);
    bytes.head = F::read_head(heads, heads + F::kHeadBytes, quad, part);
    const auto weights = F::decode(bytes, p.m, book, quad);
#pragma unroll
    for (int first = 0; first < Tile::kTokens; first += kMmaTokens) {
      if (first > 0 && first % Tile::kTokenUnit == 0 && first >= count) break;
      TokenStep<F> token;
#pragma unroll
      for (int run = 0; run < F::kValueBytes; ++run) {
        token.values[run] = read<uint4>(stage + S::kValues + (at * F::kValueBytes + run) * S::kRun +
                                        first * kRunBytes + lane * 16);
      }
#pragma unroll
      for (int i = 0; i < 2 * kGrouped; ++i) {
        token.groups[i] =
            read<float4>(stage + S::kGroups + at * S::kGroup + (first + 2 * part + i) * 16);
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
        const auto sum = sums[first / kMmaTokens][i];
        v[i % 2][i / 2] =
            (kGrouped ? sum : scaled(sum, trailers[token + i % 2]) * scales[i / 2]) + biases[i / 2];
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
    constexpr int kAhead = S::kCount - 1;
    // The first weights travel while the previous kernel is still making the records.
#pragma unroll 1
    for (int stage = 0; stage < kAhead; ++stage) copy_weights(stage * S::kSteps, stage * S::kBytes);
    float4 row_scales{1, 1, 1, 1};
    if constexpr (F::kRounding == Rounding::kRotated)
      row_scales = read<float4>(cursor.strip + quad * 16);
    wait_for_previous_kernel();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = pass * kPassTokens + threadIdx.x / 4;
      const int64_t record = slots[min(token, count - 1)] / p.slots_per_record;
      records[pass] = pinned(p.records + record * record_bytes<F>(p.m.depth) + part * 16);
      copy_8_if(!kGrouped && part == 0, ptx::shared_address(trailers + token),
                records[pass] + p.m.depth * F::kValueBytes);
    }
#pragma unroll 1
    for (int stage = 0; stage < kAhead; ++stage) {
      copy_tokens(stage * S::kSteps, stage * S::kBytes);
      commit_copies();
    }

    Sums sums = {};
    int stage = 0, free_stage = kAhead * S::kBytes;
#pragma unroll 1
    for (int first = 0; first < p.m.steps; first += Tile::kStageSteps) {
      wait_for_commits<kAhead - 1>();
      __syncthreads();
      copy_weights(first + kAhead * S::kSteps, free_stage);
      copy_tokens(first + kAhead * S::kSteps, free_stage);
      commit_copies();
#pragma unroll
      for (int i = 0; i < Tile::kStageSteps; ++i) {
        if (i == 0 || first + i < p.m.steps) multiply(ring + stage, i, sums);
      }
      free_stage = stage;
      stage = stage == kAhead * S::kBytes ? 0 : stage + S::kBytes;
    }
    if (strip < p.m.strips) store(sums, row_scales);
  }
};

template <typename F, typename Tile>
__global__ void __launch_bounds__(Tile::kWarps* kWarp, Tile::kBlocks)
    tiled_kernel(const __grid_constant__ Tiled p) {
  extern __shared__ __align__(128) uint8_t ring[];
  __shared__ Codebook book;
  __shared__ int slots[Tile::kTokens];
  __shared__ uint16_t listed[Tile::kIsNarrow ? kMaxUnsortedSlots : 1];
  __shared__ RowTrailer trailers[Tile::kTokens];
  allow_next_kernel();
  const int blocks = ceil_div(p.m.strips, Tile::kWarps), index = blockIdx.x / blocks;
  const int strip = blockIdx.x % blocks * Tile::kWarps + threadIdx.x / kWarp;
  const bool is_sorted = !Tile::kIsNarrow || p.table;
  const Share share =
      is_sorted ? list_sorted<Tile::kTokens>(p.routing, index, slots)
                : list_unsorted({p.expert_ids, p.id_bytes, p.experts}, p.slots, index, listed);
  if (share.count == 0) {
    if (blockIdx.x == 0) wait_for_previous_kernel();
    return;
  }
  if constexpr (std::is_same_v<F, Int4>) copy_codebook(book);
#pragma unroll 1
  for (int first = 0; first < share.count; first += Tile::kTokens) {
    if (first > 0) __syncthreads();
    const int count = min(share.count - first, Tile::kTokens);
    if (!is_sorted) {
      if (threadIdx.x < count) slots[threadIdx.x] = listed[first + threadIdx.x];
      __syncthreads();
    }
    TileProduct<F, Tile>{p, book, ring, trailers, slots, count, share.expert, strip}.run();
  }
}

template <typename F, typename Tile>
void launch_tiles(Tiled p, cudaStream_t stream) {
  using S = Stage<F, Tile>;
  // Each expert may end with a tile that is not full.
  const int64_t tiles = std::min(p.slots, p.experts + (p.table ? p.slots / Tile::kTokens : 0));
  launch_early(tiled_kernel<F, Tile>, tiles * ceil_div(p.m.strips, Tile::kWarps),
               Tile::kWarps * kWarp, S::kCount * S::kBytes, stream, p);
}

void TiledCall::run(int, cudaStream_t stream) const {
  if (!table && (slots > kMaxUnsortedSlots || tile_tokens == Wide::kTokens)) {
    throw std::runtime_error("so many slots must be sorted");
  }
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
                       tile_tokens, scale, gate_limit, up_limit, up_offset, gate_cap, up_cap)

}  // namespace moekit::gpu_experts
