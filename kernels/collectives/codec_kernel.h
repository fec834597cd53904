// The kernel, written once on vectors. Each ISA's file supplies `V`, with the loads and stores of
// codes that compilers do badly. Unrolled loops keep a block in registers.
#pragma once

#include <cfloat>

#include "kernels/base/cpu/simd/minifloat.h"
#include "kernels/collectives/codec.h"

namespace moekit::collectives {
namespace {

constexpr int32_t kNan = 0x7fc00000;

// Rounds to even. A NaN must be kNan, whose rounding cannot carry.
MOEKIT_INLINE I32 to_bfloat16(F32 value) {
  return I32((U32(value) + 0x7fff + ((U32(value) >> 16) & 1)) >> 16);
}

// A block has so many instructions that the CPU cannot look far enough ahead by itself.
template <int kBytes>
MOEKIT_INLINE void prefetch(const void* block) {
  constexpr int kBlocksAhead = 8, kLine = 64;
  for (int offset = 0; offset < kBytes; offset += kLine) {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(block) + kBlocksAhead * kBytes + offset;
    __builtin_prefetch(reinterpret_cast<const void*>(ahead));
  }
}

struct E8m0Table {
  float values[256] = {};

  constexpr E8m0Table() {
    values[0] = 0x1p-127f;
    for (int exponent = 1; exponent < 255; ++exponent) values[exponent] = 2 * values[exponent - 1];
    values[255] = __builtin_nanf("");
  }
};

constexpr E8m0Table kE8m0;

template <typename V, Code kCode, bool kMx>
class Codec {
 public:
  static void run(const Job& shared_job, int64_t first, int64_t last) {
    const Job job = shared_job;  // A copy cannot alias the bytes that are stored.
    const int64_t per_row = (job.width + kBlock - 1) / kBlock;
    const int64_t item = size_of(job.dense);
    for (int64_t row = first / per_row; row * per_row < last; ++row) {
      if (job.sources == 0 && row == job.skip) continue;
      const int64_t left = job.count - row * job.width;
      const int64_t valid = left < job.width ? left : job.width;
      const int64_t begin = first > row * per_row ? first - row * per_row : 0;
      const int64_t end = last < (row + 1) * per_row ? last - row * per_row : per_row;
      for (int64_t block = begin; block < end; ++block) {
        const int64_t column = block * kBlock, at = row * job.width + column;
        const int64_t present = valid > column ? valid - column : 0;
        const Place place = {
            job.x && present ? static_cast<const uint8_t*>(job.x) + at * item : nullptr,
            job.residual && present ? job.residual + at : nullptr,
            job.out && present ? static_cast<uint8_t*>(job.out) + at * item : nullptr,
            row * job.pitch + column,
            row * job.pitch + per_row * kBlock + block * kScaleBytes,
        };
        if (present >= kBlock) {
          whole_block(job, place);
        } else {
          short_block(shared_job, place, present, item);
        }
      }
    }
  }

 private:
  using Fp8 = Minifloat<kCode == Code::kE4m3 ? 4 : 5, kCode == Code::kE4m3 ? 3 : 2>;

  static constexpr int kVectors = kBlock / kLanes;
  static constexpr int kVectorsPerGroup = (kMx ? kMxGroup : kBlock) / kLanes;
  static constexpr float kLargest = kCode == Code::kInt8 ? 127 : kCode == Code::kE4m3 ? 448 : 57344;
  static constexpr int kLargestExponent = kCode == Code::kE4m3 ? 8 : 15;

  using Block = F32[kVectors];

  // One block's dense values, and where its codes and scales lie from the first packet's start.
  struct Place {
    const uint8_t* x;
    float* residual;
    uint8_t* out;
    int64_t codes;
    int64_t scales;
  };

