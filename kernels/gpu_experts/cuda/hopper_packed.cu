// The persistent grouped GEMM for packed weights: int8, int4 and the group formats.
//
// The weights are wgmma's left operand, which may come from registers, and the tokens its right
// one. So a weight is decoded once for up to 192 tokens and never returns to shared memory, and the
// width of a product follows the expert's tokens in steps of 32.
//
// A block has four warp groups. The first, the producers, claim tiles from a counter and fill a
// ring of stages. Each of the others multiplies two strips.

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
constexpr int kTokenStep = 32;
constexpr int kBoxTokens = 32;
// The epilogue takes this many tokens at a time through shared memory.
constexpr int kChunkTokens = 32;
constexpr int kProducersBarrier = 1 + kGroups;

using TileSums = uint32_t[kTileTokens / 2];
using Staging = uint4[2][kChunkTokens][8];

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
  int steps;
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
  Staging staging[kGroups];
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
  const int thread = threadIdx.x, warp = uniform(thread / kWarp), steps = problem.steps;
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

// A tile's products, for `units` times kTokenStep tokens, which is within kFewest to kMost. Each
// half of a stage is decoded while the tensor cores multiply the half before it.
template <typename Codec, int kFewest = 1, int kMost = kTileTokens / kTokenStep>
__device__ __forceinline__ void multiply(const Problem& problem, Shared<Codec>& shared,
                                         ptx::Ring<Codec::kStages>& ring, const Place& place,
                                         int strip, int units, TileSums& sums) {
  if constexpr (kFewest < kMost) {
    if (units == kMost)
      return multiply<Codec, kMost, kMost>(problem, shared, ring, place, strip, units, sums);
    multiply<Codec, kFewest, kMost - 1>(problem, shared, ring, place, strip, units, sums);
  } else {
    Fragments a[2];
    const auto decode = [&](int half) {
      Codec::decode(problem.code, shared.tables, place, shared.lines[ring.stage][strip],
                    shared.heads[ring.stage][strip], half, a[half]);
    };
    const auto start = [&](int half) {
      const uint32_t tokens = ptx::shared_address(shared.tokens[ring.stage]);
      ptx::begin_mmas();
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        ptx::wgmma_columns<typename Codec::Element, kMost * kTokenStep>(
            sums, a[half][k], gemm::operand(tokens, 64 * half + 32 * k));
      }
      ptx::commit_mmas();
    };
    decode(0);
    // No product is in flight between steps. If one were, the compiler would give each width's loop
    // registers of its own.
#pragma unroll 1
    for (int left = problem.steps; left > 0; --left) {
      start(0);
      decode(1);
      start(1);
      uint64_t& empty = shared.empty[ring.stage];
      ring.advance();
      if (left > 1) ptx::wait(shared.full[ring.stage], ring.phase);
      ptx::wait_for_mmas<1>();
      if (left > 1) decode(0);
      ptx::wait_for_mmas<0>();
      ptx::arrive_if(threadIdx.x % kWarp == 0, empty);
    }
    ptx::fence_sums(sums);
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

  __device__ __forceinline__ void run(const Work& work, int first_column, const TileSums& sums,
                                      const RowScale* token_scales, Staging& staging,
                                      int barrier) const {
    const auto with = [&](auto is_gated, auto is_unrolled, const Gate& gate) {
      store<is_gated.value, is_unrolled.value>(work, first_column, sums, token_scales, staging,
                                               barrier, gate);
    };
    // Unrolled code is several times as fast, but too large to have for every activation.
    const std::true_type yes;
    const std::false_type no;
    const Activation activation = problem_.gating.activation;
    if (problem_.kind == Result::kProduct) return with(no, yes, {});
    if (activation == Activation::kSilu) return with(yes, yes, {Activation::kSilu});
    if (activation == Activation::kGptOss) return with(yes, yes, {Activation::kGptOss});
    if (activation == Activation::kRelu2) return with(no, no, {Activation::kRelu2});
    with(yes, no, problem_.gating);
  }

 private:
  // Chunks take turns at two buffers, so that one barrier for each is enough.
  template <bool kIsGated, bool kIsUnrolled>
  __device__ __forceinline__ void store(const Work& work, int first_column, const TileSums& sums,
                                        const RowScale* token_scales, Staging& staging, int barrier,
                                        const Gate& gate) const {
    constexpr int kChunks = kTileTokens / kChunkTokens, kPieces = kIsGated ? 4 : 8;
    constexpr int kRows = kIsGated ? kGateRows : kStripRows;
    const int thread = threadIdx.x % kGroupThreads;
    // This lane writes a pair of columns of some tokens, and then reads 16 bytes of others.
    int pair = (thread / kWarp / 2 * kRows + place_.row % kRows) / 2;
    if (problem_.kind == Result::kInterleavedHidden) pair = interleaved(pair);
    const auto word_of = [&](int token) {
      return reinterpret_cast<uint32_t*>(&staging[0][token][swizzled(token, pair / 4)]) + pair % 4;
    };
    uint32_t* const words[] = {word_of(2 * place_.quarter + (kIsGated && place_.is_second)),
                               word_of(2 * place_.quarter + 1)};
    const int token = thread / kPieces, piece = thread % kPieces, pitch = problem_.width / 8;
    const uint4* from = &staging[0][token][swizzled(token, piece)];
    uint4* to =
        problem_.result + int64_t{work.first_row + token} * pitch + first_column / 8 + piece;
    const int tokens = first_column / 8 + piece < pitch ? work.tokens - token : 0;
    ptx::sync_threads<kGroupThreads>(barrier);
#pragma unroll(kIsUnrolled ? kChunks : 1)
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int first = chunk * kChunkTokens, buffer = chunk % 2 * kChunkTokens;
      if (first >= work.tokens) break;
      float values[16];
      read(sums, chunk, token_scales + first, values);
      if constexpr (kIsGated) {
        // Of two tokens, the lane with the gate takes the first, and that with up the second.
        float gates[8], ups[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float even = values[2 * i], odd = values[2 * i + 1];
          const float other = __shfl_xor_sync(kAllLanes, place_.is_second ? even : odd, 8);
          gates[i] = place_.is_second ? other : even, ups[i] = place_.is_second ? odd : other;
        }
        gate.apply(gates, ups);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          words[0][(buffer + 8 * i) * 32] = round(ups[2 * i], ups[2 * i + 1]);
      } else {
        if constexpr (!kIsUnrolled) gate.apply(values, values);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float* v = values + i / 2 * 4 + i % 2;
          words[i % 2][(buffer + i / 2 * 8) * 32] = round(v[0], v[2]);
        }
      }
      ptx::sync_threads<kGroupThreads>(barrier);
#pragma unroll
      for (int i = 0; i < kChunkTokens; i += kGroupThreads / kPieces) {
        const uint4 bits = from[(buffer + i) * 8];
        if (first + i < tokens) to[(first + i) * pitch] = bits;
      }
    }
  }

  // values[4 * i + 2 * row + j] belongs to the chunk's token 8 * i + 2 * quarter + j.
  __device__ __forceinline__ void read(const TileSums& sums, int chunk,
                                       const RowScale* token_scales, float (&values)[16]) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      // An index that is not a constant would move the sums to memory.
      uint32_t bits = sums[i];
