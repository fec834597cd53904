// Turns the packed strips of formats/layout.h into wgmma's left operand, in registers.
//
// A stage holds, for each strip, the lines that meet 128 bytes of a token, with the 128-byte
// swizzle, and the piece of the strip's head that belongs to them. Two warps share a strip. A lane
// takes 8 bytes, which are two neighbouring rows, from every fourth line, and these are its two
// rows of the operand. What a lane reads from a line fills its own registers with no shuffle, so
// the depth comes out in another order, in which hopper_rows.cu also puts the tokens.
#pragma once

#include "kernels/gpu_experts/cuda/codebook.cuh"
#include "kernels/gpu_experts/cuda/matrix.cuh"

namespace moekit::gpu_experts::strips {

// The operands of two products, which are half of a stage.
using Fragments = uint32_t[2][4];

// A shuffle that changes nothing. Without it, the compiler saves a register by computing the value
// again in every step.
__device__ __forceinline__ int kept(int value) { return __shfl_xor_sync(kAllLanes, value, 0); }

// A row of int8 tokens: the size of a step, and the sum of its values.
struct alignas(8) RowScale {
  float step;
  int sum;
};

// Where a lane works. Lanes 8 apart have the same rows of the gate and of the up projection.
struct Place {
  int quarter = threadIdx.x % 4;
  int is_second = threadIdx.x / 8 % 2;  // half of the strip
  // Its 16 bytes of a line. Half a warp reads pieces p and p + 4 of four lines, which the swizzle
  // spreads over all banks.
  int piece = 4 * is_second + threadIdx.x / kWarp % 2 * 2 + threadIdx.x / 16 % 2;
  int row = 4 * piece + threadIdx.x / 4 % 2 * 2;

  int offset = kept(quarter * kLineBytes + (piece ^ quarter) * 16 + row % 4 * 4);
  // Turns a line's choices so that this lane's nibble counts tables of 128 bytes.
  int choice_turn = kept(4 * piece + 32 - 7);
  int table_copy = kept(threadIdx.x % 8 * 16);

  // Its words of line 4 * index + quarter.
  __device__ __forceinline__ uint2 words(const char* lines, int index) const {
    return *reinterpret_cast<const uint2*>(lines + (offset ^ index % 2 * 64) +
                                           4 * index * kLineBytes);
  }
};

// Where one 16-byte piece of a stage's head comes from: offset + (step >> shift) * stride.
struct HeadSource {
  int offset, stride, shift;
};

struct Int8 {
  using Element = int8_t;
  static constexpr int kLines = 32, kHeadBytes = 0, kStages = 4, kZero = kInt8Zero;
  struct Tables {};

  static __device__ __forceinline__ void decode(const Strips&, const Tables&, const Place& place,
                                                const char* lines, const char*, int half,
                                                Fragments& a) {
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const uint2 words = place.words(lines, 4 * half + index);
      a[index / 2][index % 2 * 2] = words.x;
      a[index / 2][index % 2 * 2 + 1] = words.y;
    }
  }
};

struct Int4 {
  using Element = int8_t;
  static constexpr int kLines = 16, kHeadBytes = 4 * kLines, kStages = 5, kZero = kInt4Zero;
  // Eight lanes load at once, and each has a copy in banks of its own.
  struct Tables {
    uint4 levels[16][8];
  };

  static __device__ __forceinline__ HeadSource head_source(const Strips&, int piece) {
    return {kChoicesOffset + 16 * piece, kHeadBytes, 0};
  }

  static __device__ __forceinline__ void decode(const Strips&, const Tables& tables,
                                                const Place& place, const char* lines,
                                                const char* head, int half, Fragments& a) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int index = 2 * half + i;
      const uint32_t choices = reinterpret_cast<const uint32_t*>(head)[4 * index + place.quarter];
      const int offset = __funnelshift_r(choices, choices, place.choice_turn) & 15 << 7;
      const char* levels = reinterpret_cast<const char*>(tables.levels);
      const uint4 table = *reinterpret_cast<const uint4*>(levels + (offset | place.table_copy));
      const uint2 words = place.words(lines, index);
      const uint2 upper = look_up_7_bits(table, words.x), lower = look_up_7_bits(table, words.y);
      a[i][0] = upper.x, a[i][1] = lower.x, a[i][2] = upper.y, a[i][3] = lower.y;
    }
  }
};

// All five group formats. A weight is computed in float32 and rounded once, to `T`.
template <typename T>
struct Groups {
  using Element = T;
  // The head has two groups' scales, and then their offsets, zero points or units.
  static constexpr int kLines = 8, kHeadBytes = 256, kStages = 6;
  struct Tables {};

