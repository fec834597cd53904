// The persistent grouped GEMM for packed weights: int8, int4 and the group formats.
//
// The weights are wgmma's left operand, which may come from registers, and the tokens its right
// one. So a weight is decoded once for up to 192 tokens and never returns to shared memory, and the
// width of a product follows the expert's tokens in steps of 16.
//
// A block has four warp groups. The first, the producers, claim tiles from a counter and fill a
// ring of stages. Each of the others multiplies two strips. It decodes a stage and then waits for
// its products, and the other two keep the tensor cores busy meanwhile.

#include "kernels/base/cuda/ptx/narrow_mma.cuh"
#include "kernels/gpu_experts/cuda/gate.cuh"
#include "kernels/gpu_experts/cuda/hopper_strips.cuh"
#include "kernels/gpu_moe/cuda/hopper_gemm.cuh"

namespace moekit::gpu_experts::strips {
namespace {

constexpr int kGroups = 3;
constexpr int kThreads = (1 + kGroups) * kGroupThreads;
constexpr int kGroupStrips = kGroupRows / kStripRows;
constexpr int kTileStrips = kGroups * kGroupStrips;
constexpr int kTileTokens = 192;
constexpr int kTokenStep = 16;
constexpr int kBoxTokens = 32;
// The epilogue takes this many tokens at a time through shared memory.
constexpr int kChunkTokens = 32;
constexpr int kProducersBarrier = 1 + kGroups;

using TileSums = uint32_t[kTileTokens / 2];

enum class Result {
  kProduct,
  kHidden,            // the activation's result
  kInterleavedHidden  // the same, in the order that a group format needs
};

struct Problem {
  Operands operands;   // `right` has the lines, and `by_token` the rows of tokens.
  const int* sources;  // The token of each sorted row, or null if the tokens are sorted rows.
  const RowScale* token_scales;
  const char* data;
  const float* bias;
  uint4* result;
  int64_t expert_bytes;
  int strip_bytes, strips, rows, parts;
  int width;  // of the result. Columns past `rows` are zero.
  Result kind;
  Dtype dtype;
  Code code;
  Gate gating;
  uint4 int4_levels[16];

  __device__ int steps() const { return ceil_div(operands.left_columns, kTileK); }
};

struct Work {
  int expert;  // negative once there is no more
  int first_row, tokens, first_strip;
};

template <typename Codec>
struct Shared {
  static constexpr int kStages = Codec::kStages;
  // A tile's work and scales must outlast its stages, for the epilogue.
  static constexpr int kTurns = kStages + 1;

