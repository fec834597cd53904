// Reads a row of 16-bit floats, and rotates it as formats/codebook.h defines.
#pragma once

#include "kernels/gpu_experts/cuda/codebook.cuh"

namespace moekit::gpu_experts {

// A thread works on a chunk of neighbouring values at a time.
constexpr int kChunk = 8;
constexpr int kStepChunks = kDepthStep / kChunk;
using Chunk = float[kChunk];

// The whole warps that share a row. All teams of a block pass the same barriers.
struct Team {
  int thread, threads;
};

struct InputRow {
  const uint16_t* data;
  int columns;
  Dtype dtype;
  bool is_started = false;
  uint4 first{};

  // Asks for the thread's first chunk early. Loads return in order, so it should not follow
  // weights.
  __device__ __forceinline__ void start(Team team) { first = load(team.thread), is_started = true; }

  // Values past the row's end are zero.
  __device__ __forceinline__ uint4 load(int chunk) const {
    const uint16_t* from = data + chunk * kChunk;
    const int count = columns - chunk * kChunk;
    if (count >= kChunk && reinterpret_cast<uintptr_t>(data) % 16 == 0) {
      return *reinterpret_cast<const uint4*>(from);
    }
    uint4 bits{};
#pragma unroll 1
    for (int i = min(count, kChunk) - 1; i >= 0; --i) {
      bits = {bits.x << 16 | from[i], __funnelshift_l(bits.x, bits.y, 16),
              __funnelshift_l(bits.y, bits.z, 16), __funnelshift_l(bits.z, bits.w, 16)};
    }
    return bits;
  }

  // Calls `body(chunk, values)` in whole warps, so some lanes get chunks from `chunks` on.
  template <typename Body>
  __device__ __forceinline__ void for_each(Team team, int chunks, Body body) const {
    uint4 bits = is_started ? first : load(team.thread);
#pragma unroll 1
    for (int chunk = team.thread; chunk - team.thread % kWarp < chunks; chunk += team.threads) {
      const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
      bits = load(chunk + team.threads);
      Chunk values;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair =
            dtype == Dtype::kFloat16 ? unpack<half>(words[i]) : unpack<nv_bfloat16>(words[i]);
        values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
      }
      body(chunk, values);
    }
  }
};

// A row's `depth` floats in shared memory. A step holds the first halves of its chunks and then
// the second, which avoids bank conflicts.
struct SharedRow {
  float* data;

  __device__ __forceinline__ float4* halves(int chunk) const {
    return reinterpret_cast<float4*>(data) + 2 * chunk - chunk % unsigned{kStepChunks};
  }
  __device__ __forceinline__ void write(int chunk, const Chunk& v) const {
    halves(chunk)[0] = {v[0], v[1], v[2], v[3]};
    halves(chunk)[kStepChunks] = {v[4], v[5], v[6], v[7]};
  }
  __device__ __forceinline__ void read(int chunk, Chunk& v) const {
    const float4 a = halves(chunk)[0], b = halves(chunk)[kStepChunks];
    v[0] = a.x, v[1] = a.y, v[2] = a.z, v[3] = a.w, v[4] = b.x, v[5] = b.y, v[6] = b.z, v[7] = b.w;
  }
};

// Multiplies by `factor`, negates where `signs` has a bit, and applies the Hadamard butterflies.
template <int kCount>
__device__ __forceinline__ void butterflies(float (&v)[kCount], uint32_t signs, float factor) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) v[i] *= signs >> i & 1 ? -factor : factor;
#pragma unroll
  for (int distance = 1; distance < kCount; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i & distance) continue;
      const float difference = v[i] - v[i + distance];
      v[i] += v[i + distance];
      v[i + distance] = difference;
    }
  }
}

// Mixes sets of kCount steps that are `distance` apart. The first pass also applies the signs.
template <int kCount>
__device__ __forceinline__ void mix_steps(float* window, int steps, int distance,
                                          const Codebook& book, Team team) {
  const int gap = distance * kDepthStep;
  const float factor = distance == 1 ? rsqrtf(steps) : 1.0f;
#pragma unroll 1
  for (int set = team.thread; set < steps * (kDepthStep / kCount); set += team.threads) {
    const int start = (set & -gap) * kCount;
    float* values = window + start + (set & (gap - 1));
    float v[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) v[i] = values[i * gap];
    butterflies(v, distance == 1 ? book.signs(start / kDepthStep) : 0, factor);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i * gap] = v[i];
  }
}

// Ends with a barrier, after which any thread may read `rotated`.
__device__ __forceinline__ void rotate(InputRow row, int depth, const Codebook& book, Team team,
                                       SharedRow rotated) {
  const int steps = depth / kDepthStep, window = 1 << (31 - __clz(steps));
  // A window of one step has nothing to mix, but it has a sign.
  const float norm = steps == 1 && book.signs(0) & 1 ? -0.125f : 0.125f;
  row.for_each(team, depth / kChunk, [&](int chunk, Chunk& v) {
    butterflies(v, book.signs(chunk * kChunk), norm);
#pragma unroll
    for (int distance = 1; distance < kStepChunks; distance *= 2) {
      const float sign = chunk & distance ? -1.0f : 1.0f;
#pragma unroll
      for (float& own : v) own = fmaf(own, sign, __shfl_xor_sync(kAllLanes, own, distance));
    }
    if (chunk < depth / kChunk) rotated.write(chunk, v);
  });
  __syncthreads();
#pragma unroll 1
  for (int first = 0;; first = steps - window) {
    float* values = rotated.data + first * kDepthStep;
#pragma unroll 1
    for (int distance = 1; distance < window; distance *= 8) {
      if (window == 2 * distance) {
        mix_steps<2>(values, window, distance, book, team);
      } else if (window == 4 * distance) {
        mix_steps<4>(values, window, distance, book, team);
      } else {
        mix_steps<8>(values, window, distance, book, team);
      }
      __syncthreads();
    }
    if (first + window == steps) return;
  }
}

}  // namespace moekit::gpu_experts
