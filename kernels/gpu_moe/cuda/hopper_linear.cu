// The products with no activation: the down projection, the input's gradient and the weights'.

#include "kernels/gpu_moe/cuda/calls.cuh"
#include "kernels/gpu_moe/cuda/hopper_gemm.cuh"

namespace moekit {
namespace {

constexpr int kChunks = kTileN / kBoxColumns;

template <typename T, Right kWeights>
struct Project {
  using Element = T;
  static constexpr Left kLeft = Left::kRows;
  static constexpr Right kRight = kWeights;

  Operands operands;
  CUtensorMap result;
  const T* bias;
  int width;

  __device__ __forceinline__ void finish(const Tile& tile, Sums& sums, Store& store) const {
    const int first = tile.n * kTileN, row = warp_row(tile);
    if (row >= tile.count) return;
    if (bias)
      add_bias<T, 0, kTileN>(sums, bias + int64_t{tile.expert} * width + first, width - first);
#pragma unroll
    for (int index = 0; index < kChunks; ++index) {
      Chunk chunk;
      pack_chunk<T>(sums, index, chunk);
      store.rows(chunk, result, InRows{first + index * kBoxColumns, row, tile.start, tile.count});
    }
  }
};

// The gathered operand is always the left, which is the smaller, so one gradient is transposed.
template <typename T, bool kTranspose>
struct WeightGrad {
  using Element = T;
  static constexpr Left kLeft = Left::kTokenColumns;
  static constexpr Right kRight = Right::kRows;

  Operands operands;
  CUtensorMap result;

  __device__ __forceinline__ void finish(const Tile& tile, Sums& sums, Store& store) const {
#pragma unroll
    for (int index = 0; index < kChunks; ++index) {
      const int n = tile.n * kTileN + index * kBoxColumns;
      Chunk chunk;
      pack_chunk<T>(sums, index, chunk);
      if constexpr (kTranspose) {
        store.columns(chunk, result, {tile.m, n, tile.expert});
      } else {
        store.rows(chunk, result, InStack{n, warp_row(tile), tile.expert});
      }
    }
  }
};

}  // namespace

void ProjectCall::run(int device, cudaStream_t stream) const {
  const Routing routing(table, slots, experts);
  const CUtensorMap left = ragged_map(inputs, depth, depth, kGroupRows);
  const CUtensorMap right = transpose ? stack_map(weights, experts, width, depth, kTileN / 2)
                                      : stack_map(weights, experts, depth, width, kTileK);
  const Operands operands{left, right, nullptr, depth, ceil_div(width, kTileN), routing};
  const CUtensorMap map = ragged_map(result, width, width, kWarpRows);
  with_half_type(dtype, [&](auto element) {
    using T = decltype(element);
    const T* biases = static_cast<const T*>(bias);
    if (transpose) {
      launch_gemm(device, stream, Project<T, Right::kWeights>{operands, map, biases, width});
    } else {
      launch_gemm(device, stream, Project<T, Right::kColumns>{operands, map, biases, width});
    }
  });
}

void WeightGradCall::run(int device, cudaStream_t stream) const {
  const Routing routing(table, slots, experts);
  const CUtensorMap right = ragged_map(by_row, row_width, row_width, kTileK);
  const Operands operands{{}, right, by_token, token_width, ceil_div(row_width, kTileN), routing};
  with_half_type(dtype, [&](auto element) {
    using T = decltype(element);
    if (transpose) {
      const CUtensorMap map = stack_map(result, experts, row_width, token_width, kBoxColumns);
      launch_gemm(device, stream, WeightGrad<T, true>{operands, map});
    } else {
      const CUtensorMap map = stack_map(result, experts, token_width, row_width, kWarpRows);
      launch_gemm(device, stream, WeightGrad<T, false>{operands, map});
    }
  });
}

MOEKIT_EXPORT(project, ProjectCall, inputs, weights, bias, result, table, dtype, transpose, slots,
              experts, depth, width)
MOEKIT_EXPORT(weight_grad, WeightGradCall, by_token, by_row, result, table, dtype, transpose, slots,
              experts, token_width, row_width)

}  // namespace moekit