  static MOEKIT_INLINE void whole_block(const Job& job, const Place& place) {
    Block values = {};
    int source = 0;
    if (job.target) {
      read_dense(job.dense, place.x, values);
    } else {
      read_packet(job, place, source++, values, [](F32, F32 next) { return next; });
    }
    if (job.residual) {
      MOEKIT_UNROLL
      for (int i = 0; i < kVectors; ++i) values[i] += load<F32>(place.residual + i * kLanes);
    }
    for (; source < job.sources; ++source) {
      if (source == job.skip) continue;
      // In max and min, NaN wins, and of two zeros the earlier does.
      if (job.op == Op::kSum) {
        read_packet(job, place, source, values, [](F32 a, F32 b) { return a + b; });
      } else if (job.op == Op::kMax) {
        read_packet(job, place, source, values,
                    [](F32 a, F32 b) { return ((b > a) | (b != b)) ? b : a; });
      } else {
        read_packet(job, place, source, values,
                    [](F32 a, F32 b) { return ((b < a) | (b != b)) ? b : a; });
      }
    }
    if (job.target) {
      write_packet(job, place, values);
    } else {
      write_dense(job.dense, job.factor, values, place.out);
    }
  }

  // Goes through padded copies, so that nothing past a tensor's end is touched.
  __attribute__((noinline)) static void short_block(const Job& job, Place place, int64_t present,
                                                    int64_t item) {
    uint8_t dense[kBlock * sizeof(float)] = {};
    float residual[kBlock] = {};
    if (place.x) __builtin_memcpy(dense, place.x, present * item);
    if (place.residual) __builtin_memcpy(residual, place.residual, present * sizeof(float));
    whole_block(job, {dense, residual, dense, place.codes, place.scales});
    if (place.residual) __builtin_memcpy(place.residual, residual, present * sizeof(float));
    if (place.out) __builtin_memcpy(place.out, dense, present * item);
  }

  static MOEKIT_INLINE void read_dense(Dtype type, const uint8_t* from, Block& values) {
    type == Dtype::kFloat32 ? prefetch<4 * kBlock>(from) : prefetch<2 * kBlock>(from);
    if (type == Dtype::kBfloat16) {
      MOEKIT_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        values[i] = F32(load_widened(from + 2 * i * kLanes) << 16);
      }
    } else if (type == Dtype::kFloat16) {
      MOEKIT_UNROLL
      for (int i = 0; i < kVectors; ++i) values[i] = load_float16(from + 2 * i * kLanes);
    } else {
      MOEKIT_UNROLL
      for (int i = 0; i < kVectors; ++i) values[i] = load<F32>(from + 4 * i * kLanes);
    }
  }

  static MOEKIT_INLINE void write_dense(Dtype type, float factor, Block& values, uint8_t* to) {
    type == Dtype::kFloat32 ? prefetch<4 * kBlock>(to) : prefetch<2 * kBlock>(to);
    MOEKIT_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      // One NaN for all, so that ranks on different CPUs end with the same bits.
      values[i] = values[i] == values[i] ? values[i] * factor : bit_cast<float>(kNan);
    }
    if (type == Dtype::kBfloat16) {
      MOEKIT_UNROLL
      for (int i = 0; i < kVectors; i += 2) {
        V::store_uint16(to + 2 * i * kLanes, to_bfloat16(values[i]), to_bfloat16(values[i + 1]));
      }
    } else if (type == Dtype::kFloat16) {
      MOEKIT_UNROLL
      for (int i = 0; i < kVectors; ++i) store_float16(to + 2 * i * kLanes, values[i]);
    } else {
      MOEKIT_UNROLL
      for (int i = 0; i < kVectors; ++i) store(to + 4 * i * kLanes, values[i]);
    }
  }

