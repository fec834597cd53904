// How each format turns a lane's bytes of a step into products with 8 tokens.
//
// The weights are the mma's 16-row operand, twice over, and the tokens its 8-column one. A lane's
// bytes are fragments as they lie: tokens.cuh orders a token's values to match. A format has
//
//   read_head   the lane's scales or table choices, from global or shared memory
//   decode      the fragments, which serve any number of tokens
//   multiply    adds to `sums[2 * row + token]`, for the quad's rows and two tokens
#pragma once

#include "kernels/gpu_experts/cuda/codebook.cuh"
#include "kernels/gpu_experts/cuda/matrix.cuh"

namespace moekit::gpu_experts {

// The low bits of this float's mantissa count in ones, so adding to it converts to or from int.
constexpr float kRounder = 12582912.0f;
constexpr int kRounderBits = 0x4b400000;

// How a token is rounded.
enum class Rounding {
  kRotated,  // to int8 after the rotation, with one scale
  kGroups,   // to int8, with a scale for each 32
  kHalves,   // to float16, with one scale
  kE4m3,     // to e4m3, with one scale
};

// Which of a step's 64 columns a lane has, in the order of its bytes.
enum class Order {
  kLines,        // 4 from each 16
  kNibbles,      // 8 from each 32
  kInterleaved,  // the same 8, in the order of `look_up`
  kRows,         // 16 in a row
};

// A lane's part of one token's step, and the group scales of the two tokens whose sums it has.
template <typename F>
struct TokenStep {
  uint4 values[F::kValueBytes];
  float4 groups[2];  // For each group, its scale and then `F::token_term`.
};

template <typename F>
struct WeightStep {
  uint4 pieces[F::kLoads];
  typename F::Head head;
};

template <typename T>
__device__ __forceinline__ T read(const uint8_t* from) {
  return *reinterpret_cast<const T*>(from);
}

__device__ __forceinline__ uint32_t word_of(const uint4& words, int i) {
  return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

// The bytes of a step, as [half of the step][pair of rows][register].
struct ByteFragments {
  uint32_t a[2][2][4];

  __device__ __forceinline__ void set(int half, int row, uint2 bytes) {
    a[half][row / 2][row % 2] = bytes.x, a[half][row / 2][2 + row % 2] = bytes.y;
  }
  __device__ __forceinline__ void multiply(int half, const uint4& token, int (&sums)[8]) const {
    mma(sums, a[half][0], word_of(token, 2 * half), word_of(token, 2 * half + 1));
    mma(sums + 4, a[half][1], word_of(token, 2 * half), word_of(token, 2 * half + 1));
  }
};

struct Packed {
  static constexpr bool kByRows = false, kHasExtras = false;
  static constexpr int kValueBytes = 1, kHeadStart = 0;
};

struct Rotated : Packed {
  static constexpr Rounding kRounding = Rounding::kRotated;
  using Sum = int;

  template <typename F>
  static __device__ __forceinline__ void multiply(const ByteFragments& weights,
                                                  const TokenStep<F>& token, int (&sums)[8]) {
    weights.multiply(0, token.values[0], sums);
    weights.multiply(1, token.values[0], sums);
  }
};

struct Int8 : Rotated {
  static constexpr Order kOrder = Order::kLines;
  static constexpr int kLoads = 4, kHeadBytes = 0;
  struct Head {};

  static __device__ Head read_head(const uint8_t*, const uint8_t*, int, int) { return {}; }

  static __device__ __forceinline__ ByteFragments decode(const WeightStep<Int8>& step,
                                                         const Strips&, const Codebook&, int) {
    ByteFragments weights;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int half = i / 4, row = i % 4;
      weights.set(half, row,
                  {word_of(step.pieces[2 * half], row), word_of(step.pieces[2 * half + 1], row)});
    }
    return weights;
  }
};

struct Int4 : Rotated {
  static constexpr Order kOrder = Order::kInterleaved;
  static constexpr int kLoads = 2, kHeadStart = kChoicesOffset, kHeadBytes = 32;
  struct Head {
    uint32_t choices[2];
  };

  static __device__ Head read_head(const uint8_t* head, const uint8_t*, int, int part) {
    return {{read<uint32_t>(head + 4 * part), read<uint32_t>(head + 16 + 4 * part)}};
  }

  static __device__ __forceinline__ ByteFragments decode(const WeightStep<Int4>& step,
                                                         const Strips&, const Codebook& book,
                                                         int quad) {
    ByteFragments weights;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 table = book.table(step.head.choices[half] >> 4 * quad & 15);
#pragma unroll
      for (int row = 0; row < kQuadRows; ++row) {
        weights.set(half, row, look_up_7_bits(table, word_of(step.pieces[half], row)));
      }
    }
    return weights;
  }
};

struct Grouped : Packed {
  static constexpr Rounding kRounding = Rounding::kGroups;
  static constexpr int kLoads = 2, kHeadBytes = 128;
  using Sum = float;

  // A quad's 16-bit words, for each half of the step.
  struct Words {
    uint2 halves[2];

