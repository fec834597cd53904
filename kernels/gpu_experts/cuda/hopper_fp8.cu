// fp8 experts on the FP8 tensor cores, through gpu_moe's grouped GEMM.
//
// That GEMM's loads move rows of 128 bytes, which here are one block of 128 e4m3 values, so it is
// told of 16-bit matrices with half as many columns. The tensor cores sum one block, and float32
// takes over from there, with the scales of the token's group and of the weights' block.
//
// A tile has two blocks of weights side by side, its halves, which are multiplied in turn. The
// epilogue of each half runs while the tensor cores work on the half that follows it.

#include "kernels/base/cuda/ptx/narrow_mma.cuh"
#include "kernels/gpu_experts/cuda/gate.cuh"
#include "kernels/gpu_experts/cuda/instructions.cuh"
#include "kernels/gpu_moe/cuda/hopper_gemm.cuh"

namespace moekit::gpu_experts {
namespace {

constexpr int kBlock = 128;
// With 256 bytes the weights stream up to 5% slower.
constexpr auto kWeightsFetch = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
constexpr float kLargestE4m3 = 448;
constexpr int kHalfSums = 64;  // A thread's sums in each of a tile's two blocks of weights.
using HalfSums = float[kHalfSums];

// The floor keeps the reciprocal finite. An infinite value gives an infinite scale, and so NaNs.
__device__ __forceinline__ float scale_for(float largest) {
  return fmaxf(largest, 1e-30f) * (1 / kLargestE4m3);
}

__device__ __forceinline__ uint32_t pack_four(float a, float b, float c, float d) {
  return pack_e4m3(a, b) | pack_e4m3(c, d) << 16;
}

constexpr int kRoundThreads = 256;
constexpr int kRoundValues = 16;

struct RoundCall {
  uint4 *x, *rounded;
  float* scales;
  Dtype dtype;
  int tokens, columns;

  void run(int, cudaStream_t stream) const;
};

// Eight threads round a group of 128, with zeros past the row's end. It runs beside the sort.
template <typename T>
__global__ void __launch_bounds__(kRoundThreads) round_kernel(const RoundCall p) {
  const int columns = p.columns, row_groups = ceil_div(columns, kBlock);
  const int64_t groups = int64_t{p.tokens} * row_groups;
  constexpr int kLanes = kBlock / kRoundValues;
  const int64_t thread = int64_t{blockIdx.x} * kRoundThreads + threadIdx.x;
  const int64_t group = thread / kLanes, row = group / row_groups;
  const int column = (thread - row * row_groups * kLanes) * kRoundValues;
  allow_next_kernel();
  float values[kRoundValues], largest = 0;
#pragma unroll
  for (int i = 0; i < kRoundValues; i += 8) {
    const bool is_real = group < groups && column + i < columns;
    const uint4 v = is_real ? p.x[(row * columns + column + i) / 8] : uint4{};
    const uint32_t words[] = {v.x, v.y, v.z, v.w};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float2 pair = unpack<T>(words[j]);
      values[i + 2 * j] = pair.x, values[i + 2 * j + 1] = pair.y;
      largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
    }
  }
  const float scale = scale_for(lane_max<kLanes>(largest)), inverse = 1 / scale;
  if (group >= groups) return;
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float* v = values + 4 * i;
    words[i] = pack_four(v[0] * inverse, v[1] * inverse, v[2] * inverse, v[3] * inverse);
  }
  p.rounded[thread] = {words[0], words[1], words[2], words[3]};
  if (thread % kLanes == 0) p.scales[group] = scale;
  end_after_previous_kernel();
}

struct Scales {
  const float* by_row;    // [tokens or rows, depth / 128]
  const float* by_block;  // [experts, parts, blocks, depth / 128]
  int blocks;
};

struct StageScales {
  float rows[kTileM];
  float blocks[2];
};

__device__ __forceinline__ StageScales& scales_of(gemm::Shared& shared, int stage) {
  return reinterpret_cast<StageScales*>(&shared + 1)[stage];
}

struct Fp8Loop {
  static constexpr int kScaleBytes = gemm::kStages * sizeof(StageScales);
  static constexpr bool kStartsEarly = true;
  // Pairs of blocks lose more to their coarser tiles than their shared loads save.
  static constexpr bool kPairs = false;
  static constexpr int kProducerRegisters = 56;

