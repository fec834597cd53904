// Moves between token order and expert order. All work token by token, so that each token is read
// or written once and sums need no atomics.

#include "kernels/gpu_moe/cuda/calls.cuh"

namespace moekit {
namespace {

constexpr int kThreads = 256;
// Rows that a thread of `combine_kernel` loads before it uses the first.
constexpr int kBatch = 4;

template <typename T, int N>
struct alignas(N * sizeof(T)) Vector {
  static constexpr int kSize = N;
  T values[N];
};

struct Layout {
  Routing routing;
  int tokens;
  int top_k;
  int vectors;  // in a row

  int64_t blocks() const { return (int64_t{tokens} * vectors + kThreads - 1) / kThreads; }

  // Finds this thread's token and vector, with a 32-bit division where that is enough.
  __device__ bool locate(int& token, int& vector) const {
    const uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
    const uint64_t quotient = index >> 32 ? index / vectors : uint32_t(index) / uint32_t(vectors);
    token = quotient;
    vector = index - quotient * vectors;
    return quotient < tokens;
  }

  __device__ int64_t at(int row, int vector) const { return int64_t{row} * vectors + vector; }
  __device__ int routed_rows() const { return routing.offsets[routing.experts]; }
};

template <typename V>
__global__ void __launch_bounds__(kThreads)
    gather_kernel(const V* __restrict__ x, Floats weights, Layout layout, V* __restrict__ rows) {
  int token, vector;
  if (!layout.locate(token, vector)) return;
  const V value = x[layout.at(token, vector)];
  const int routed = layout.routed_rows();
#pragma unroll 4
  for (int slot = token * layout.top_k; slot < (token + 1) * layout.top_k; ++slot) {
    const int row = __ldg(layout.routing.inverse + slot);
    V result = row < routed ? value : V{};
    if (weights.data && row < routed) {
      const float weight = weights[slot];
#pragma unroll
      for (int i = 0; i < V::kSize; ++i) result.values[i] = weight * float(value.values[i]);
    }
    rows[layout.at(row, vector)] = result;
  }
}

template <typename V>
__global__ void __launch_bounds__(kThreads)
    combine_kernel(const V* __restrict__ rows, Floats weights, Layout layout, V* __restrict__ y) {
  int token, vector;
  if (!layout.locate(token, vector)) return;
  const int routed = layout.routed_rows(), end = (token + 1) * layout.top_k;
  float sums[V::kSize] = {};
  for (int first = token * layout.top_k; first < end; first += kBatch) {
    int row[kBatch];
    V values[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      row[k] = first + k < end ? layout.routing.inverse[first + k] : routed;
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (row[k] < routed) values[k] = rows[layout.at(row[k], vector)];
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (row[k] >= routed) continue;
      const float weight = weights.data ? weights[first + k] : 1.0f;
#pragma unroll
      for (int i = 0; i < V::kSize; ++i) sums[i] += weight * float(values[k].values[i]);
    }
  }
  V result;
#pragma unroll
  for (int i = 0; i < V::kSize; ++i) result.values[i] = sums[i];
  y[layout.at(token, vector)] = result;
}

// A warp for each slot.
template <typename V>
__global__ void __launch_bounds__(kThreads)
    row_dots_kernel(const V* x, const V* rows, Layout layout, float* dots) {
  const int slot = blockIdx.x * (kThreads / kWarp) + threadIdx.x / kWarp;
  if (slot >= layout.routing.slots) return;
  const int row = layout.routing.inverse[slot], token = slot / layout.top_k;
  const int vectors = row < layout.routed_rows() ? layout.vectors : 0;
  float sum = 0.0f;
#pragma unroll 4
  for (int vector = threadIdx.x % kWarp; vector < vectors; vector += kWarp) {
    const V left = x[layout.at(token, vector)], right = rows[layout.at(row, vector)];
#pragma unroll
    for (int i = 0; i < V::kSize; ++i) sum += float(left.values[i]) * float(right.values[i]);
  }
  sum = lane_sum(sum);
  if (threadIdx.x % kWarp == 0) dots[slot] = sum;
}

enum class Operation { kGather, kCombine, kRowDots };

// `by_token` is [tokens, width] and `by_row` [slots, width]. `by_slot` has the routing weights, or
// null; for kRowDots it is the float32 result.
template <Operation kOperation>
struct RowsCall {
  void *by_token, *by_row, *by_slot;
  int* table;
  Dtype dtype, slot_dtype;
  int tokens, top_k, experts, width;

  template <typename V>
  void launch_with(cudaStream_t stream) const {
    const Layout layout{Routing(table, tokens * top_k, experts), tokens, top_k, width / V::kSize};
    const Floats weights{by_slot, slot_dtype};
    V *x = static_cast<V*>(by_token), *rows = static_cast<V*>(by_row);
    if constexpr (kOperation == Operation::kGather) {
      launch(gather_kernel<V>, layout.blocks(), kThreads, 0, stream, x, weights, layout, rows);
    } else if constexpr (kOperation == Operation::kCombine) {
      launch(combine_kernel<V>, layout.blocks(), kThreads, 0, stream, rows, weights, layout, x);
    } else {
      launch(row_dots_kernel<V>, ceil_div(tokens * top_k, kThreads / kWarp), kThreads, 0, stream, x,
             rows, layout, static_cast<float*>(by_slot));
    }
  }

  // Uses 16-byte vectors where they divide a row.
  void run(int, cudaStream_t stream) const {
    const auto with_element = [&](auto element) {
      using T = decltype(element);
      constexpr int kWide = 16 / sizeof(T);
      if (width % kWide == 0) return this->template launch_with<Vector<T, kWide>>(stream);
      this->template launch_with<Vector<T, 1>>(stream);
    };
    dtype == Dtype::kFloat32 ? with_element(float{}) : with_half_type(dtype, with_element);
  }
};

}  // namespace

void combine(void* rows, Floats weights, int* table, void* y, Dtype dtype, int tokens, int top_k,
             int experts, int width, cudaStream_t stream) {
  using Call = RowsCall<Operation::kCombine>;
  Call{y, rows, weights.data, table, dtype, weights.dtype, tokens, top_k, experts, width}.run(
      0, stream);
}

#define MOEKIT_EXPORT_ROWS(name, operation)                                                    \
  MOEKIT_EXPORT(name, RowsCall<Operation::operation>, by_token, by_row, by_slot, table, dtype, \
                slot_dtype, tokens, top_k, experts, width)
MOEKIT_EXPORT_ROWS(gather, kGather)
MOEKIT_EXPORT_ROWS(combine, kCombine)
MOEKIT_EXPORT_ROWS(row_dots, kRowDots)

}  // namespace moekit
