// Rounds a row to the record that a format's products read.
//
// A record is the row's values and then its scales: a `RowTrailer`, or a
// `TokenStep::groups` for each step. A step's values are one or two runs of 64 bytes, with 16 for
// each of the four lanes that share a token.
#pragma once

#include "kernels/gpu_experts/cuda/formats.cuh"
#include "kernels/gpu_experts/cuda/rotate.cuh"

namespace moekit::gpu_experts {

constexpr int kRunBytes = 64;

struct alignas(8) RowTrailer {
  float scale;
  int excess;  // What the weights' zero adds to each integer sum.
};

// Whole lines, because copies that split a sector are slow.
template <typename F>
__host__ __device__ constexpr int record_bytes(int depth) {
  const int scales =
      F::kRounding == Rounding::kGroups ? depth / kDepthStep * 16 : sizeof(RowTrailer);
  return ceil_div(depth * F::kValueBytes + scales, 128) * 128;
}

// A product, but for the scale of the weights' row.
template <typename Sum>
__device__ __forceinline__ float scaled(Sum sum, RowTrailer token) {
  if constexpr (std::is_same_v<Sum, int>) sum = uint32_t(sum) - token.excess;
  return sum * token.scale;
}

// The shared memory that `prepare` needs for a row.
template <typename F>
__host__ __device__ constexpr int work_bytes(int depth) {
  return (kWarp + (F::kRounding == Rounding::kRotated ? depth : 0)) * sizeof(float);
}

__device__ __forceinline__ uint32_t team_max(uint32_t bits, Team team, uint32_t* by_warp) {
  const int lane = team.thread % kWarp;
  bits = __reduce_max_sync(kAllLanes, bits);
  if (lane == 0) by_warp[team.thread / kWarp] = bits;
  __syncthreads();
  return __reduce_max_sync(kAllLanes, lane < team.threads / kWarp ? by_warp[lane] : 0);
}

// Maps a magnitude to `limit`. If it is not finite, the scale is NaN, which marks the results.
struct Scale {
  float scale, inverse;

  __device__ __forceinline__ Scale(uint32_t range_bits, float limit) {
    const float range = __uint_as_float(range_bits);
    // Without its last two bits, the scale's product with kRounder is exact.
    scale = __uint_as_float(__float_as_uint(range * (1 / limit)) & ~3u);
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(scale));
    // Below this the reciprocal could overflow, so the values count as zero.
    if (range < 1e-33f) scale = inverse = 0;
    if (range_bits >= 0x7f800000) scale = __uint_as_float(0x7fc00000);
  }
};

// Writes a chunk as int8, and returns the bytes.
template <Order kOrder>
__device__ __forceinline__ uint2 write_bytes(const Chunk& values, float inverse, int chunk,
                                             bool is_real, uint8_t* record) {
  uint32_t q[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const int column = kOrder == Order::kInterleaved ? i / 2 + i % 2 * 4 : i;
    q[i] = __float_as_uint(fmaf(values[column], inverse, kRounder));
  }
  const auto four = [](const uint32_t* q) {
    return permute(permute(q[0], q[1], 0x40), permute(q[2], q[3], 0x40), 0x5410);
  };
  const uint2 bytes{four(q), four(q + 4)};
  const unsigned place = chunk % unsigned{kStepChunks};
  uint8_t* run = record + (chunk - place) * kChunk;
  if (!is_real) return bytes;
  if constexpr (kOrder == Order::kLines) {
    uint32_t* words = reinterpret_cast<uint32_t*>(run) + place % 2 * 8 + place / 2;
    words[0] = bytes.x, words[4] = bytes.y;
  } else {
    reinterpret_cast<uint2*>(run)[place % 4 * 2 + place / 4] = bytes;
  }
  return bytes;
}

__device__ __forceinline__ int add_bytes(uint2 bytes, int total) {
  return __dp4a(int(bytes.x), 0x01010101, __dp4a(int(bytes.y), 0x01010101, total));
}

// `row` has been started, and `book` and `work` are in shared memory. No barrier follows the writes
// to `record`.
template <typename F>
__device__ __forceinline__ void prepare(InputRow row, int depth, int zero, const Codebook& book,
                                        Team team, uint8_t* work, uint8_t* record) {
  const int chunks = depth / kChunk;
  uint32_t* by_warp = reinterpret_cast<uint32_t*>(work);
  float* scales = reinterpret_cast<float*>(record + depth * F::kValueBytes);
  uint32_t bits = 0;
  if constexpr (F::kRounding == Rounding::kGroups) {
    row.for_each(team, chunks, [&](int chunk, Chunk& values) {
      bits = largest_bits(values);
      bits = max(bits, __shfl_xor_sync(kAllLanes, bits, 1));
      const Scale group(max(bits, __shfl_xor_sync(kAllLanes, bits, 2)), 127);
      const uint2 q = write_bytes<F::kOrder>(values, group.inverse, chunk, chunk < chunks, record);
      int total = add_bytes(q, 0);
      total += __shfl_xor_sync(kAllLanes, total, 1);
      total += __shfl_xor_sync(kAllLanes, total, 2);
      if (chunk >= chunks || chunk % 4) return;
      reinterpret_cast<float2*>(scales)[chunk / 4] = {group.scale,
                                                      F::token_term(group.scale, total, zero)};
    });
  } else if constexpr (F::kRounding == Rounding::kRotated) {
    const SharedRow rotated{reinterpret_cast<float*>(by_warp + kWarp)};
    RowTrailer* trailer = reinterpret_cast<RowTrailer*>(scales);
    if (team.thread == 0) trailer->excess = 0;
    bits = rotate_part(row, depth, book, team, rotated);
    const Scale whole(team_max(bits, team, by_warp), 127);
    if (team.thread == 0) trailer->scale = whole.scale;
    int own_total = 0;
#pragma unroll 1
    for (int chunk = team.thread; chunk < chunks; chunk += team.threads) {
      Chunk values;
      rotated.read(chunk, values);
      own_total =
          add_bytes(write_bytes<F::kOrder>(values, whole.inverse, chunk, true, record), own_total);
    }
    own_total = __reduce_add_sync(kAllLanes, own_total);
    if (team.thread % kWarp == 0) atomicAdd(&trailer->excess, own_total * zero);
  } else {
    row.for_each(team, chunks, [&](int, Chunk& values) { bits = largest_bits(values, bits); });
    // A power of two adds no rounding of its own. The values end below twice the limit.
    constexpr bool kToHalves = F::kRounding == Rounding::kHalves;
    const Scale whole(team_max(bits, team, by_warp) & 0x7f800000, kToHalves ? 16384 : 128);
    row.for_each(team, chunks, [&](int chunk, Chunk& v) {
      if (chunk >= chunks) return;
      const auto two = [&](int i) {
        const float low = v[i] * whole.inverse, high = v[i + 1] * whole.inverse;
        return kToHalves ? pack<half>(low, high) : pack_e4m3(low, high);
      };
      if constexpr (kToHalves) {
        const int place = chunk % kStepChunks, at = chunk - place + place % 2 * 4 + place / 2;
        reinterpret_cast<uint4*>(record)[at] = {two(0), two(2), two(4), two(6)};
      } else {
        reinterpret_cast<uint2*>(record)[chunk] = {two(0) | two(2) << 16, two(4) | two(6) << 16};
      }
    });
    if (team.thread == 0) *reinterpret_cast<RowTrailer*>(scales) = {whole.scale, 0};
  }
}

}  // namespace moekit::gpu_experts