  static __device__ __forceinline__ HeadSource head_source(const Strips& matrix, int piece) {
    if (piece < 8) return {16 * piece, 128, 0};
    return {matrix.extras + 16 * (piece - 8), matrix.extras_stride, matrix.extras_shift};
  }

  // Half of a stage is one group.
  static __device__ __forceinline__ void decode(const Strips& matrix, const Tables&,
                                                const Place& place, const char* lines,
                                                const char* head, int group, Fragments& a) {
    const uint32_t* pairs = reinterpret_cast<const uint32_t*>(head) + place.row / 2;
    const uint2 words = place.words(lines, group);
    const uint32_t first = pairs[16 * group];
    float2 scales = read_pair(matrix, first), offsets;
    const Format format = Format(matrix.format);
    const uint4 levels{matrix.table0, matrix.table1, matrix.table2, matrix.table3};
    const auto with_table = [&](auto look_up, float zero) {
      from_levels(look_up(levels, words.x), zero, scales.x, a, 0);
      from_levels(look_up(levels, words.y), zero, scales.y, a, 1);
    };
    if (format == Format::kGroup4) return with_table(look_up_7_bits, kGroup4Zero);
    if (format == Format::kGroup4Wide) return with_table(look_up, kInt8Zero);
    const uint32_t extras[] = {pairs[32], pairs[48]};
    const auto byte = [](uint32_t bytes, int index) { return above_32768(bytes, index) - 32768; };
    if (format == Format::kGroup4K) {
      const float2 scale_units = unpack<half>(extras[0]), offset_units = unpack<half>(extras[1]);
      scales = {byte(first, 0) * scale_units.x, byte(first, 2) * scale_units.y};
      offsets = {byte(first, 1) * offset_units.x, byte(first, 3) * offset_units.y};
    } else if (format == Format::kGroup4Zero) {
      offsets = {-byte(extras[0], group) * scales.x, -byte(extras[0], 2 + group) * scales.y};
    } else {
      offsets = read_pair(matrix, extras[group]);
    }
    from_nibbles(words.x, scales.x, offsets.x, a, 0);
    from_nibbles(words.y, scales.y, offsets.y, a, 1);
  }

 private:
  static __device__ __forceinline__ float2 read_pair(const Strips& matrix, uint32_t bits) {
    return matrix.scale_type == Dtype::kFloat16 ? unpack<half>(bits) : unpack<nv_bfloat16>(bits);
  }

  // 128 + byte `index`, which is below 128, with no conversion.
  static __device__ __forceinline__ float above_128(uint32_t bytes, int index) {
    return __uint_as_float(permute(bytes, 0x43000000, 0x7044 | index << 8));
  }

  static __device__ __forceinline__ float above_32768(uint32_t bytes, int index) {
    return __uint_as_float(permute(bytes, 0x47000000, 0x7404 | index << 4));
  }

  // Pair p of a word's 8 weights goes to register p % 2 of the group's product p / 2.
  static __device__ __forceinline__ uint32_t& target(Fragments& a, int row, int pair) {
    return a[pair / 2][pair % 2 * 2 + row];
  }

  static __device__ __forceinline__ void from_levels(uint2 levels, float zero, float scale,
                                                     Fragments& a, int row) {
    const float base = -(32768 + zero) * scale;  // Exact, since a scale has at most 11 bits.
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const uint32_t bytes = pair % 2 ? levels.y : levels.x;
      target(a, row, pair) = pack<T>(fmaf(above_32768(bytes, pair / 2), scale, base),
                                     fmaf(above_32768(bytes, pair / 2 + 2), scale, base));
    }
  }

  static __device__ __forceinline__ void from_nibbles(uint32_t word, float scale, float offset,
                                                      Fragments& a, int row) {
    const float base = fmaf(-128, scale, offset);
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const uint32_t bytes = word >> pair / 2 * 4 & 0x0f0f0f0f;
      target(a, row, pair) = pack<T>(fmaf(above_128(bytes, pair % 2 * 2), scale, base),
                                     fmaf(above_128(bytes, pair % 2 * 2 + 1), scale, base));
    }
  }
};

// Where the group formats need pair `index` of a token: each 16 pairs are transposed as 4 x 4.
__host__ __device__ constexpr int interleaved(int index) {
  return (index & ~15) | (index & 3) << 2 | (index >> 2 & 3);
}

}  // namespace moekit::gpu_experts::strips
