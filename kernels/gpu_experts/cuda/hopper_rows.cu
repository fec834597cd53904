// Puts rows of tokens into the type and order in which hopper_strips.cuh decodes the weights.

#include <algorithm>

#include "kernels/gpu_experts/cuda/hopper_strips.cuh"
#include "kernels/gpu_experts/cuda/tokens.cuh"

namespace moekit::gpu_experts::strips {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kInterleaveThreads = 256;

struct PrepareCall {
  const uint16_t* inputs;  // [rows, columns], where the columns are a multiple of 8
  uint32_t* prepared;      // [rows, depth] of int8, or for a group format of `dtype`
  RowScale* scales;
  // For activations, whose later rows are left out. Null for tokens, which need not wait for the
  // sort.
  const int* real_rows;
  Format format;
  Dtype dtype;
  int rows, columns, threads;

  __host__ __device__ int depth() const { return ceil_div(columns, kDepthStep) * kDepthStep; }
  void run(int, cudaStream_t stream) const;
};

// A block rotates a row and rounds it to int8.
__global__ void __launch_bounds__(kMaxThreads, 3) round_kernel(const PrepareCall p) {
  extern __shared__ uint4 work[];
  __shared__ uint32_t by_warp[kWarp];
  __shared__ int total;
  if (p.real_rows) wait_for_previous_kernel();
  allow_next_kernel();
  const int64_t index = blockIdx.x;
  if (p.real_rows && index >= *p.real_rows) return;
  const int depth = p.depth(), chunks = depth / kChunk;
  const Team team{int(threadIdx.x), int(blockDim.x)};
  const SharedRow rotated{reinterpret_cast<float*>(work)};
  if (team.thread == 0) total = 0;
  rotate({p.inputs + index * p.columns, p.columns, p.dtype}, depth, kCodebook, team, rotated);
  Chunk values;
  uint32_t bits = 0;
#pragma unroll 1
  for (int chunk = team.thread; chunk < chunks; chunk += team.threads) {
    rotated.read(chunk, values);
    bits = largest_bits(values, bits);
  }
  const Scale whole(team_max(bits, team, by_warp), 127);
  uint32_t* words = p.prepared + index * (depth / 4);
  int sum = 0;
#pragma unroll 1
  for (int chunk = team.thread; chunk < chunks; chunk += team.threads) {
    rotated.read(chunk, values);
    const auto four = [&](int a, int b, int c, int d) {
      const auto q = [&](int i) {
        return __float_as_uint(fmaf(values[i], whole.inverse, kRounder));
      };
      const uint32_t bytes = permute(permute(q(a), q(b), 0x40), permute(q(c), q(d), 0x40), 0x5410);
      sum = __dp4a(int(bytes), 0x01010101, sum);
      return bytes;
    };
    if (p.format == Format::kInt8) {
      reinterpret_cast<uint2*>(words)[chunk] = {four(0, 1, 2, 3), four(4, 5, 6, 7)};
    } else {
      // A chunk meets one line, whose lane holds 4 bytes in each half of a product's 32.
      uint32_t* first = words + 2 * chunk - chunk % 4;
      first[0] = four(0, 4, 1, 5), first[4] = four(2, 6, 3, 7);
    }
  }
  sum = __reduce_add_sync(kAllLanes, sum);
  if (team.thread % kWarp == 0) atomicAdd(&total, sum);
  __syncthreads();
  if (team.thread == 0) p.scales[index] = {whole.scale, total};
  end_after_previous_kernel();
}

// A thread writes four pairs of values.
__global__ void __launch_bounds__(kInterleaveThreads) interleave_kernel(const PrepareCall p) {
  allow_next_kernel();
  const int pieces = p.depth() / 8, pairs = p.columns / 2;
  const int64_t index = int64_t{blockIdx.x} * kInterleaveThreads + threadIdx.x,
                row = index / pieces;
  if (row >= p.rows) return;
  const uint32_t* from = reinterpret_cast<const uint32_t*>(p.inputs) + row * pairs;
  const auto read = [&](int i) {
    const int pair = interleaved(4 * (index - row * pieces) + i);
    return pair < pairs ? from[pair] : 0;
  };
  reinterpret_cast<uint4*>(p.prepared)[index] = {read(0), read(1), read(2), read(3)};
  end_after_previous_kernel();
}

void PrepareCall::run(int, cudaStream_t stream) const {
  if (format == Format::kInt8 || format == Format::kInt4) {
    return launch_early(round_kernel, rows, threads, depth() * sizeof(float), stream, *this);
  }
  const int64_t pieces = int64_t{rows} * depth() / 8;
  launch_early(interleave_kernel, (pieces + kInterleaveThreads - 1) / kInterleaveThreads,
               kInterleaveThreads, 0, stream, *this);
}

}  // namespace

MOEKIT_EXPORT(hopper_prepare, PrepareCall, inputs, prepared, scales, real_rows, format, dtype, rows,
              columns, threads)

}  // namespace moekit::gpu_experts::strips
