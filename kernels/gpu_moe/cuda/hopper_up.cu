// The gate and up projections of gathered tokens, with the activation as their epilogue.
//
// Only hopper_activation_grad.cu reads the pre-activations, so they are kept as the accumulators
// hold them and need no pass through shared memory. Each 16 columns of a row take four 16-byte
// pieces, and piece q holds the gate, then the up projection, of columns 2q, 2q+1, 2q+8 and 2q+9.

#include "kernels/gpu_moe/cuda/activation.cuh"
#include "kernels/gpu_moe/cuda/calls.cuh"
#include "kernels/gpu_moe/cuda/hopper_gemm.cuh"

namespace moekit {
namespace {

constexpr int kColumns = kTileN / 2;

template <typename T, typename G>
struct Up {
  using Element = T;
  static constexpr Left kLeft = Left::kTokens;
  static constexpr Right kRight = Right::kGateUp;

  Operands operands;
  CUtensorMap hidden;
  const T* bias;
  uint4* pre;
  int width;
  G gating;

  __device__ __forceinline__ void finish(const Tile& tile, Sums& sums, Store& store) const {
    constexpr int kUp = kColumns / 2;  // where the up projection starts in `sums`
    const int first = tile.n * kColumns, row = warp_row(tile);
    if (row >= tile.count) return;
    if (bias) {
      const T* gate_bias = bias + int64_t{tile.expert} * 2 * width + first;
      add_bias<T, 0, kColumns>(sums, gate_bias, width - first);
      add_bias<T, kColumns, kColumns>(sums, gate_bias + width, width - first);
    }
#pragma unroll
    for (int index = 0; index < kColumns / kBoxColumns; ++index) {
      const int column = first + index * kBoxColumns;
      Chunk chunk;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int at = 32 * index + 2 * i;
        chunk[i] = pack<T>(activate(gating, sums[at], sums[kUp + at]).value,
                           activate(gating, sums[at + 1], sums[kUp + at + 1]).value);
      }
      store.rows(chunk, hidden, InRows{column, row, tile.start, tile.count});
    }
    if (!pre) return;
    // Last, because the fence in `rows` would wait for these stores to complete.
#pragma unroll
    for (int index = 0; index < kColumns / kBoxColumns; ++index) {
      keep(tile, sums + 32 * index, sums + kUp + 32 * index, first + index * kBoxColumns);
    }
  }

  __device__ __forceinline__ void keep(const Tile& tile, const float* gate, const float* up,
                                       int column) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row(tile, half);
      uint4* to = pre + (int64_t{tile.start + row} * width + column) / 4 + threadIdx.x % 4;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int at = 8 * i + 2 * half;
        if (row < tile.count && column + 16 * i < width) {
          __stcs(to + 4 * i, {pack<T>(gate[at], gate[at + 1]), pack<T>(gate[at + 4], gate[at + 5]),
                              pack<T>(up[at], up[at + 1]), pack<T>(up[at + 4], up[at + 5])});
        }
      }
    }
  }
};

}  // namespace

void UpCall::run(int device, cudaStream_t stream) const {
  const Routing routing(table, slots, experts);
  const CUtensorMap right = stack_map(gate_up, 2 * experts, width, hidden_size, kColumns);
  const Operands operands{{}, right, x, hidden_size, ceil_div(width, kColumns), routing};
  const CUtensorMap result = ragged_map(hidden, width, width, kWarpRows);
  const CustomSilu custom{scale, gate_limit, up_limit, up_offset, gate_cap, up_cap};
  with_half_type(dtype, [&](auto element) {
    using T = decltype(element);
    with_gating(activation, custom, [&](auto gating) {
      using Problem = Up<T, decltype(gating)>;
      launch_gemm(device, stream,
                  Problem{operands, result, static_cast<const T*>(bias), pre, width, gating});
    });
  });
}

MOEKIT_EXPORT(up, UpCall, x, gate_up, bias, hidden, pre, table, dtype, activation, slots, experts,
              hidden_size, width, scale, gate_limit, up_limit, up_offset, gate_cap, up_cap)

}  // namespace moekit