  // Each producer copies one row's scale, and the first two also those of the weights.
  class ScaleLoader {
   public:
    template <typename Problem>
    __device__ __forceinline__ ScaleLoader(const Problem& problem, const Tile& tile) {
      const Operands& operands = problem.operands;
      const int steps = operands.left_columns / kTileK, half = threadIdx.x % 2;
      const int row = tile.m + threadIdx.x % kGroupRows +
                      threadIdx.x / kGroupRows * gemm::slab_stride<Problem::kLeft>(operands);
      int source = tile.start + min(row, tile.count - 1);
      if constexpr (Problem::kLeft == Left::kTokens) source = operands.routing.tokens[source];
      row_ = problem.scales.by_row + int64_t{source} * steps;
      const int blocks = problem.scales.blocks;
      const int block = Problem::kRight == Right::kGateUp
                            ? (2 * tile.expert + half) * blocks + tile.n
                            : tile.expert * blocks + min(2 * tile.n + half, blocks - 1);
      block_ = problem.scales.by_block + int64_t{block} * steps;
    }

    __device__ __forceinline__ void copy(gemm::Shared& shared, int stage, int step) const {
      const uint32_t to = ptx::shared_address(scales_of(shared, stage).rows + threadIdx.x);
      ptx::copy_4(to, row_ + step);
      copy_4_if(threadIdx.x < 2, to + offsetof(StageScales, blocks), block_ + step);
    }

   private:
    const float *row_, *block_;
  };

  template <typename Problem>
  static __device__ __forceinline__ void run(const Problem& problem, gemm::Reader& reader,
                                             Store& store) {
    const int steps = problem.operands.left_columns / kTileK;
    HalfSums part, sums[2];
    Tile tile{};
    while (true) {
      // After the last tile, nobody reads this product of stale operands. A branch around it would
      // make the compiler serialise every wgmma.
      reader.await();
      start(reader, uniform(reader.ring.stage), 0, part);
      if (warp_row(tile) < tile.count) problem.template finish<1>(tile, sums, store);
      tile = reader.tile<Problem::kLeft>(problem.operands);
      wait(part);
      if (tile.expert < 0) break;
      if (tile.m >= tile.count) {
        reader.skip(steps);
        continue;
      }
#pragma unroll
      for (int i = 0; i < kHalfSums; ++i) sums[0][i] = sums[1][i] = 0;
      StepScales scales(reader);
      int stage = uniform(reader.ring.stage);
      scales.add(0, part, sums);
#pragma unroll 1
      for (int step = 1; step < steps; ++step) {
        start(reader, stage, 1, part);
        reader.ring.advance();
        const int next_stage = uniform(reader.ring.stage);
        wait(part);
        __syncwarp();
        reader.release(stage);
        // Read any later, the next scales would hold up the wgmmas that they are scheduled among.
        reader.await();
        const StepScales next(reader);
        scales.add(1, part, sums);
        scales = next, stage = next_stage;
        start(reader, stage, 0, part);
        wait(part);
        scales.add(0, part, sums);
      }
      start(reader, stage, 1, part);
      reader.ring.advance();
      if (warp_row(tile) < tile.count) problem.template finish<0>(tile, sums, store);
      wait(part);
      __syncwarp();
      reader.release(stage);
      scales.add(1, part, sums);
    }
  }

 private:
  // The scales of a lane's two rows and of the two halves, in the current stage.
  struct StepScales {
    float rows[2], blocks[2];

    __device__ __forceinline__ explicit StepScales(const gemm::Reader& reader) {
      const StageScales& scales = scales_of(reader.shared, reader.ring.stage);
      const int row = reader.group * kGroupRows + reader.warp * kWarpRows + threadIdx.x % kWarp / 4;
#pragma unroll
      for (int i = 0; i < 2; ++i) rows[i] = scales.rows[row + 8 * i], blocks[i] = scales.blocks[i];
    }

    __device__ __forceinline__ void add(int half, const HalfSums& part, HalfSums (&sums)[2]) const {
      const float scale[] = {blocks[half] * rows[0], blocks[half] * rows[1]};
#pragma unroll
      for (int i = 0; i < kHalfSums; ++i) sums[half][i] += part[i] * scale[i / 2 % 2];
    }
  };

  static __device__ __forceinline__ void start(const gemm::Reader& reader, int stage, int half,
                                               HalfSums& part) {
    const uint32_t a = reader.left(stage), b = reader.right(stage);
    const int first = half * kBlock * kBoxRowBytes;
    fence(part);
    ptx::begin_mmas();
    ptx::wgmma_e4m3<false>(part, gemm::operand(a, 0), gemm::operand(b, first));
#pragma unroll
    for (int k = 32; k < kBlock; k += 32) {
      ptx::wgmma_e4m3<true>(part, gemm::operand(a, k), gemm::operand(b, first + k));
    }
    ptx::commit_mmas();
  }

