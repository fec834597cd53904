// The forward pass for a few tokens: two matrix-vector kernels that stream each slot's weights.

#include "kernels/gpu_moe/cuda/activation.cuh"

namespace moekit {
namespace {

constexpr int kVector = 8;  // elements in a uint4
constexpr int kUpWarps = 4;
constexpr int kDownThreads = 256;
constexpr int kDownRows = 4;

template <typename T>
struct Layer {
  const uint4* x;
  const uint4* gate_up;
  const uint4* down;
  const T* gate_up_bias;
  const T* down_bias;
  Ids ids;
  Floats weights;
  T* hidden;  // [slots, width]
  T* y;
  int top_k;
  int hidden_size;
  int width;
};

template <typename T>
__device__ __forceinline__ float dot(uint4 left, uint4 right, float sum) {
  const uint32_t a[] = {left.x, left.y, left.z, left.w}, b[] = {right.x, right.y, right.z, right.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 p = unpack<T>(a[i]), q = unpack<T>(b[i]);
    sum = fmaf(p.y, q.y, fmaf(p.x, q.x, sum));
  }
  return sum;
}

// A warp for each slot and intermediate column.
template <typename T, int kActivation>
__global__ void __launch_bounds__(kUpWarps* kWarp) up_kernel(Layer<T> layer) {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  const int blocks_per_slot = layer.width / kUpWarps, slot = blockIdx.x / blocks_per_slot;
  const int column = blockIdx.x % blocks_per_slot * kUpWarps + threadIdx.x / kWarp;
  const int expert = layer.ids[slot], vectors = layer.hidden_size / kVector;
  if (expert == layer.ids.experts) return;
  const int64_t gate_row = int64_t{expert} * 2 * layer.width + column;
  const uint4* gate_weights = layer.gate_up + gate_row * vectors;
  const uint4* up_weights = gate_weights + int64_t{layer.width} * vectors;
  const uint4* x = layer.x + int64_t{slot / layer.top_k} * vectors;
  float gate = 0.0f, up = 0.0f;
  for (int first = threadIdx.x % kWarp; first < vectors; first += 2 * kWarp) {
    const int second = first + kWarp;
    const bool both = second < vectors;
    const uint4 gate0 = __ldcs(gate_weights + first), up0 = __ldcs(up_weights + first);
    const uint4 gate1 = both ? __ldcs(gate_weights + second) : uint4{};
    const uint4 up1 = both ? __ldcs(up_weights + second) : uint4{};
    const uint4 x0 = __ldg(x + first), x1 = both ? __ldg(x + second) : uint4{};
    gate = dot<T>(gate1, x1, dot<T>(gate0, x0, gate));
    up = dot<T>(up1, x1, dot<T>(up0, x0, up));
  }
  gate = lane_sum(gate);
  up = lane_sum(up);
  if (threadIdx.x % kWarp != 0) return;
  if (layer.gate_up_bias) {
    gate += float(layer.gate_up_bias[gate_row]);
    up += float(layer.gate_up_bias[gate_row + layer.width]);
  }
  layer.hidden[int64_t{slot} * layer.width + column] = activate<kActivation>(gate, up).value;
}

// A block for each token and `kDownRows` outputs; it sums over all of the token's experts.
template <typename T>
__global__ void __launch_bounds__(kDownThreads) down_kernel(Layer<T> layer) {
  __shared__ float warp_sums[kDownThreads / kWarp][kDownRows];
  const int blocks_per_token = layer.hidden_size / kDownRows, token = blockIdx.x / blocks_per_token;
  const int first_row = blockIdx.x % blocks_per_token * kDownRows;
  const int vectors = layer.width / kVector, first_slot = token * layer.top_k;
  const auto rows_of = [&](int expert) {
    return layer.down + (int64_t{expert} * layer.hidden_size + first_row) * vectors;
  };

#if __CUDA_ARCH__ >= 900
  // This kernel starts while the first drains, and keeps the memory busy in the gap between them.
  for (int choice = threadIdx.x; choice < layer.top_k; choice += kDownThreads) {
    const int expert = layer.ids[first_slot + choice];
    if (expert == layer.ids.experts) continue;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(rows_of(expert)),
                 "r"(min(kDownRows * vectors, 512) * 16));
  }
  cudaGridDependencySynchronize();
#endif

  const uint4* hidden = reinterpret_cast<const uint4*>(layer.hidden) + int64_t{first_slot} * vectors;
  float sums[kDownRows] = {};
  for (int item = threadIdx.x; item < layer.top_k * vectors; item += kDownThreads) {
    const int slot = first_slot + item / vectors, expert = layer.ids[slot];
    if (expert == layer.ids.experts) continue;
    const uint4* source = rows_of(expert) + item % vectors;
    uint4 rows[kDownRows];
#pragma unroll
    for (int row = 0; row < kDownRows; ++row) rows[row] = __ldcs(source + row * vectors);
    const uint4 input = hidden[item];
    const float weight = layer.weights[slot];
#pragma unroll
    for (int row = 0; row < kDownRows; ++row) sums[row] += weight * dot<T>(rows[row], input, 0.0f);
  }
#pragma unroll
  for (int row = 0; row < kDownRows; ++row) {
    const float sum = lane_sum(sums[row]);
    if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp][row] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= kDownRows) return;
  const int row = first_row + threadIdx.x;
  float total = 0.0f;
  for (const auto& sum : warp_sums) total += sum[threadIdx.x];
  for (int slot = first_slot; layer.down_bias && slot < first_slot + layer.top_k; ++slot) {
    const int64_t expert = layer.ids[slot];
    if (expert == layer.ids.experts) continue;
    total += layer.weights[slot] * float(layer.down_bias[expert * layer.hidden_size + row]);
  }
  layer.y[int64_t{token} * layer.hidden_size + row] = total;
}

template <typename T>
void launch_down(int device, cudaStream_t stream, const Layer<T>& layer, int tokens) {
  int major;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const dim3 blocks(tokens * (layer.hidden_size / kDownRows));
  const cudaLaunchConfig_t config{blocks, kDownThreads, 0, stream, &overlap, major >= 9 ? 1u : 0u};
  check(cudaLaunchKernelEx(&config, down_kernel<T>, layer));
}

}  // namespace

MOEKIT_EXPORT moekit_decode(int device, cudaStream_t stream, const uint4* x, const uint4* gate_up,
                            const uint4* down, const void* gate_up_bias, const void* down_bias,
                            const void* expert_ids, void* weights, void* hidden, void* y, int dtype,
                            int weights_dtype, int id_bytes, int activation, int tokens, int top_k,
                            int experts, int hidden_size, int width) {
  return on_device(device, [&] {
    if (tokens == 0) return;
    with_half_type(dtype, [&](auto element) {
      using T = decltype(element);
      const Layer<T> layer{x,
                           gate_up,
                           down,
                           static_cast<const T*>(gate_up_bias),
                           static_cast<const T*>(down_bias),
                           {expert_ids, id_bytes, experts},
                           {weights, weights_dtype},
                           static_cast<T*>(hidden),
                           static_cast<T*>(y),
                           top_k,
                           hidden_size,
                           width};
      with_activation(activation, [&](auto kind) {
        launch(up_kernel<T, decltype(kind)::value>, int64_t{tokens} * top_k * (width / kUpWarps),
               kUpWarps * kWarp, 0, stream, layer);
      });
      launch_down(device, stream, layer, tokens);
    });
  });
}

}  // namespace moekit
