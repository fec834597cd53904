// The persistent grouped GEMM for packed weights: int8, int4 and the group formats.
//
// The weights are wgmma's left operand, which may come from registers, and the tokens its right
// one. So a weight is decoded once for up to 192 tokens and never returns to shared memory, and the
// width of a product follows the expert's tokens in steps of 32.
//
// A block has four warp groups. The first, the producers, claim tiles from a counter and fill a
// ring of stages. Each of the others multiplies two strips.

#include "kernels/base/cuda/ptx/narrow_mma.cuh"
#include "kernels/gpu_experts/cuda/hopper_load.cuh"
#include "kernels/gpu_experts/cuda/hopper_store.cuh"
#include "kernels/gpu_moe/cuda/hopper_gemm.cuh"

namespace moekit::gpu_experts::strips {
namespace {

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
      Codec::decode(problem.matrix, shared.tables, place, shared.lines[ring.stage][strip],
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
    const int first_column = (work.first_strip + group * kGroupStrips) *
                             (problem.matrix.parts == 2 ? kGateRows : kStripRows);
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
    ptx::prefetch_map(problem.operands.right);
    if (!problem.sources) ptx::prefetch_map(problem.operands.left);
  }
  if constexpr (std::is_same_v<Codec, Int4>) {
    if (threadIdx.x < 16 * 8) {
      shared.tables.levels[threadIdx.x / 8][threadIdx.x % 8] = kCodebook.table(threadIdx.x / 8);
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
void launch_with(int device, cudaStream_t stream, Problem& problem) {
  static_assert(sizeof(Shared<Codec>) <= 227 * 1024);
  thread_local int prepared_device = -1, processors = 0;
  if (prepared_device != device) {
    check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
    check(cudaFuncSetAttribute(kernel<Codec>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               sizeof(Shared<Codec>)));
    prepared_device = device;
  }
  const Strips& matrix = problem.matrix;
  Operands& operands = problem.operands;
  // Lines and strips past a matrix's end arrive as zeros.
  const cuuint64_t bytes = matrix.strip_bytes, strips = matrix.strips;
  const cuuint64_t sizes[] = {kBoxColumns, (bytes - matrix.lines) / kLineBytes, strips,
                              cuuint64_t(operands.routing.experts)};
  const cuuint64_t strides[] = {kLineBytes, bytes, strips * bytes};
  const cuuint32_t box[] = {kBoxColumns, Codec::kLines, kTileStrips, 1};
  operands.right = encode_map(matrix.data + matrix.lines, 4, sizes, strides, box,
                              CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
  operands.left_columns = matrix.depth * sizeof(typename Codec::Element) / 2;
  operands.read_once_rows = kTileTokens;
  problem.steps = ceil_div(operands.left_columns, kTileK);
  if (!problem.sources) {
    operands.left =
        stack_map(operands.by_token, 1, operands.routing.slots, operands.left_columns, kBoxTokens);
  }
  cudaLaunchAttribute early = early_start();
  const cudaLaunchConfig_t config{dim3(processors), kThreads, sizeof(Shared<Codec>),
                                  stream,           &early,   1};
  check(cudaLaunchKernelEx(&config, kernel<Codec>, problem));
}

struct MultiplyCall {
  Matrix matrix;
  const char* inputs;
  const RowScale* input_scales;
  uint4* result;
  int* table;
  Dtype dtype;
  Result kind;
  Activation activation;
  int slots, experts, width;
  float scale, gate_limit, up_limit, up_offset, gate_cap, up_cap;

  void run(int device, cudaStream_t stream) const {
    const Routing routing(table, slots, experts);
    const int n_tiles = ceil_div(width * matrix.parts, kTileStrips * kStripRows);
    Problem problem{{{}, {}, inputs, 0, n_tiles, routing},
                    kind == Result::kProduct ? nullptr : routing.tokens,
                    input_scales,
                    Strips(matrix),
                    result,
                    width,
                    kind,
                    dtype,
                    {activation, {scale, gate_limit, up_limit, up_offset, gate_cap, up_cap}}};
    const Format format = Format(matrix.format);
    if (format == Format::kInt8) return launch_with<Int8>(device, stream, problem);
    if (format == Format::kInt4) return launch_with<Int4>(device, stream, problem);
    with_half_type(dtype, [&](auto element) {
      launch_with<Groups<decltype(element)>>(device, stream, problem);
    });
  }
};

}  // namespace

MOEKIT_EXPORT_EXPANDED(hopper_multiply, MultiplyCall, MOEKIT_MATRIX_FIELDS(matrix), inputs,
                       input_scales, result, table, dtype, kind, activation, slots, experts, width,
                       scale, gate_limit, up_limit, up_offset, gate_cap, up_cap)

}  // namespace moekit::gpu_experts::strips