    static __device__ Words at(const uint8_t* words, int quad) {
      return {{read<uint2>(words + 8 * quad), read<uint2>(words + 64 + 8 * quad)}};
    }
    __device__ __forceinline__ uint32_t pair(int half, int row) const {
      return row < 2 ? halves[half].x : halves[half].y;
    }
    __device__ __forceinline__ float byte(int half, int row, int which) const {
      return __uint_as_float(permute(pair(half, row), kRounderBits, 0x7650 + row % 2 * 2 + which)) -
             kRounder;
    }
    template <typename T>
    __device__ __forceinline__ void widen(float (&values)[2][kQuadRows]) const {
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        const float2 two = unpack<T>(pair(i / 4, i % 4));
        values[i / 4][i % 4] = two.x, values[i / 4][i % 4 + 1] = two.y;
      }
    }
    __device__ __forceinline__ void widen(Dtype dtype, float (&values)[2][kQuadRows]) const {
      dtype == Dtype::kFloat16 ? widen<half>(values) : widen<nv_bfloat16>(values);
    }
  };

  // Calls `add(i, kRounder + sum, token's scale, token's term)` for each sum of one group.
  template <typename F, typename Add>
  static __device__ __forceinline__ void multiply_group(const ByteFragments& weights, int half,
                                                        const TokenStep<F>& token, Add add) {
    int sums[8];
#pragma unroll
    for (int& sum : sums) sum = kRounderBits;
    weights.multiply(half, token.values[0], sums);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float4& groups = token.groups[i % 2];
      add(i, __int_as_float(sums[i]), half ? groups.z : groups.x, half ? groups.w : groups.y);
    }
  }
};

// group4 and group4_wide.
struct Levels : Grouped {
  static constexpr Order kOrder = Order::kInterleaved;
  using Head = Words;
  struct Fragments : ByteFragments {
    float scales[2][kQuadRows];
  };

  static __device__ float token_term(float scale, int total, int zero) {
    return -(kRounder + total * zero) * scale;
  }

  static __device__ Head read_head(const uint8_t* head, const uint8_t*, int quad, int) {
    return Words::at(head, quad);
  }

  static __device__ __forceinline__ Fragments decode(const WeightStep<Levels>& step,
                                                     const Strips& m, const Codebook&, int) {
    const uint4 table{m.table0, m.table1, m.table2, m.table3};
    Fragments weights;
    const auto fill = [&](auto look) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        weights.set(i / 4, i % 4, look(word_of(step.pieces[i / 4], i % 4)));
    };
    if (Format(m.format) == Format::kGroup4Wide) {
      fill([&](uint32_t nibbles) { return look_up(table, nibbles); });
    } else {
      fill([&](uint32_t nibbles) { return look_up_7_bits(table, nibbles); });
    }
    step.head.widen(m.scale_type, weights.scales);
    return weights;
  }

  static __device__ __forceinline__ void multiply(const Fragments& weights,
                                                  const TokenStep<Levels>& token,
                                                  float (&sums)[8]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      multiply_group(weights, half, token, [&](int i, float sum, float scale, float term) {
        sums[i] = fmaf(fmaf(sum, scale, term), weights.scales[half][i / 2], sums[i]);
      });
    }
  }
};

// group4_offset, group4_zero and group4_k, whose weights are all `code * scale + offset`.
struct Affine : Grouped {
  static constexpr Order kOrder = Order::kNibbles;
  static constexpr bool kHasExtras = true;
  struct Head {
    Words first, extras;
  };
  struct Fragments : ByteFragments {
    float scales[2][kQuadRows], offsets[2][kQuadRows];
  };

  static __device__ float token_term(float scale, int total, int) { return total * scale; }

  // group4_zero has only 64 bytes of extras. The 64 after them are in the strip, and go unused.
  static __device__ Head read_head(const uint8_t* head, const uint8_t* extras, int quad, int) {
    return {Words::at(head, quad), Words::at(extras, quad)};
  }

  static __device__ __forceinline__ Fragments decode(const WeightStep<Affine>& step,
                                                     const Strips& m, const Codebook&, int) {
    Fragments weights;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t codes = word_of(step.pieces[i / 4], i % 4);
      weights.set(i / 4, i % 4, {codes & 0x0f0f0f0f, codes >> 4 & 0x0f0f0f0f});
    }
    const Head& head = step.head;
    if (Format(m.format) == Format::kGroup4K) {
      float units[2][kQuadRows];
      head.extras.widen<half>(units);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        weights.scales[i / 4][i % 4] = head.first.byte(i / 4, i % 4, 0) * units[0][i % 4];
        weights.offsets[i / 4][i % 4] = head.first.byte(i / 4, i % 4, 1) * units[1][i % 4];
      }
      return weights;
    }
    head.first.widen(m.scale_type, weights.scales);
    if (Format(m.format) == Format::kGroup4Offset) {
      head.extras.widen(m.scale_type, weights.offsets);
      return weights;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      weights.offsets[i / 4][i % 4] =
          -head.extras.byte(0, i % 4, i / 4) * weights.scales[i / 4][i % 4];
    }
    return weights;
  }

  static __device__ __forceinline__ void multiply(const Fragments& weights,
                                                  const TokenStep<Affine>& token,
                                                  float (&sums)[8]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      multiply_group(weights, half, token, [&](int i, float sum, float scale, float total) {
        sums[i] = fmaf(fmaf(sum, scale, -kRounder * scale), weights.scales[half][i / 2], sums[i]);
        sums[i] = fmaf(total, weights.offsets[half][i / 2], sums[i]);
      });
    }
  }
};

