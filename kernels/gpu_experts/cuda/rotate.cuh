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

// The `count` values at an address that may not be aligned, and then zeros.
static __device__ __noinline__ uint4 load_ragged(const uint16_t* from, int count) {
  uint4 bits{};
#pragma unroll 1
  for (int i = min(count, kChunk) - 1; i >= 0; --i) {
    bits = {bits.x << 16 | from[i], __funnelshift_l(bits.x, bits.y, 16),
            __funnelshift_l(bits.y, bits.z, 16), __funnelshift_l(bits.z, bits.w, 16)};
  }
  return bits;
}

struct InputRow {
  const uint16_t* data;
  int columns;
  Dtype dtype;
  uint4 first{}, second{};

  // Asks for the thread's first two chunks, and must come before `for_each`. Loads return in order,
  // so it should not follow those of weights.
  __device__ __forceinline__ void start(Team team) {
    first = load(team.thread), second = load(team.thread + team.threads);
  }

  // Values past the row's end are zero.
  __device__ __forceinline__ uint4 load(int chunk) const {
    const uint16_t* from = data + chunk * kChunk;
    const int count = columns - chunk * kChunk;
    const bool is_ragged = (uint32_t(reinterpret_cast<uintptr_t>(data)) | 2 * columns) % 16;
    if (__builtin_expect(is_ragged, false)) return load_ragged(from, count);
    return count > 0 ? *reinterpret_cast<const uint4*>(from) : uint4{};
  }

  // Calls `body(chunk, bits)` in whole warps, so some lanes get chunks from `chunks` on.
  template <typename Body>
  __device__ __forceinline__ void for_each_stored(Team team, int chunks, Body body) const {
    uint4 bits = first, next = second;
#pragma unroll 1
    for (int chunk = team.thread; (chunk & -kWarp) < chunks; chunk += team.threads) {
      const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
      body(chunk, words);
      bits = next, next = load(chunk + 2 * team.threads);
    }
  }

  // The same, with the chunk's values as floats.
  template <typename Body>
  __device__ __forceinline__ void for_each(Team team, int chunks, Body body) const {
    for_each_stored(team, chunks, [&](int chunk, const uint32_t (&words)[4]) {
      Chunk values;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair =
            dtype == Dtype::kFloat16 ? unpack<half>(words[i]) : unpack<nv_bfloat16>(words[i]);
        values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
      }
      body(chunk, values);
    });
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

// The bits of the larger magnitude, or of a NaN. Compared as integers, a NaN's are the largest.
__device__ __forceinline__ uint32_t larger_bits(float value, uint32_t bits) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(fabsf(value)), "f"(__uint_as_float(bits)));
  return __float_as_uint(larger);
}

__device__ __forceinline__ uint32_t largest_bits(const Chunk& values, uint32_t bits = 0) {
#pragma unroll
  for (const float value : values) bits = larger_bits(value, bits);
  return bits;
}

// Mixes kCount values that are `gap` apart, after multiplying each by `factor(i)`. The first
// `finished` of them change no more, and count towards `largest`.
template <int kCount, typename Factor>
__device__ __forceinline__ void mix_set(float* values, int gap, int finished, uint32_t& largest,
                                        Factor factor) {
  float v[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) v[i] = values[i * gap] * factor(i);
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
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i * gap] = v[i];
    if (i < finished) largest = larger_bits(v[i], largest);
  }
}

// The rotation's first 8 signs, as constants, which cost no instructions.
constexpr uint32_t kFirstSigns = make_codebook().negated[0];

// With fewer than 16 steps, a thread can take a column through both windows.
template <int kWindow>
__device__ __forceinline__ void mix_columns(float* row, int steps, Team team, uint32_t& largest) {
  constexpr float kNorm = kWindow == 2 ? 0.70710678f : kWindow == 4 ? 0.5f : 0.35355339f;
  const auto factor = [](int i) { return kFirstSigns >> i & 1 ? -kNorm : kNorm; };
  const int rest = steps - kWindow;
#pragma unroll 1
  for (int column = team.thread; column < kDepthStep; column += team.threads) {
    if (rest > 0) mix_set<kWindow>(row + column, kDepthStep, rest, largest, factor);
    mix_set<kWindow>(row + rest * kDepthStep + column, kDepthStep, kWindow, largest, factor);
  }
}

// A later pass over a longer window mixes sets of kCount steps, 2^shift values apart. The window's
// values before `finished` change no more.
template <int kCount>
__device__ __forceinline__ void mix_pass(float* window, int steps, int shift, int finished,
                                         Team team, uint32_t& largest) {
  const int gap = 1 << shift;
#pragma unroll 1
  for (int set = team.thread; set < steps * (kDepthStep / kCount); set += team.threads) {
    const int first = (set & -gap) * kCount + (set & (gap - 1));
    mix_set<kCount>(window + first, gap, (finished - first + gap - 1) >> shift, largest,
                    [](int) { return 1.0f; });
  }
}