  static __device__ __forceinline__ void wait(HalfSums& part) {
    ptx::wait_for_mmas<0>();
    fence(part);
  }

  // nvcc does not always unroll the range loop of `ptx::fence_sums` in this kernel, and `part`
  // then moves to local memory.
  static __device__ __forceinline__ void fence(HalfSums& part) {
#pragma unroll
    for (int i = 0; i < kHalfSums; ++i) asm volatile("" : "+f"(part[i])::"memory");
  }
};

// Adds the first `real_columns` of `bias` to one block's sums.
__device__ __forceinline__ void add_block_bias(float* sums, const float* bias, int real_columns) {
#pragma unroll
  for (int column = 0; column < kBlock; column += 8) {
    const float2* pairs = reinterpret_cast<const float2*>(bias + column);
    const float2 pair = column < real_columns ? __ldg(pairs + threadIdx.x % 4) : float2{};
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[column / 2 + i] += i % 2 ? pair.y : pair.x;
  }
}

// The epilogue waits for the special-function unit, which this needs once rather than twice. Its
// error, at most 2^-12 of the gate, is far below e4m3's.
__device__ __forceinline__ float rough_silu(float gate) {
  const float half = 0.5f * gate;
  float tangent;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tangent) : "f"(half));
  return fmaf(half, tangent, half);
}

// The first product. Its activations are rounded to e4m3 while a warp still holds whole groups.
template <Right kWeights>
struct Up {
  static constexpr Left kLeft = Left::kTokens;
  static constexpr Right kRight = kWeights;

  Operands operands;
  CUtensorMap hidden;
  Scales scales;
  const float* bias;
  float* hidden_scales;
  int width;
  Gate gating;

  template <int kHalf>
  __device__ __forceinline__ void finish(const Tile& tile, HalfSums (&sums)[2],
                                         Store& store) const {
    constexpr bool kIsGated = kRight == Right::kGateUp;
    HalfSums& values = sums[kHalf];
    const int block = kIsGated ? tile.n : 2 * tile.n + kHalf, first = block * kBlock;
    if (!kIsGated && block == scales.blocks) return;
    if (bias) {
      const int64_t part = kIsGated ? 2 * tile.expert + kHalf : tile.expert;
      add_block_bias(values, bias + part * width + first, width - first);
    }
    if constexpr (!kIsGated) {
      Gate{Activation::kRelu2}.apply(values, values);
    } else if (gating.activation == Activation::kSilu) {
#pragma unroll
      for (int i = 0; i < kHalfSums; ++i) {
        values[i] = kHalf == 0 ? rough_silu(values[i]) : values[i] * sums[0][i];
      }
    } else if constexpr (kHalf == 1) {
      gating.apply(sums[0], values);
    }
    if constexpr (!kIsGated || kHalf == 1) round_block(tile, values, block, store);
  }

  __device__ __forceinline__ void round_block(const Tile& tile, const float* values, int block,
                                              Store& store) const {
    const int lane = threadIdx.x % 4;
    Chunk chunk;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* v = values + 2 * half;
      float largest = 0;
#pragma unroll
      for (int i = 0; i < kHalfSums; i += 4) {
        largest = fmaxf(largest, fmaxf(fabsf(v[i]), fabsf(v[i + 1])));
      }
      const float scale = scale_for(lane_max<4>(largest)), inverse = __fdividef(1, scale);
      const int row = lane_row(tile, half);
      if (lane == 0 && row < tile.count) {
        hidden_scales[int64_t{tile.start + row} * scales.blocks + block] = scale;
      }
#pragma unroll
      for (int i = 0; i < kBlock / 16; ++i, v += 8) {
        // Of 16 columns, a lane has two in each half and must store four in a row.
        const uint32_t mine =
            pack_four(v[0] * inverse, v[1] * inverse, v[4] * inverse, v[5] * inverse);
        chunk[2 * i + half] = __byte_perm(__shfl_sync(kAllLanes, mine, lane % 2 * 2, 4),
                                          __shfl_sync(kAllLanes, mine, lane % 2 * 2 + 1, 4),
                                          lane < 2 ? 0x5410 : 0x7632);
      }
    }
    store.rows(chunk, hidden, InRows{block * kBoxColumns, warp_row(tile), tile.start, tile.count});
  }
};

