// The forward pass for a few tokens: two matrix-vector kernels that stream each slot's weights.

#include "kernels/gpu_moe/cuda/activation.cuh"
#include "kernels/gpu_moe/cuda/common.cuh"

namespace moekit {
namespace {

constexpr int kVector = 8;  // elements in a uint4
constexpr int kUpWarps = 4;
constexpr int kDownThreads = 256;
constexpr int kDownRows = 2;
// Vectors of each row that a thread loads before it uses the first.
constexpr int kUpBatch = 4;
constexpr int kDownBatch = 3;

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

struct Relu2 {};

__device__ __forceinline__ Activated activate(Relu2, float, float up) {
  return {up < 0 ? 0.0f : up * up};
}

// A warp for each slot and intermediate column.
template <typename T, typename G>
__global__ void __launch_bounds__(kUpWarps* kWarp, 8) up_kernel(Layer<T> layer, G gating) {
  constexpr bool kGated = !std::is_same_v<G, Relu2>;
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  const int blocks_per_slot = layer.width / kUpWarps, slot = blockIdx.x / blocks_per_slot;
  const int column = blockIdx.x % blocks_per_slot * kUpWarps + threadIdx.x / kWarp;
  const int expert = layer.ids[slot], vectors = layer.hidden_size / kVector;
  if (expert == layer.ids.experts) return;
  const int64_t gate_row = int64_t{expert} * (kGated ? 2 : 1) * layer.width + column;
  const int gate_rows = kGated ? layer.width : 0;
  const uint4* gate_weights = layer.gate_up + gate_row * vectors;
  const uint4* up_weights = gate_weights + int64_t{gate_rows} * vectors;
  const uint4* x = layer.x + int64_t{slot / layer.top_k} * vectors;
  float gate = 0.0f, up = 0.0f;
  for (int first = threadIdx.x % kWarp; first < vectors; first += kUpBatch * kWarp) {
    uint4 gates[kUpBatch], ups[kUpBatch];
#pragma unroll
    for (int i = 0; i < kUpBatch; ++i) {
      const int at = first + i * kWarp;
      gates[i] = kGated && at < vectors ? __ldcs(gate_weights + at) : uint4{};
      ups[i] = at < vectors ? __ldcs(up_weights + at) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kUpBatch; ++i) {
      const int at = first + i * kWarp;
      const uint4 input = at < vectors ? __ldg(x + at) : uint4{};
      gate = dot<T>(gates[i], input, gate);
      up = dot<T>(ups[i], input, up);
    }
  }
  gate = lane_sum(gate);
  up = lane_sum(up);
  if (threadIdx.x % kWarp != 0) return;
  if (layer.gate_up_bias) {
    gate += float(layer.gate_up_bias[gate_row]);
    up += float(layer.gate_up_bias[gate_row + gate_rows]);
  }
  layer.hidden[int64_t{slot} * layer.width + column] = activate(gating, gate, up).value;
}

// A block for each token and `kDownRows` outputs; it sums over all of the token's experts.
template <typename T>
__global__ void __launch_bounds__(kDownThreads, 4) down_kernel(Layer<T> layer) {
  __shared__ float warp_sums[kDownThreads / kWarp][kDownRows];
  const int blocks_per_token = layer.hidden_size / kDownRows, token = blockIdx.x / blocks_per_token;
  const int first_row = blockIdx.x % blocks_per_token * kDownRows;
  const int vectors = layer.width / kVector, first_slot = token * layer.top_k;
  const auto rows_of = [&](int expert) {
    return layer.down + (int64_t{expert} * layer.hidden_size + first_row) * vectors;
  };

  const uint4* hidden =
      reinterpret_cast<const uint4*>(layer.hidden) + int64_t{first_slot} * vectors;
  const int items = layer.top_k * vectors;
  float sums[kDownRows] = {};
  for (int first = 0; first < items; first += kDownBatch * kDownThreads) {
    uint4 rows[kDownBatch][kDownRows];
    float weights[kDownBatch];
    int experts[kDownBatch];
#pragma unroll
    for (int i = 0; i < kDownBatch; ++i) {
      const int item = first + i * kDownThreads + threadIdx.x, slot = first_slot + item / vectors;
      experts[i] = item < items ? layer.ids[slot] : layer.ids.experts;
      weights[i] = item < items ? layer.weights[slot] : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < kDownBatch; ++i) {
      if (experts[i] == layer.ids.experts) continue;
      const uint4* source =
          rows_of(experts[i]) + (first + i * kDownThreads + threadIdx.x) % vectors;
#pragma unroll
      for (int row = 0; row < kDownRows; ++row) rows[i][row] = __ldcs(source + row * vectors);
    }
#if __CUDA_ARCH__ >= 900
    // This kernel starts before `up_kernel` ends, so that the loads above overlap with it.
    if (first == 0) cudaGridDependencySynchronize();
#endif
#pragma unroll
    for (int i = 0; i < kDownBatch; ++i) {
      if (experts[i] == layer.ids.experts) continue;
      const uint4 input = hidden[first + i * kDownThreads + threadIdx.x];
#pragma unroll
      for (int row = 0; row < kDownRows; ++row) {
        sums[row] += weights[i] * dot<T>(rows[i][row], input, 0.0f);
      }
    }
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

struct DecodeCall {
  const uint4 *x, *gate_up, *down;
  void *gate_up_bias, *down_bias, *expert_ids, *weights, *hidden, *y;
  Dtype dtype, weights_dtype;
  Activation activation;
  int id_bytes, tokens, top_k, experts, hidden_size, width;
  float scale, gate_limit, up_limit, up_offset, gate_cap, up_cap;

  void run(int device, cudaStream_t stream) const {
    if (tokens == 0) return;
    const CustomSilu custom{scale, gate_limit, up_limit, up_offset, gate_cap, up_cap};
    with_half_type(dtype, [&](auto element) {
      using T = decltype(element);
      const auto as_t = [](void* data) { return static_cast<T*>(data); };
      const Ids ids{expert_ids, id_bytes, experts};
      // clang-format off
      const Layer<T> layer{x, gate_up, down, as_t(gate_up_bias), as_t(down_bias), ids,
                           {weights, weights_dtype}, as_t(hidden), as_t(y), top_k, hidden_size,
                           width};
      // clang-format on
      const auto launch_up = [&](auto gating) {
        launch(up_kernel<T, decltype(gating)>, int64_t{tokens} * top_k * (width / kUpWarps),
               kUpWarps * kWarp, 0, stream, layer, gating);
      };
      if (activation == Activation::kRelu2) {
        launch_up(Relu2{});
      } else {
        with_gating(activation, custom, launch_up);
      }
      launch_down(device, stream, layer, tokens);
    });
  }
};

}  // namespace

MOEKIT_EXPORT(decode, DecodeCall, x, gate_up, down, gate_up_bias, down_bias, expert_ids, weights,
              hidden, y, dtype, weights_dtype, activation, id_bytes, tokens, top_k, experts,
              hidden_size, width, scale, gate_limit, up_limit, up_offset, gate_cap, up_cap)

}  // namespace moekit