#pragma unroll
      for (int other = 1; other < kTileTokens / kChunkTokens; ++other) {
        const uint32_t candidate = sums[16 * other + i];
        bits = chunk == other ? candidate : bits;
      }
      const float bias = i / 2 % 2 ? bias_.y : bias_.x;
      if constexpr (kIsInteger<Codec>) {
        // The weights were unsigned. If the sum has wrapped round, this takes it back.
        const RowScale token = token_scales[i / 4 * 8 + 2 * place_.quarter + i % 2];
        const int sum = bits - uint32_t{Codec::kZero} * token.sum;
        values[i] = fmaf(sum * (i / 2 % 2 ? scales_.y : scales_.x), token.step, bias);
      } else {
        values[i] = __uint_as_float(bits) + bias;
      }
    }
  }

  __device__ __forceinline__ uint32_t round(float low, float high) const {
    if constexpr (!kIsInteger<Codec>) return pack<typename Codec::Element>(low, high);
    return problem_.dtype == Dtype::kFloat16 ? pack<half>(low, high) : pack<nv_bfloat16>(low, high);
  }

  // Spreads the writes over all banks, with a gate and without.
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
  const int strip = uniform(threadIdx.x / kWarp / 2 - kGroupStrips);
  ptx::Ring<Codec::kStages> ring;
  ptx::Ring<Shared<Codec>::kTurns> turn;
  for (;; turn.advance()) {
    ptx::wait(shared.full[ring.stage], ring.phase);
    const Work next = shared.work[turn.stage];
    const Work work{uniform(next.expert), uniform(next.first_row), uniform(next.tokens),
                    uniform(next.first_strip)};
    if (work.expert < 0) break;
    const int first_column =
        (work.first_strip + group * kGroupStrips) * (problem.parts == 2 ? kGateRows : kStripRows);
    if (first_column >= problem.width) {
#pragma unroll 1
      for (int step = 0; step < problem.steps; ++step, ring.advance()) {
        ptx::wait(shared.full[ring.stage], ring.phase);
        __syncwarp();
        ptx::arrive_if(threadIdx.x % kWarp == 0, shared.empty[ring.stage]);
      }
      continue;
    }
    const Epilogue<Codec> epilogue(problem, work, place, work.first_strip + strip);
    TileSums sums = {};
    ptx::fence_sums(sums);
    multiply(problem, shared, ring, place, strip, ceil_div(work.tokens, kTokenStep), sums);
    epilogue.run(work, first_column, sums, shared.token_scales[turn.stage], shared.staging[group],
                 1 + group);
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
  problem.steps = ceil_div(problem.operands.left_columns, kTileK);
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
