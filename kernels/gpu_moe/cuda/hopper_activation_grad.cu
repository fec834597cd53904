// dy @ down for gathered tokens. Its epilogue recomputes the activations, and gives the gradient of
// the pre-activations, the weighted activations and each tile's share of the routing gradient.

#include "kernels/gpu_moe/cuda/activation.cuh"
#include "kernels/gpu_moe/cuda/hopper_gemm.cuh"

namespace moekit {
namespace {

constexpr int kChunks = kTileN / kBoxColumns;
constexpr int kSumThreads = 256;

struct Tensors {
  CUtensorMap results[3];  // the gradients of the gate and of up, and the weighted activations
  const uint4* pre;  // laid out by hopper_up.cu
  Floats weights;
  float* partial_dots;  // [n_tiles, slots], by slot
  int width;
};

template <typename T, int kActivation>
struct ActivationGrad {
  using Element = T;
  static constexpr Left kLeft = Left::kTokens;
  static constexpr Right kRight = Right::kColumns;

  Operands operands;
  Tensors tensors;

  __device__ __forceinline__ const uint4* pre_at(const Tile& tile, int row, int column) const {
    return tensors.pre + (int64_t{tile.start + row} * tensors.width + column) / 4;
  }

  __device__ __forceinline__ void prefetch(const Tile& tile) const {
    const int lane = threadIdx.x % kWarp, row = warp_row(tile) + lane, first = tile.n * kTileN;
    if (lane < kWarpRows && row < tile.count) {
      ptx::prefetch_l2(pre_at(tile, row, first), 4 * min(kTileN, tensors.width - first));
    }
    __syncwarp();
  }

  // Loads 16 columns of this lane's upper or lower row.
  __device__ __forceinline__ uint4 load(const Tile& tile, int half, int column) const {
    const int row = lane_row(tile, half);
    const bool is_real = row < tile.count && column < tensors.width;
    return is_real ? __ldcs(pre_at(tile, row, column) + threadIdx.x % 4) : uint4{};
  }

  __device__ __forceinline__ void finish(const Tile& tile, Sums& sums, Store& store) const {
    const int first = tile.n * kTileN;
    if (warp_row(tile) >= tile.count) return;
    uint4 saved[2][4];
    int slots[2];
    float scales[2], dots[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row(tile, half);
      slots[half] = row < tile.count ? operands.routing.order[tile.start + row] : -1;
#pragma unroll
      for (int i = 0; i < 4; ++i) saved[half][i] = load(tile, half, first + 16 * i);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scales[half] = slots[half] < 0 ? 0.0f : tensors.weights[slots[half]];
    }

    // Eight rows at a time, because three results of sixteen would not fit in the registers.
#pragma unroll
    for (int part = 0; part < 2 * kChunks; ++part) {
      const int half = part % 2, index = part / 2, column = first + index * kBoxColumns;
      const float scale = scales[half];
      uint32_t results[3][8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        uint4& piece = saved[half][i / 2];
        const float2 gate = unpack<T>(i % 2 ? piece.y : piece.x);
        const float2 up = unpack<T>(i % 2 ? piece.w : piece.z);
        const Activated low = activate<kActivation>(gate.x, up.x);
        const Activated high = activate<kActivation>(gate.y, up.y);
        const float* d = sums + 32 * index + 4 * i + 2 * half;
        dots[half] = fmaf(d[1], high.value, fmaf(d[0], low.value, dots[half]));
        results[0][i] = pack<T>(scale * d[0] * low.by_gate, scale * d[1] * high.by_gate);
        results[1][i] = pack<T>(scale * d[0] * low.by_up, scale * d[1] * high.by_up);
        results[2][i] = pack<T>(scale * low.value, scale * high.value);
        // Refilled as soon as it is used up, two parts ahead of its next use.
        if (i % 2 && index + 1 < kChunks) piece = load(tile, half, column + kBoxColumns + i / 2 * 16);
      }
      store.half_rows(results, tensors.results,
                      {column, warp_row(tile) + 8 * half, tile.start, tile.count});
    }

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float dot = lane_sum<4>(dots[half]);
      if (threadIdx.x % 4 == 0 && slots[half] >= 0) {
        tensors.partial_dots[int64_t{tile.n} * operands.routing.slots + slots[half]] = dot;
      }
    }
  }
};

__global__ void sum_dots_kernel(const float* partial_dots, int parts, Routing routing, Floats sums) {
  const int slot = blockIdx.x * kSumThreads + threadIdx.x;
  if (slot >= routing.slots) return;
  float sum = 0.0f;
  if (routing.inverse[slot] < routing.offsets[routing.experts]) {
    for (int64_t part = 0; part < parts; ++part) sum += partial_dots[part * routing.slots + slot];
  }
  sums.set(slot, sum);
}

}  // namespace

MOEKIT_EXPORT moekit_activation_grad(int device, cudaStream_t stream, const void* dy,
                                     const void* down, const uint4* pre, void* weights, int* table,
                                     uint16_t* d_pre, void* weighted, float* partial_dots,
                                     void* d_weights, int dtype, int weights_dtype, int activation,
                                     int slots, int experts, int hidden_size, int width) {
  return on_device(device, [&] {
    const Operands operands{{},
                            stack_map(down, experts, hidden_size, width, kTileK),
                            dy,
                            hidden_size,
                            ceil_div(width, kTileN),
                            Routing(table, slots, experts)};
    const Tensors tensors{{ragged_map(d_pre, width, 2 * width, kWarpRows / 2),
                          ragged_map(d_pre + width, width, 2 * width, kWarpRows / 2),
                          ragged_map(weighted, width, width, kWarpRows / 2)},
                          pre,
                          {weights, weights_dtype},
                          partial_dots,
                          width};
    with_half_type(dtype, [&](auto element) {
      using T = decltype(element);
      with_activation(activation, [&](auto kind) {
        launch_gemm(device, stream, ActivationGrad<T, decltype(kind)::value>{operands, tensors});
      });
    });
    launch(sum_dots_kernel, ceil_div(slots, kSumThreads), kSumThreads, 0, stream, partial_dots,
           operands.n_tiles, operands.routing, Floats{d_weights, weights_dtype});
  });
}

}  // namespace moekit
