// Tensor maps of 16-bit matrices, which tell the tensor memory accelerator (TMA) what to copy.
// A box, the unit of a copy, is 64 columns wide and has the 128-byte swizzle in shared memory.
#pragma once

#include <cuda.h>

#include "kernels/base/cuda/runtime.cuh"

namespace moekit {

constexpr int kBoxColumns = 64;
constexpr int kBoxRowBytes = 128;
constexpr int kRaggedRows = 1 << 30;

// `strides` are in bytes, and leave out the first dimension's.
inline CUtensorMap encode_map(const void* data, int rank, const cuuint64_t* sizes,
                              const cuuint64_t* strides, const cuuint32_t* box,
                              CUtensorMapL2promotion fetch = CU_TENSOR_MAP_L2_PROMOTION_L2_256B) {
  // Looked up at run time, so that the library loads without a driver.
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault));
    if (!function) throw std::runtime_error("the driver is too old for tensor maps");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint32_t steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, const_cast<void*>(data), sizes, strides,
             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, fetch,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled returned " + std::to_string(status));
  }
  return map;
}

// A stack of matrices. Its coordinates are (column, row, matrix).
inline CUtensorMap stack_map(const void* data, int matrices, int rows, int columns, int box_rows,
                             CUtensorMapL2promotion fetch = CU_TENSOR_MAP_L2_PROMOTION_L2_256B) {
  const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(rows), cuuint64_t(matrices)};
  const cuuint64_t strides[] = {2 * sizes[0], 2 * sizes[0] * sizes[1]};
  const cuuint32_t box[] = {kBoxColumns, cuuint32_t(box_rows), 1};
  return encode_map(data, 3, sizes, strides, box, fetch);
}

// A matrix whose rows are clipped to one expert's, chosen at each copy: loads past the expert's
// last row give zeros, and stores there are dropped. With R = kRaggedRows, row r of an expert is at
//
//   (column, R - count + r, start + count, R).
//
// The second coordinate leaves its range exactly at r = count. The third moves to the expert, and
// the fourth takes R rows off again by wrapping round 2**64. Triton's ragged_tma has the same idea.
inline CUtensorMap ragged_map(const void* data, int columns, int stride, int box_rows) {
  const cuuint64_t row_bytes = 2 * cuuint64_t(stride);
  const cuuint64_t sizes[] = {cuuint64_t(columns), kRaggedRows, 0x7fff0000, 0x7fff0000};
  const cuuint64_t strides[] = {row_bytes, row_bytes, (cuuint64_t{1} << 35) - row_bytes};
  const cuuint32_t box[] = {kBoxColumns, cuuint32_t(box_rows), 1, 1};
  return encode_map(data, 4, sizes, strides, box);
}

// Coordinates in a `stack_map` and in a `ragged_map`.
struct InStack {
  int column, row, matrix;
};
struct InRows {
  int column, row, start, count;

  __device__ __forceinline__ operator int4() const {
    return {column, kRaggedRows - count + row, start + count, kRaggedRows};
  }
};

}  // namespace moekit
