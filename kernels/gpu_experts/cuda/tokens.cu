// The kernels around the tiled products: one rounds their input, and one sums each token's slots.

#include <algorithm>

#include "kernels/gpu_experts/cuda/tokens.cuh"

namespace moekit::gpu_experts {
namespace {

constexpr int kMaxPrepareThreads = 512;
constexpr int kCombineThreads = 128;
// Rows that a thread of `combine_kernel` loads before it uses the first.
constexpr int kBatch = 8;

struct PrepareCall {
  const uint16_t* input;   // [rows, stride]
  const void* expert_ids;  // If the rows are slots, those of no expert are left out. Else null.
  uint8_t* records;
  Dtype dtype;
  int format, rows, columns, stride, id_bytes, experts, threads;

  void run(int, cudaStream_t stream) const;
};

struct Prepare : PrepareCall {
  int depth, zero;
};

// A block for each row.
template <typename F>
__global__ void __launch_bounds__(kMaxPrepareThreads, 3) prepare_kernel(const Prepare p) {
  extern __shared__ uint4 work[];
  __shared__ Codebook book;
  const int64_t index = blockIdx.x;
  const Team team{int(threadIdx.x), int(blockDim.x)};
  InputRow row{p.input + index * p.stride, p.columns, p.dtype};
  if constexpr (F::kRounding == Rounding::kRotated) copy_codebook(book);
  // The products read the routing before they wait, so the layer's first kernel holds them back.
  if (!p.expert_ids) wait_for_previous_kernel();
  allow_next_kernel();
  const bool is_skipped =
      p.expert_ids && Ids{p.expert_ids, p.id_bytes, p.experts}[index] == p.experts;
  wait_for_previous_kernel();
  if (is_skipped) return ptx::wait_for_copies();
  row.start(team);
  ptx::wait_for_copies();
  __syncthreads();
  prepare<F>(row, p.depth, p.zero, book, team, reinterpret_cast<uint8_t*>(work),
             p.records + index * record_bytes<F>(p.depth));
}

void PrepareCall::run(int, cudaStream_t stream) const {
  const int depth = depth_of(format, columns);
  with_format(format, [&](auto tag) {
    using F = decltype(tag);
    launch_early(prepare_kernel<F>, rows, threads, work_bytes<F>(depth), stream,
                 Prepare{*this, depth, zero_of(format)});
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
  int format, columns, record, work, arch;

  void run(int, cudaStream_t) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, combine_kernel));
    arch = attributes.ptxVersion;
    with_format(format, [&](auto tag) {
      record = record_bytes<decltype(tag)>(depth_of(format, columns));
      work = work_bytes<decltype(tag)>(depth_of(format, columns));
    });
  }
};

}  // namespace

MOEKIT_EXPORT(sizes, SizesCall, format, columns, record, work, arch)
MOEKIT_EXPORT(prepare, PrepareCall, input, expert_ids, records, dtype, format, rows, columns,
              stride, id_bytes, experts, threads)
MOEKIT_EXPORT(combine, CombineCall, rows, expert_ids, weights, out, dtype, weights_dtype, id_bytes,
              tokens, top_k, experts, columns, stride)

}  // namespace moekit::gpu_experts