  char tokens[kStages][kTileTokens * kBoxRowBytes];
  char lines[kStages][kTileStrips][Codec::kLines * kLineBytes];
  uint4 staging[kGroups][2][kChunkTokens][8];
  char heads[kStages][kTileStrips][Codec::kHeadBytes ? Codec::kHeadBytes : 16];
  alignas(16) RowScale token_scales[kTurns][kTileTokens];
  Work work[kTurns];
  typename Codec::Tables tables;
  uint64_t full[kStages], empty[kStages];
  int claims[2];
};

template <typename Codec>
constexpr bool kIsInteger = std::is_same_v<typename Codec::Element, int8_t>;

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
  const int thread = threadIdx.x, warp = uniform(thread / kWarp), steps = problem.steps();
  const int row_bytes = 2 * operands.left_columns;
  gemm::TileFinder<Left::kTokens, kTileTokens> finder(operands);
  const int total = finder.total();
  ptx::Ring<Codec::kStages> ring;
  ptx::Ring<Shared<Codec>::kTurns> turn;
  for (int number = blockIdx.x, parity = 0; number < total; turn.advance(), parity ^= 1) {
    const Work work = work_of(finder.find(number));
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
        ptx::load_box(ptx::shared_address(shared.lines[ring.stage]), operands.right,
                      int4{0, step * Codec::kLines, work.first_strip, work.expert}, full);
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
        const HeadSource head = Codec::head_source(problem.code, thread % kHeadPieces);
        const char* from = problem.data + work.expert * problem.expert_bytes +
                           int64_t{min(strip, problem.strips - 1)} * problem.strip_bytes;
        if (thread < kTileStrips * kHeadPieces) {
          ptx::copy_16<true>(ptx::shared_address(shared.heads[ring.stage]) + 16 * thread,
                             from + head.offset + (step >> head.shift) * head.stride,
                             strip < problem.strips);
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

// One stage's products, for `units` times 16 tokens, which is within kFewest to kMost.
template <typename T, int kFewest = 1, int kMost = kTileTokens / kTokenStep>
__device__ __forceinline__ void multiply(TileSums& sums, const Fragments& a, uint32_t tokens,
                                         int units) {
  if constexpr (kFewest == kMost) {
    ptx::begin_mmas();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      ptx::wgmma_columns<T, kMost * kTokenStep>(sums, a[k], gemm::operand(tokens, 32 * k));
    }
    ptx::commit_mmas();
    ptx::wait_for_mmas<0>();
    ptx::fence_sums(sums);
  } else {
    constexpr int kMiddle = (kFewest + kMost) / 2;
    if (units <= kMiddle) return multiply<T, kFewest, kMiddle>(sums, a, tokens, units);
    multiply<T, kMiddle + 1, kMost>(sums, a, tokens, units);
  }
}

// Takes a warp group's sums, which have a token in each column, to rows of the result.
template <typename Codec>
class Epilogue {
 public:
  // Made before the tile's products, which hide the latency of these loads.
  __device__ __forceinline__ Epilogue(const Problem& problem, const Work& work, const Place& place,
                                      int strip)
      : problem_(problem), place_(place) {
    if (strip >= problem.strips) return;
    if constexpr (kIsInteger<Codec>) {
      const char* head =
          problem.data + work.expert * problem.expert_bytes + int64_t{strip} * problem.strip_bytes;
      scales_ = __ldg(reinterpret_cast<const float2*>(head) + place.row / 2);
    }
    const bool is_gated = problem.parts == 2;
    const int row =
        is_gated ? strip * kGateRows + place.row % kGateRows : strip * kStripRows + place.row;
    if (problem.bias && row < problem.rows) {
      const int64_t part = is_gated ? 2 * work.expert + place.is_second : work.expert;
      bias_ = __ldg(reinterpret_cast<const float2*>(problem.bias + part * problem.rows + row));
    }
  }

  // `buffer` alternates, so that one barrier for each chunk is enough.
  __device__ __forceinline__ void run(const Work& work, int first_column, const TileSums& sums,
                                      const RowScale* token_scales,
                                      uint4 (&staging)[2][kChunkTokens][8], int& buffer,
                                      int barrier) const {
    const int thread = threadIdx.x % kGroupThreads;
#pragma unroll 1
    for (int first = 0; first < work.tokens; first += kChunkTokens, buffer ^= 1) {
      float values[16];
      read(sums, first / kChunkTokens, token_scales + first, values);
      problem_.parts == 2 ? put_gated(values, staging[buffer]) : put(values, staging[buffer]);
      ptx::sync_threads<kGroupThreads>(barrier);
      const auto store = [&](int token, int piece) {
        const int column = first_column + 8 * piece;
        if (first + token < work.tokens && column < problem_.width) {
          problem_
              .result[(int64_t{work.first_row + first + token} * problem_.width + column) >> 3] =
              staging[buffer][token][swizzled(token, piece)];
        }
      };
      if (problem_.parts == 2) {
        store(thread / 4, thread % 4);
      } else {
        store(thread / 8, thread % 8), store(thread / 8 + 16, thread % 8);
      }
    }
  }

 private:
  using Staging = uint4[kChunkTokens][8];

  // values[4 * i + 2 * row + j] belongs to the chunk's token 8 * i + 2 * quarter + j.
  __device__ __forceinline__ void read(const TileSums& sums, int chunk,
                                       const RowScale* token_scales, float (&values)[16]) const {
    uint32_t bits[16];
#pragma unroll
    for (int index = 0; index < kTileTokens / kChunkTokens; ++index) {
      if (index > 0 && index != chunk) continue;
#pragma unroll
      for (int i = 0; i < 16; ++i)
        asm volatile("mov.b32 %0, %1;" : "=r"(bits[i]) : "r"(sums[16 * index + i]));
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float bias = i / 2 % 2 ? bias_.y : bias_.x;
      if constexpr (kIsInteger<Codec>) {
        // The weights were unsigned. If the sum has wrapped round, this takes it back.
        const RowScale token = token_scales[i / 4 * 8 + 2 * place_.quarter + i % 2];
        const int sum = bits[i] - uint32_t{Codec::kZero} * token.sum;
        values[i] = fmaf(sum * (i / 2 % 2 ? scales_.y : scales_.x), token.step, bias);
      } else {
        values[i] = __uint_as_float(bits[i]) + bias;
      }
    }
  }

  __device__ __forceinline__ void put(float (&values)[16], Staging& staging) const {
    if (problem_.kind != Result::kProduct) Gate{Activation::kRelu2}.apply(values, values);
    const int pair = (threadIdx.x / kWarp / 2 % 2 * kStripRows + place_.row) / 2;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float* v = values + i / 2 * 4 + i % 2;
      put_pair(staging, i / 2 * 8 + 2 * place_.quarter + i % 2, pair, v[0], v[2]);
    }
  }

  // Of two tokens, the lane with the gate takes the first, and that with up the second.
  __device__ __forceinline__ void put_gated(const float (&values)[16], Staging& staging) const {
    float gate[8], up[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float first = values[2 * i], second = values[2 * i + 1];
      const float other = __shfl_xor_sync(kAllLanes, place_.is_second ? first : second, 8);
      gate[i] = place_.is_second ? other : first, up[i] = place_.is_second ? second : other;
    }
    problem_.gating.apply(gate, up);
    const int pair = (threadIdx.x / kWarp / 2 % 2 * kGateRows + place_.row % kGateRows) / 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      put_pair(staging, 8 * i + 2 * place_.quarter + place_.is_second, pair, up[2 * i],
               up[2 * i + 1]);
    }
  }

