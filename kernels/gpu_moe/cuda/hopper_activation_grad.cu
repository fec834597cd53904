// dy @ down for gathered tokens. Its epilogue recomputes the activations, and gives the gradient of
// the pre-activations, the weighted activations and each tile's part of the routing gradient.

#include "kernels/gpu_moe/cuda/activation.cuh"
#include "kernels/gpu_moe/cuda/calls.cuh"
#include "kernels/gpu_moe/cuda/hopper_gemm.cuh"

namespace moekit {
namespace {

constexpr int kSumThreads = 256;

struct Tensors {
  uint4* d_pre;
  uint4* weighted;
  const uint4* pre;  // laid out by hopper_up.cu
  Floats weights;
  float* partial_dots;  // [n_tiles, slots], by slot
  int width;
};

template <typename T, typename G>
struct ActivationGrad {
  using Element = T;
  static constexpr Left kLeft = Left::kTokens;
  static constexpr Right kRight = Right::kColumns;

  Operands operands;
  Tensors tensors;
  G gating;

  __device__ __forceinline__ void finish(const Tile& tile, Sums& sums, Store& store) const {
    const int rows = tile.count - warp_row(tile), first = tile.n * kTileN;
    if (rows <= 0) return;
    const int lane = threadIdx.x % kWarp, stride = tensors.width / 8;  // in 16-byte pieces
    const uint4* pre =
        tensors.pre + int64_t{tile.start + lane_row(tile, 0)} * 2 * stride + first / 4 + lane % 4;
    const int64_t row_start = int64_t{tile.start + warp_row(tile) + lane / 8} * stride;
    uint4* d_pre = tensors.d_pre + 2 * row_start + first / 8 + lane % 8;
    uint4* weighted = tensors.weighted + row_start + first / 8 + lane % 8;
    int columns = min(kTileN, tensors.width - first);  // that are left
    // Loads a group of 16 columns of this lane's upper or lower row.
    const auto load = [&](int half, int group) {
      const bool is_real = lane / 4 + 8 * half < rows && 16 * group < columns;
      return is_real ? __ldcs(pre + half * 16 * stride + 4 * group) : uint4{};
    };

    uint4 saved[2][4];
    int slots[2];
    float scales[2], dots[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row(tile, half);
      slots[half] = row < tile.count ? operands.routing.order[tile.start + row] : -1;
#pragma unroll
      for (int group = 0; group < 4; ++group) saved[half][group] = load(half, group);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scales[half] = slots[half] < 0 ? 0.0f : tensors.weights[slots[half]];
    }

    // A real loop, which shifts the sums down each turn: unrolled, the registers spill.
#pragma unroll 1
    for (; columns > 0; columns -= kBoxColumns, pre += 16, d_pre += 8, weighted += 8) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        __syncwarp();
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          uint32_t results[3][4];
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const int group = 2 * side + i / 2;
            uint4& piece = saved[half][group];
            const float2 gate = unpack<T>(i % 2 ? piece.y : piece.x);
            const float2 up = unpack<T>(i % 2 ? piece.w : piece.z);
            // Refilled as soon as it is used up, a whole turn ahead of its next use.
            if (i % 2) piece = load(half, group + 4);
            const Activated low = activate(gating, gate.x, up.x);
            const Activated high = activate(gating, gate.y, up.y);
            const float *d = sums + 16 * side + 4 * i + 2 * half, scale = scales[half];
            dots[half] = fmaf(d[1], high.value, fmaf(d[0], low.value, dots[half]));
            results[0][i] = pack<T>(scale * d[0] * low.by_gate, scale * d[1] * high.by_gate);
            results[1][i] = pack<T>(scale * d[0] * low.by_up, scale * d[1] * high.by_up);
            results[2][i] = pack<T>(scale * low.value, scale * high.value);
          }
#pragma unroll
          for (int box = 0; box < 3; ++box) store.put(box, side, results[box]);
        }
        __syncwarp();
#pragma unroll
        for (int part = 0; part < 2; ++part) {
          const int row = 8 * half + 4 * part;
          if (row + lane / 8 < rows && lane % 8 * 8 < columns) {
            d_pre[2 * row * stride] = store.get(0, part);
            d_pre[(2 * row + 1) * stride] = store.get(1, part);
            weighted[row * stride] = store.get(2, part);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < 96; ++i) sums[i] = sums[i + 32];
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

__global__ void sum_dots_kernel(const float* partial_dots, int parts, Routing routing,
                                Floats sums) {
  const int slot = blockIdx.x * kSumThreads + threadIdx.x;
  if (slot >= routing.slots) return;
  float sum = 0.0f;
  if (routing.inverse[slot] < routing.offsets[routing.experts]) {
    for (int64_t part = 0; part < parts; ++part) sum += partial_dots[part * routing.slots + slot];
  }
  sums.set(slot, sum);
}

}  // namespace

void ActivationGradCall::run(int device, cudaStream_t stream) const {
  const Routing routing(table, slots, experts);
  const CUtensorMap right = stack_map(down, experts, hidden_size, width, kTileK);
  const Operands operands{{}, right, dy, hidden_size, ceil_div(width, kTileN), routing};
  const Tensors tensors{d_pre, weighted, pre, {weights, weights_dtype}, partial_dots, width};
  const CustomSilu custom{scale, gate_limit, up_limit, up_offset, gate_cap, up_cap};
  with_half_type(dtype, [&](auto element) {
    using T = decltype(element);
    with_gating(activation, custom, [&](auto gating) {
      launch_gemm(device, stream, ActivationGrad<T, decltype(gating)>{operands, tensors, gating});
    });
  });
  launch(sum_dots_kernel, ceil_div(slots, kSumThreads), kSumThreads, 0, stream, partial_dots,
         operands.n_tiles, routing, Floats{d_weights, weights_dtype});
}

MOEKIT_EXPORT(activation_grad, ActivationGradCall, dy, down, weights, d_weights, pre, d_pre,
              weighted, partial_dots, table, dtype, weights_dtype, activation, slots, experts,
              hidden_size, width, scale, gate_limit, up_limit, up_offset, gate_cap, up_cap)

}  // namespace moekit