  template <typename Combine>
  static MOEKIT_INLINE void read_packet(const Job& job, const Place& place, int source,
                                        Block& values, Combine combine) {
    const uint8_t* packet = job.source + source * job.pitch;
    const uint8_t* scales = packet + place.scales;
    prefetch<kBlock>(packet + place.codes);
    MOEKIT_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const float scale = kMx ? kE8m0.values[scales[i / kVectorsPerGroup]] : load<float>(scales);
      values[i] = combine(values[i], read_codes(packet + place.codes + i * kLanes) * scale);
    }
  }

  static MOEKIT_INLINE F32 read_codes(const uint8_t* from) {
    if constexpr (kCode == Code::kInt8) return __builtin_convertvector(V::load_int8(from), F32);
    if constexpr (kCode == Code::kE4m3) return V::load_e4m3(from);
    if constexpr (kCode == Code::kE5m2) return V::load_e5m2(from);
  }

  static MOEKIT_INLINE I32 encode(F32 value) {
    if constexpr (kCode == Code::kInt8) return I32(value + kRounder) & 0xff;
    return Fp8::template encode<Fp8::kFirstSpecial - 1>(value);
  }

  // Stores the scale of a group and returns it. A group that is not finite is cleared, and its
  // stored scale is NaN.
  static MOEKIT_INLINE float write_scale(F32* group, uint8_t* to) {
    // As integers, magnitudes keep their order, and NaN is the largest.
    I32 largest = I32(group[0]) & INT32_MAX;
    MOEKIT_UNROLL
    for (int i = 1; i < kVectorsPerGroup; ++i) {
      const I32 magnitude = I32(group[i]) & INT32_MAX;
      largest = largest > magnitude ? largest : magnitude;
    }
    const int32_t amax = largest_lane(largest);
    if (__builtin_expect(amax >= kInfinityBits, 0)) {
      MOEKIT_UNROLL
      for (int i = 0; i < kVectorsPerGroup; ++i) group[i] = F32{};
      kMx ? store<uint8_t>(to, 255) : store(to, kNan);
      return 1;
    }
    if constexpr (kMx) {
      const int32_t exponent = amax >> 23 > kLargestExponent ? (amax >> 23) - kLargestExponent : 0;
      *to = exponent;
      return kE8m0.values[exponent];
    }
    float scale = bit_cast<float>(amax) * (1 / kLargest);
    scale = scale > FLT_MIN ? scale : FLT_MIN;
    store(to, scale);
    return scale;
  }

  static MOEKIT_INLINE void write_packet(const Job& job, const Place& place, Block& values) {
    constexpr int kGroups = kVectors / kVectorsPerGroup;
    uint8_t* codes = job.target + place.codes;
    prefetch<kBlock>(codes);
    float scales[kGroups], inverses[kGroups];
    MOEKIT_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      scales[g] = write_scale(values + g * kVectorsPerGroup, job.target + place.scales + g);
      inverses[g] = kMx ? kE8m0.values[254 - (bit_cast<int32_t>(scales[g]) >> 23)] : 1 / scales[g];
    }
    const auto code = [&](int i) { return encode(values[i] * inverses[i / kVectorsPerGroup]); };
    MOEKIT_UNROLL
    for (int i = 0; i < kVectors; i += 4) {
      V::store_uint8(codes + i * kLanes, code(i), code(i + 1), code(i + 2), code(i + 3));
    }
    if (job.residual) {
      MOEKIT_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        const F32 kept = read_codes(codes + i * kLanes) * scales[i / kVectorsPerGroup];
        store(place.residual + i * kLanes, values[i] - kept);
      }
    }
  }
};

template <typename V>
void run_with(const Job& job, int64_t first, int64_t last) {
  switch (job.code) {
    case Code::kInt8:
      return Codec<V, Code::kInt8, false>::run(job, first, last);
    case Code::kE4m3:
      return job.mx ? Codec<V, Code::kE4m3, true>::run(job, first, last)
                    : Codec<V, Code::kE4m3, false>::run(job, first, last);
    case Code::kE5m2:
      return job.mx ? Codec<V, Code::kE5m2, true>::run(job, first, last)
                    : Codec<V, Code::kE5m2, false>::run(job, first, last);
  }
}

}  // namespace
}  // namespace moekit::collectives
