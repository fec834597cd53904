// Moves between token order and expert order. All work token by token, so that each token is read
// or written once and sums need no atomics.

#include "kernels/gpu_moe/cuda/common.cuh"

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

// Calls `body` with the widest vector that divides a row, and the layout in such vectors.
template <typename Body>
void with_vector(int dtype, int* table, int tokens, int top_k, int experts, int width, Body body) {
  const auto with_element = [&](auto element) {
    using T = decltype(element);
    constexpr int kWide = 16 / sizeof(T);
    const Routing routing(table, tokens * top_k, experts);
    if (width % kWide == 0) {
      body(Vector<T, kWide>{}, Layout{routing, tokens, top_k, width / kWide});
    } else {
      body(Vector<T, 1>{}, Layout{routing, tokens, top_k, width});
    }
  };
  dtype == kFloat32 ? with_element(float{}) : with_half_type(dtype, with_element);
}

}  // namespace

MOEKIT_EXPORT moekit_gather(int device, cudaStream_t stream, const void* x, void* weights,
                            int* table, void* rows, int dtype, int weights_dtype, int tokens,
                            int top_k, int experts, int width) {
  return on_device(device, [&] {
    with_vector(dtype, table, tokens, top_k, experts, width, [&](auto vector, Layout layout) {
      using V = decltype(vector);
      launch(gather_kernel<V>, layout.blocks(), kThreads, 0, stream, static_cast<const V*>(x),
             Floats{weights, weights_dtype}, layout, static_cast<V*>(rows));
    });
  });
}

MOEKIT_EXPORT moekit_combine(int device, cudaStream_t stream, const void* rows, void* weights,
                             int* table, void* y, int dtype, int weights_dtype, int tokens,
                             int top_k, int experts, int width) {
  return on_device(device, [&] {
    with_vector(dtype, table, tokens, top_k, experts, width, [&](auto vector, Layout layout) {
      using V = decltype(vector);
      launch(combine_kernel<V>, layout.blocks(), kThreads, 0, stream, static_cast<const V*>(rows),
             Floats{weights, weights_dtype}, layout, static_cast<V*>(y));
    });
  });
}

MOEKIT_EXPORT moekit_row_dots(int device, cudaStream_t stream, const void* x, const void* rows,
                              int* table, float* dots, int dtype, int tokens, int top_k,
                              int experts, int width) {
  return on_device(device, [&] {
    with_vector(dtype, table, tokens, top_k, experts, width, [&](auto vector, Layout layout) {
      using V = decltype(vector);
      launch(row_dots_kernel<V>, ceil_div(layout.routing.slots, kThreads / kWarp), kThreads, 0,
             stream, static_cast<const V*>(x), static_cast<const V*>(rows), layout, dots);
    });
  });
}

}  // namespace moekit