  __device__ __forceinline__ void put_pair(Staging& staging, int token, int pair, float low,
                                           float high) const {
    if (problem_.kind == Result::kInterleavedHidden) pair = interleaved(pair);
    reinterpret_cast<uint32_t*>(&staging[token][swizzled(token, pair / 4)])[pair % 4] =
        problem_.dtype == Dtype::kFloat16 ? pack<half>(low, high) : pack<nv_bfloat16>(low, high);
  }

  // Spreads both kinds of `put` over all banks.
  static __device__ __forceinline__ int swizzled(int token, int piece) {
    return piece ^ ((token >> 1 & 1) | (token & 1) << 1 | (token & 4));
  }

  const Problem& problem_;
  const Place& place_;
  float2 scales_ = {}, bias_ = {};
};

template <typename Codec>
__device__ __forceinline__ void consume(const Problem& problem, Shared<Codec>& shared, int group) {
  const Place place;
  const int steps = problem.steps(), strip = uniform(threadIdx.x / kWarp / 2 - kGroupStrips);
  ptx::Ring<Codec::kStages> ring;
  ptx::Ring<Shared<Codec>::kTurns> turn;
  TileSums sums;
  for (int buffer = 0;; turn.advance()) {
    ptx::wait(shared.full[ring.stage], ring.phase);
    const Work next = shared.work[turn.stage];
    const Work work{uniform(next.expert), uniform(next.first_row), uniform(next.tokens),
                    uniform(next.first_strip)};
    if (work.expert < 0) break;
    const int first_column =
        (work.first_strip + group * kGroupStrips) * (problem.parts == 2 ? kGateRows : kStripRows);
    const bool is_idle = first_column >= problem.width;
    const Epilogue<Codec> epilogue(problem, work, place, work.first_strip + strip);
#pragma unroll
    for (uint32_t& sum : sums) sum = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      ptx::wait(shared.full[ring.stage], ring.phase);
      const int stage = uniform(ring.stage);
      if (!is_idle) {
        Fragments a;
        Codec::decode(problem.code, shared.tables, place, shared.lines[stage][strip],
                      shared.heads[stage][strip], a);
        multiply<typename Codec::Element>(sums, a, ptx::shared_address(shared.tokens[stage]),
                                          ceil_div(work.tokens, kTokenStep));
      }
      __syncwarp();
      ptx::arrive_if(threadIdx.x % kWarp == 0, shared.empty[stage]);
    }
    if (is_idle) continue;
    epilogue.run(work, first_column, sums, shared.token_scales[turn.stage], shared.staging[group],
                 buffer, 1 + group);
  }
}

template <typename Codec>
__global__ void __launch_bounds__(kThreads, 1) kernel(const __grid_constant__ Problem problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char memory[];  // The swizzle repeats every 1024 bytes.
  Shared<Codec>& shared = *reinterpret_cast<Shared<Codec>*>(memory);
  if (threadIdx.x == 0) {
    for (uint64_t& barrier : shared.full) ptx::init_barrier(barrier, 1 + kGroupThreads);
    for (uint64_t& barrier : shared.empty)
      ptx::init_barrier(barrier, kGroups * kGroupThreads / kWarp);
    ptx::fence_async();
  }
  if constexpr (std::is_same_v<Codec, Int4>) {
    if (threadIdx.x < 16 * 8) {
      shared.tables.levels[threadIdx.x / 8][threadIdx.x % 8] = problem.int4_levels[threadIdx.x / 8];
    }
  }
  __syncthreads();
  ptx::follow_previous_kernel();
  const int group = uniform(threadIdx.x / kGroupThreads);
  if (group == 0) {
    ptx::shrink_registers<56>();
    produce(problem, shared);
  } else {
    ptx::grow_registers<152>();
    consume(problem, shared, group - 1);
  }
#else
  __trap();
#endif
}

