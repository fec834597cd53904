// A matrix as strips of 32 rows, and where a lane finds its bytes of one.
//
// The kernels take a strip 64 columns at a time, which is a step. Lane `4 * quad + part` of a warp
// holds the rows `4 * quad` to `4 * quad + 3`, and a quarter of the step's columns. fp8 is stored
// by rows, but is read as if it had the same strips.
#pragma once

#include "kernels/formats/layout.h"
#include "kernels/gpu_experts/cuda/instructions.cuh"
#include "kernels/gpu_moe/cuda/common.cuh"

namespace moekit::gpu_experts {

// These stand in place of a `Format`. The second is the same weights, times e4m3 tokens.
constexpr int kFp8 = -1, kFp8ByFp8 = -2;
constexpr int kFp8Block = 128;
constexpr int kQuadRows = 4;
constexpr int kQuads = kStripRows / kQuadRows;

// The fields of _weights.py's Matrix. The table is `GroupCode::levels`.
struct Matrix {
  const uint8_t* data;
  const float *scales, *bias;
  int format, rows, columns, parts;
  Dtype scale_type;
  uint32_t table0, table1, table2, table3;
};

#define MOEKIT_MATRIX_FIELDS(m)                                                           \
  m.data, m.scales, m.bias, m.format, m.rows, m.columns, m.parts, m.scale_type, m.table0, \
      m.table1, m.table2, m.table3

// MOEKIT_EXPORT, for a list of fields that has macros in it.
#define MOEKIT_EXPORT_EXPANDED(...) MOEKIT_EXPORT(__VA_ARGS__)

// What the format has added to the weights that the integer mma gets.
static int zero_of(int format) {
  if (Format(format) == Format::kInt8) return kInt8Zero;
  return Format(format) == Format::kInt4 ? kInt4Zero : level_zero(Format(format));
}

static int depth_of(int format, int columns) {
  return round_up(columns, format < 0 ? kFp8Block : kDepthStep);
}

struct Strips : Matrix {
  int depth, steps, strips, zero;
  int strip_bytes, lines, extras;  // The last two are offsets in a strip.
  // A step's extras start `(step >> extras_shift) * extras_stride` bytes into them.
  int extras_shift, extras_stride;

  explicit Strips(const Matrix& matrix)
      : Matrix(matrix),
        depth(depth_of(format, columns)),
        steps(depth / kDepthStep),
        strips(ceil_div(rows * parts, kStripRows)),
        zero(zero_of(format)),
        strip_bytes(format < 0 ? 0 : moekit::strip_bytes(Format(format), depth)),
        lines(format < 0 ? 0 : lines_offset(Format(format), depth)),
        extras(extras_offset(depth)),
        extras_shift(Format(format) == Format::kGroup4K ? 2 : 0),
        extras_stride(Format(format) == Format::kGroup4Zero ? 64 : 128) {}

  __device__ const uint8_t* strip(int expert, int index) const {
    return data + (int64_t{expert} * strips + index) * strip_bytes;
  }

  __device__ int64_t expert_bytes() const {
    return format < 0 ? int64_t{rows} * parts * depth : int64_t{strips} * strip_bytes;
  }

  // The part, and the row within it, of a strip's row. Padding repeats the last row.
  __device__ int2 locate(int strip, int row) const {
    if (parts == 1) return {0, min(strip * kStripRows + row, rows - 1)};
    return {row / kGateRows, min(strip * kGateRows + row % kGateRows, rows - 1)};
  }
  __device__ int64_t row_index(int expert, int strip, int row) const {
    const int2 at = locate(strip, row);
    return (int64_t{expert} * parts + at.x) * rows + at.y;
  }
  __device__ float bias_of(int expert, int strip, int row) const {
    return bias ? __ldg(bias + row_index(expert, strip, row)) : 0.0f;
  }
};

// A step is kLoads pieces of 16 bytes for each lane, and a head of scales or table choices.
template <typename F, bool kByRows = F::kByRows>
struct Cursor {
  const uint8_t *strip, *first;

  __device__ Cursor(const Strips& m, int expert, int index, int quad, int part)
      : strip(pinned(m.strip(expert, index))),
        first(pinned(strip + m.lines + part * kLineBytes + quad * 16)) {}

  __device__ bool has_piece(int) const { return true; }
  __device__ const uint8_t* piece(int step, int i) const {
    return first + (int64_t{step} * F::kLoads + i) * (4 * kLineBytes);
  }
  __device__ const uint8_t* head(int step) const {
    return strip + F::kHeadStart + int64_t{step} * F::kHeadBytes;
  }
  __device__ const uint8_t* extras(const Strips& m, int step) const {
    return strip + m.extras + (step >> m.extras_shift) * m.extras_stride;
  }
};

// A piece is 16 columns of one row, and the head is the lane's block scale.
template <typename F>
struct Cursor<F, true> {
  const uint8_t* first;
  const float* scales;
  int depth, rows_left;

  __device__ Cursor(const Strips& m, int expert, int index, int quad, int part) {
    const int2 at = m.locate(index, quad * kQuadRows);
    const int64_t matrix = int64_t{expert} * m.parts + at.x;
    first = pinned(m.data + (matrix * m.rows + at.y) * m.depth + part * 16);
    scales = m.scales + (matrix * ceil_div(m.rows, kFp8Block) + at.y / kFp8Block) * (m.steps / 2);
    depth = m.depth, rows_left = m.rows - at.y;
  }

  // The rows past the matrix's last are not read, and nothing uses their sums.
  __device__ bool has_piece(int i) const { return i < rows_left; }
  __device__ const uint8_t* piece(int step, int i) const {
    return first + uint32_t(i * depth + step * kDepthStep);
  }
  __device__ const uint8_t* head(int step) const {
    return reinterpret_cast<const uint8_t*>(scales + (step >> 1));
  }
  __device__ const uint8_t* extras(const Strips&, int) const { return nullptr; }
};

// In shared memory, a step is kLoads of these, each with a piece for every lane.
constexpr int kPieceBytes = kWarp * 16;

// The swizzle avoids bank conflicts. It keeps each sector's halves together, without which a copy
// runs at half the rate.
template <typename F>
__device__ __forceinline__ int piece_place(int quad, int part) {
  return F::kByRows ? quad * 64 + part * 16 : part * kLineBytes + (quad ^ 2 * part) * 16;
}

template <typename F>
constexpr int kHeadAndExtras = F::kHeadBytes * (F::kHasExtras ? 2 : 1);

}  // namespace moekit::gpu_experts