// e4m3 weights become float16, which holds them exactly.
struct Fp8 {
  static constexpr Rounding kRounding = Rounding::kHalves;
  static constexpr Order kOrder = Order::kRows;
  static constexpr bool kByRows = true, kHasExtras = false;
  static constexpr int kValueBytes = 2, kLoads = 4, kHeadBytes = kQuads * sizeof(float);
  using Sum = float;
  using Head = float;
  struct Fragments {
    uint32_t a[4][2][4];  // [quarter of the step][pair of rows][register]
    float scale;
  };

  static __device__ Head read_head(const uint8_t* head, const uint8_t*, int, int) {
    return read<float>(head);
  }

#if __CUDA_ARCH__ >= 890
  static constexpr float kShrinkage = 1;
  static __device__ __forceinline__ uint32_t widen(uint32_t bytes, int half) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bytes) : "h"(uint16_t(bytes >> 16 * half)));
    return bytes;
  }
#else
  // The bits move to float16's places, whose exponent has a bias that is greater by 8.
  static constexpr float kShrinkage = 256;
  static __device__ __forceinline__ uint32_t widen(uint32_t bytes, int half) {
    return permute(bytes, 0, half ? 0xb3a2 : 0x9180) << 7 & 0xbf80bf80;
  }
#endif

  static __device__ __forceinline__ Fragments decode(const WeightStep<Fp8>& step, const Strips&,
                                                     const Codebook&, int) {
    Fragments weights;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int quarter = i / 4, row = i % 4;
      const uint32_t bytes = word_of(step.pieces[row], quarter);
      weights.a[quarter][row / 2][row % 2] = widen(bytes, 0);
      weights.a[quarter][row / 2][2 + row % 2] = widen(bytes, 1);
    }
    weights.scale = step.head * kShrinkage;
    return weights;
  }

  static __device__ __forceinline__ void multiply(const Fragments& weights,
                                                  const TokenStep<Fp8>& token, float (&sums)[8]) {
    float products[8] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int quarter = i / 2;
      const uint4& values = token.values[quarter / 2];
      mma(products + i % 2 * 4, weights.a[quarter][i % 2], word_of(values, quarter % 2 * 2),
          word_of(values, quarter % 2 * 2 + 1));
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] = fmaf(products[i], weights.scale, sums[i]);
  }
};

// The FP8 tensor cores are twice as fast, which is worth the tokens' rounding if there are many.
struct Fp8ByFp8 : Fp8 {
  static constexpr Rounding kRounding = Rounding::kE4m3;
  static constexpr int kValueBytes = 1;
  struct Fragments : ByteFragments {
    float scale;
  };

  static __device__ __forceinline__ Fragments decode(const WeightStep<Fp8ByFp8>& step,
                                                     const Strips&, const Codebook&, int) {
    Fragments weights;
#pragma unroll
    for (int row = 0; row < kQuadRows; ++row) {
      weights.set(0, row, {step.pieces[row].x, step.pieces[row].y});
      weights.set(1, row, {step.pieces[row].z, step.pieces[row].w});
    }
    weights.scale = step.head;
    return weights;
  }

  static __device__ __forceinline__ void multiply(const Fragments& weights,
                                                  const TokenStep<Fp8ByFp8>& token,
                                                  float (&sums)[8]) {
    float products[8] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int half = i / 2;
      mma_e4m3(products + i % 2 * 4, weights.a[half][i % 2], word_of(token.values[0], 2 * half),
               word_of(token.values[0], 2 * half + 1));
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] = fmaf(products[i], weights.scale, sums[i]);
  }
};

// A stage of a warp of decode.cu has a step's pieces, and then a head for each half of the warp.
template <typename F>
constexpr int kWarpStageBytes = F::kLoads * kPieceBytes + 2 * kHeadAndExtras<F>;

// Calls `body` with a value of the struct above that reads `format`.
template <typename Body>
void with_format(int format, Body body) {
  if (format == kFp8) return body(Fp8{});
  if (format == kFp8ByFp8) return body(Fp8ByFp8{});
  switch (Format(format)) {
    case Format::kInt8:
      return body(Int8{});
    case Format::kInt4:
      return body(Int4{});
    case Format::kGroup4:
    case Format::kGroup4Wide:
      return body(Levels{});
    case Format::kGroup4Offset:
    case Format::kGroup4Zero:
    case Format::kGroup4K:
      return body(Affine{});
    default:
      throw std::runtime_error("the weights must be quantised");
  }
}

}  // namespace moekit::gpu_experts
