// The kernels around the tiled products: one rounds their input, and one sums each token's slots.

#include <algorithm>

#include "kernels/gpu_experts/cuda/schedule.cuh"
#include "kernels/gpu_experts/cuda/tokens.cuh"

namespace moekit::gpu_experts {
namespace {

constexpr int kMaxPrepareThreads = 512;
constexpr int kCombineThreads = 128;
// Rows that a thread of `combine_kernel` loads before it uses the first.
constexpr int kBatch = 8;

struct PrepareCall {
  const uint16_t* input;  // [rows, stride]. The rows are tokens at first, and then slots.
  const void* expert_ids;
  uint8_t* records;
  int* table;  // The `Schedule` of narrow tiles, or null.
  Dtype dtype;
  int format, is_first, rows, columns, stride, id_bytes, slots, experts, threads;
  int ready;  // The progress at which a slot's row is complete, or 0 if none is counted.

  __host__ __device__ bool makes_schedule() const { return is_first && table; }
  void run(int, cudaStream_t stream) const;
};

struct Prepare : PrepareCall {
  Schedule schedule;
  int depth, zero;
};

// A block for each row, after one that may make the schedule. Slots of no expert are left out.
template <typename F>
__global__ void __launch_bounds__(kMaxPrepareThreads, 3) prepare_kernel(const Prepare p) {
  extern __shared__ uint4 work[];
  __shared__ Codebook book;
  const int64_t index = int64_t{blockIdx.x} - p.makes_schedule();
  const Team team{int(threadIdx.x), int(blockDim.x)};
  const Ids ids{p.expert_ids, p.id_bytes, p.experts};
  if (F::kRounding == Rounding::kRotated && index >= 0) copy_codebook(book);
  // Later kernels read the routing before they wait, so the layer's first kernel holds them back.
  if (p.is_first) wait_for_previous_kernel();
  allow_next_kernel();
  if (index < 0) return make_schedule(p.schedule, ids, reinterpret_cast<int*>(work));
  if (p.is_first || ids[index] != p.experts) {
    int* progress = p.ready && !p.is_first ? p.schedule.progress + index : nullptr;
    if (progress) {
      if (team.thread == 0) wait_for_count(progress, p.ready);
      __syncthreads();
    } else {
      wait_for_previous_kernel();
    }
    InputRow row{p.input + index * p.stride, p.columns, p.dtype};
    row.start(team);
    ptx::wait_for_copies();
    __syncthreads();
    prepare<F>(row, p.depth, p.zero, book, team, reinterpret_cast<uint8_t*>(work),
               p.records + index * record_bytes<F>(p.depth));
    if (progress) {
      __syncthreads();
      if (team.thread == 0) count_up(progress);
    }
  }
  ptx::wait_for_copies();
  end_after_previous_kernel();
}

void PrepareCall::run(int, cudaStream_t stream) const {
  const int depth = depth_of(format, columns);
  const Schedule schedule = table ? Schedule(table, slots, experts) : Schedule{};
  const int schedule_bytes = makes_schedule() ? (experts + 1) * sizeof(int) : 0;
  with_format(format, [&](auto tag) {
    using F = decltype(tag);
    launch_early(prepare_kernel<F>, rows + makes_schedule(), threads,
                 std::max(work_bytes<F>(depth), schedule_bytes), stream,
                 Prepare{*this, schedule, depth, zero_of(format)});
  });
}

struct CombineCall {
  const uint4* rows;  // bfloat16 [slots, stride], where the stride is a multiple of 8
  const void* expert_ids;
  void* weights;
  uint16_t* out;
  Dtype dtype, weights_dtype;
  int id_bytes, tokens, top_k, experts, columns, stride;

  __host__ __device__ int blocks_per_token() const {
    return ceil_div(columns, kChunk * kCombineThreads);
  }
  void run(int, cudaStream_t stream) const;
};

// Sums in float32, in order of choice.
__global__ void __launch_bounds__(kCombineThreads) combine_kernel(const CombineCall p) {
  allow_next_kernel();
  const int token = blockIdx.x / p.blocks_per_token();
  const int chunk = blockIdx.x % p.blocks_per_token() * kCombineThreads + threadIdx.x;
  const int lane = threadIdx.x % kWarp, count = p.columns - chunk * kChunk;
  const Ids ids{p.expert_ids, p.id_bytes, p.experts};
  Chunk sums = {};
  for (int first = 0; first < p.top_k; first += kBatch) {
    const int slot = token * p.top_k + first;
    const bool has_slot = lane < min(kBatch, p.top_k - first);
    const float own_weight = has_slot ? Floats{p.weights, p.weights_dtype}[slot + lane] : 0.0f;
    const bool is_routed = has_slot && ids[slot + lane] != p.experts;
    const uint32_t routed = __ballot_sync(kAllLanes, is_routed);
    wait_for_previous_kernel();
    uint4 rows[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t at = int64_t{slot + i} * (p.stride / kChunk) + chunk;
      if (routed >> i & 1 && count > 0) rows[i] = p.rows[at];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = __shfl_sync(kAllLanes, is_routed ? own_weight : 0.0f, i);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 pair = unpack<nv_bfloat16>(word_of(rows[i], j));
        sums[2 * j] += weight * pair.x, sums[2 * j + 1] += weight * pair.y;
      }
    }
  }
  uint32_t words[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    words[j] = p.dtype == Dtype::kFloat16 ? pack<half>(sums[2 * j], sums[2 * j + 1])
                                          : pack<nv_bfloat16>(sums[2 * j], sums[2 * j + 1]);
  }
  uint16_t* to = p.out + int64_t{token} * p.columns + chunk * kChunk;
  if (p.columns % kChunk == 0) {
    if (count > 0) *reinterpret_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]};
    return;
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (i < count) to[i] = words[i / 2] >> i % 2 * 16;
  }
}

void CombineCall::run(int, cudaStream_t stream) const {
  launch_early(combine_kernel, int64_t{tokens} * blocks_per_token(), kCombineThreads, 0, stream,
               *this);
}

// The bytes that a row needs, and the architecture of the code that the GPU runs. This loads a
// kernel, which fails if the driver is too old or the library has no code for the GPU.
struct SizesCall {
  int format, columns, record, work, stage, arch;

  void run(int, cudaStream_t) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, combine_kernel));
    arch = attributes.ptxVersion;
    with_format(format, [&](auto tag) {
      record = record_bytes<decltype(tag)>(depth_of(format, columns));
      stage = kWarpStageBytes<decltype(tag)>;
      work = work_bytes<decltype(tag)>(depth_of(format, columns));
    });
  }
};

}  // namespace

MOEKIT_EXPORT(sizes, SizesCall, format, columns, record, work, stage, arch)
MOEKIT_EXPORT(prepare, PrepareCall, input, expert_ids, records, table, dtype, format, is_first,
              rows, columns, stride, id_bytes, slots, experts, threads, ready)
MOEKIT_EXPORT(combine, CombineCall, rows, expert_ids, weights, out, dtype, weights_dtype, id_bytes,
              tokens, top_k, experts, columns, stride)

}  // namespace moekit::gpu_experts