template <typename Codec>
void launch_with(int device, cudaStream_t stream, Problem& problem, int depth, int experts) {
  static_assert(sizeof(Shared<Codec>) <= 227 * 1024);
  thread_local int prepared_device = -1, processors = 0;
  if (prepared_device != device) {
    check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
    check(cudaFuncSetAttribute(kernel<Codec>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               sizeof(Shared<Codec>)));
    prepared_device = device;
  }
  // Lines and strips past a matrix's end arrive as zeros.
  const size_t head_bytes = lines_offset(problem.code.format, depth);
  const cuuint64_t sizes[] = {kBoxColumns, (problem.strip_bytes - head_bytes) / kLineBytes,
                              cuuint64_t(problem.strips), cuuint64_t(experts)};
  const cuuint64_t strides[] = {kLineBytes, cuuint64_t(problem.strip_bytes),
                                cuuint64_t(problem.expert_bytes)};
  const cuuint32_t box[] = {kBoxColumns, Codec::kLines, kTileStrips, 1};
  problem.operands.right = encode_map(problem.data + head_bytes, 4, sizes, strides, box);
  problem.operands.left_columns = depth * sizeof(typename Codec::Element) / 2;
  if (!problem.sources) {
    Operands& operands = problem.operands;
    operands.left =
        stack_map(operands.by_token, 1, operands.routing.slots, operands.left_columns, kBoxTokens);
  }
  cudaLaunchAttribute early = early_start();
  const cudaLaunchConfig_t config{dim3(processors), kThreads, sizeof(Shared<Codec>),
                                  stream,           &early,   1};
  check(cudaLaunchKernelEx(&config, kernel<Codec>, problem));
}

struct MultiplyCall {
  const char *inputs, *data;
  const RowScale* input_scales;
  const float* bias;
  uint4* result;
  int* table;
  int64_t low_levels, high_levels;
  Format format;
  Dtype scale_type, dtype;
  Result kind;
  Activation activation;
  int slots, experts, depth, rows, parts, width;
  float scale, gate_limit, up_limit, up_offset, gate_cap, up_cap;

  void run(int device, cudaStream_t stream) const {
    const Routing routing(table, slots, experts);
    const int strips = ceil_div(rows * parts, kStripRows), bytes = strip_bytes(format, depth);
    const uint4 levels{uint32_t(low_levels), uint32_t(low_levels >> 32), uint32_t(high_levels),
                       uint32_t(high_levels >> 32)};
    Problem problem{{{}, {}, inputs, 0, ceil_div(width * parts, kTileStrips * kStripRows), routing},
                    kind == Result::kProduct ? nullptr : routing.tokens,
                    input_scales,
                    data,
                    bias,
                    result,
                    int64_t{strips} * bytes,
                    bytes,
                    strips,
                    rows,
                    parts,
                    width,
                    kind,
                    dtype,
                    {format, scale_type, int(extras_offset(depth)), levels},
                    {activation, {scale, gate_limit, up_limit, up_offset, gate_cap, up_cap}}};
    if (format == Format::kInt8) return launch_with<Int8>(device, stream, problem, depth, experts);
    if (format == Format::kInt4) {
      int8_t* entries = reinterpret_cast<int8_t*>(problem.int4_levels);
      for (int i = 0; i < 256; ++i) entries[i] = kInt4Tables[i / 16][i % 16];
      return launch_with<Int4>(device, stream, problem, depth, experts);
    }
    with_half_type(dtype, [&](auto element) {
      launch_with<Groups<decltype(element)>>(device, stream, problem, depth, experts);
    });
  }
};

}  // namespace

MOEKIT_EXPORT(hopper_multiply, MultiplyCall, inputs, data, input_scales, bias, result, table,
              low_levels, high_levels, format, scale_type, dtype, kind, activation, slots, experts,
              depth, rows, parts, width, scale, gate_limit, up_limit, up_offset, gate_cap, up_cap)

}  // namespace moekit::gpu_experts::strips