// Mixes a window of 16 steps or more. Each pass follows a barrier.
__device__ __forceinline__ void mix_window(float* window, int steps, int finished,
                                           const Codebook& book, Team team, uint32_t& largest) {
  const float norm = rsqrtf(steps);
  __syncthreads();
#pragma unroll 1
  for (uint32_t set = team.thread; set < steps * (kDepthStep / 8); set += team.threads) {
    const uint32_t step = set / kDepthStep * 8, signs = book.signs(step);
    mix_set<8>(window + step * kDepthStep + set % kDepthStep, kDepthStep, 0, largest,
               [&](int i) { return signs >> i & 1 ? -norm : norm; });
  }
#pragma unroll 1
  for (int left = steps / 8, shift = 9; left > 1; left /= 8, shift += 3) {
    __syncthreads();
    if (left == 2) {
      mix_pass<2>(window, steps, shift, finished, team, largest);
    } else if (left == 4) {
      mix_pass<4>(window, steps, shift, finished, team, largest);
    } else {
      mix_pass<8>(window, steps, shift, left == 8 ? finished : 0, team, largest);
    }
  }
}

// Applies the signs to a warp's four steps, and mixes the values of each. As an mma's left operand,
// a step is four rows of 16, which a Hadamard matrix multiplies. Two butterflies then mix the rows.
struct StepMixer {
  static constexpr uint32_t kSignBits = 0x80008000;
  bool is_half;
  uint32_t entries;  // Two of the matrix's. The lane's others differ from them only in sign.

  __device__ __forceinline__ StepMixer(Dtype dtype, bool is_negated)
      : is_half(dtype == Dtype::kFloat16) {
    const uint32_t lane = threadIdx.x % kWarp, column = lane / 4, row = lane % 4 * 2;
    entries = is_half ? pack<half>(0.125f, 0.125f) : pack<nv_bfloat16>(0.125f, 0.125f);
    entries ^= (__popc(row & column) % 2 != is_negated ? kSignBits : 0) ^ column << 31;
  }

  __device__ __forceinline__ void mix(const uint32_t (&words)[4], uint32_t signs, Chunk& v) const {
    uint32_t a[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = words[i] ^ (signs * 0x8001 << (15 - 2 * i) & kSignBits);
    float d[kChunk] = {};
    if (is_half) {
      mma(d, a, entries, entries), mma(d + 4, a, entries, entries ^ kSignBits);
    } else {
      mma_bf16(d, a, entries, entries), mma_bf16(d + 4, a, entries, entries ^ kSignBits);
    }
    const float sign = threadIdx.x & 4 ? -1.0f : 1.0f;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const float own = i & 2 ? d[i - 2] - d[i] : d[i] + d[i + 2];
      v[i] = fmaf(own, sign, __shfl_xor_sync(kAllLanes, own, 4));
    }
  }
};

// Takes a row that has been started, and returns the `largest_bits` of the thread's part. After a
// barrier, any thread may read `rotated`.
__device__ __forceinline__ uint32_t rotate_part(InputRow row, int depth, const Codebook& book,
                                                Team team, SharedRow rotated) {
  const int steps = uint32_t(depth) / kDepthStep, chunks = steps * kStepChunks;
  // A window of one step has nothing to mix, but it has a sign.
  const StepMixer mixer(row.dtype, steps == 1 && kFirstSigns & 1);
  uint32_t largest = 0;
  row.for_each_stored(team, chunks, [&](int chunk, const uint32_t (&words)[4]) {
    Chunk v;
    mixer.mix(words, book.signs(chunk * kChunk), v);
    if (chunk < chunks) rotated.write(chunk, v);
    if (__builtin_expect(steps == 1, false)) largest = largest_bits(v, largest);
  });
  if (steps < 16) {
    __syncthreads();
    if (steps >= 8) {
      mix_columns<8>(rotated.data, steps, team, largest);
    } else if (steps >= 4) {
      mix_columns<4>(rotated.data, steps, team, largest);
    } else if (steps >= 2) {
      mix_columns<2>(rotated.data, steps, team, largest);
    }
    return largest;
  }
  const int window = 1 << (31 - __clz(steps)), rest = steps - window;
#pragma unroll 1
  for (int first = 0;; first = rest) {
    const int finished = (first == rest ? window : rest) * kDepthStep;
    mix_window(rotated.data + first * kDepthStep, window, finished, book, team, largest);
    if (first == rest) return largest;
  }
}

// Ends with a barrier, after which any thread may read `rotated`.
__device__ __forceinline__ void rotate(InputRow row, int depth, const Codebook& book, Team team,
                                       SharedRow rotated) {
  row.start(team);
  rotate_part(row, depth, book, team, rotated);
  __syncthreads();
}

}  // namespace moekit::gpu_experts