struct Down {
  static constexpr Left kLeft = Left::kRows;
  static constexpr Right kRight = Right::kWeights;

  Operands operands;
  CUtensorMap result;
  Scales scales;
  const float* bias;
  int width;
  Dtype dtype;

  template <int kHalf>
  __device__ __forceinline__ void finish(const Tile& tile, HalfSums (&sums)[2],
                                         Store& store) const {
    const int first = tile.n * kTileN + kHalf * kBlock;
    if (bias)
      add_block_bias(sums[kHalf], bias + int64_t{tile.expert} * width + first, width - first);
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      Chunk chunk;
      const Sums& all = reinterpret_cast<const Sums&>(sums);
      if (dtype == Dtype::kFloat16) {
        pack_chunk<half>(all, 2 * kHalf + index, chunk);
      } else {
        pack_chunk<nv_bfloat16>(all, 2 * kHalf + index, chunk);
      }
      store.rows(chunk, result,
                 InRows{first + index * kBoxColumns, warp_row(tile), tile.start, tile.count});
    }
  }
};

void RoundCall::run(int, cudaStream_t stream) const {
  constexpr int kGroups = kRoundThreads * kRoundValues / kBlock;
  const int64_t groups = int64_t{tokens} * ceil_div(columns, kBlock);
  with_half_type(dtype, [&](auto element) {
    launch_early(round_kernel<decltype(element)>, (groups + kGroups - 1) / kGroups, kRoundThreads,
                 0, stream, *this);
  });
}

struct UpCall {
  void *x, *weights, *hidden;
  float *x_scales, *weight_scales, *bias, *hidden_scales;
  int* table;
  Activation activation;
  int slots, experts, depth, width;
  float scale, gate_limit, up_limit, up_offset, gate_cap, up_cap;

  void run(int device, cudaStream_t stream) const {
    const int parts = activation == Activation::kRelu2 ? 1 : 2, blocks = ceil_div(width, kBlock);
    const CUtensorMap right =
        stack_map(weights, parts * experts, width, depth / 2, kBlock, kWeightsFetch);
    Operands operands{
        {}, right, x, depth / 2, ceil_div(parts * blocks, 2), Routing(table, slots, experts)};
    const CUtensorMap map =
        ragged_map(hidden, blocks * kBoxColumns, blocks * kBoxColumns, kWarpRows);
    operands.read_once_rows = kTileM;
    const Scales scales{x_scales, weight_scales, blocks};
    const Gate gating{activation, {scale, gate_limit, up_limit, up_offset, gate_cap, up_cap}};
    if (parts == 2) {
      launch_gemm<Fp8Loop>(
          device, stream,
          Up<Right::kGateUp>{operands, map, scales, bias, hidden_scales, width, gating});
    } else {
      launch_gemm<Fp8Loop>(
          device, stream,
          Up<Right::kWeights>{operands, map, scales, bias, hidden_scales, width, gating});
    }
  }
};

struct DownCall {
  void *hidden, *weights, *result;
  float *hidden_scales, *weight_scales, *bias;
  int* table;
  Dtype dtype;
  int slots, experts, depth, width;

  void run(int device, cudaStream_t stream) const {
    Operands operands{ragged_map(hidden, depth / 2, depth / 2, kGroupRows),
                      stack_map(weights, experts, width, depth / 2, kBlock, kWeightsFetch),
                      nullptr,
                      depth / 2,
                      ceil_div(width, kTileN),
                      Routing(table, slots, experts)};
    operands.read_once_rows = kTileM;
    const Scales scales{hidden_scales, weight_scales, ceil_div(width, kBlock)};
    launch_gemm<Fp8Loop>(
        device, stream,
        Down{operands, ragged_map(result, width, width, kWarpRows), scales, bias, width, dtype});
  }
};

}  // namespace

MOEKIT_EXPORT(hopper_round_fp8, RoundCall, x, rounded, scales, dtype, tokens, columns)
MOEKIT_EXPORT(hopper_up_fp8, UpCall, x, weights, hidden, x_scales, weight_scales, bias,
              hidden_scales, table, activation, slots, experts, depth, width, scale, gate_limit,
              up_limit, up_offset, gate_cap, up_cap)
MOEKIT_EXPORT(hopper_down_fp8, DownCall, hidden, weights, result, hidden_scales, weight_scales,
              bias, table, dtype, slots, experts, depth, width)

}  // namespace moekit::gpu_experts
