// The packed GEMM's epilogue: scales, biases, the activation, and a transpose in shared memory.
#pragma once

#include "kernels/gpu_experts/cuda/hopper_tiles.cuh"

namespace moekit::gpu_experts::strips {

// Takes a warp group's sums, which have a token in each column, to rows of the result.
template <typename Codec>
class Epilogue {
 public:
  // Made before the tile's products, which hide the latency of these loads.
  __device__ __forceinline__ Epilogue(const Problem& problem, const Work& work, const Place& place,
                                      int strip)
      : problem_(problem), place_(place) {
    const Strips& matrix = problem.matrix;
    if (strip >= matrix.strips) return;
    if constexpr (kIsInteger<Codec>) {
      const uint8_t* head = matrix.strip(work.expert, strip);
      scales_ = __ldg(reinterpret_cast<const float2*>(head) + place.row / 2);
    }
    const bool is_gated = matrix.parts == 2;
    const int row =
        is_gated ? strip * kGateRows + place.row % kGateRows : strip * kStripRows + place.row;
    if (matrix.bias && row < matrix.rows) {
      const int64_t part = is_gated ? 2 * work.expert + place.is_second : work.expert;
      bias_ = __ldg(reinterpret_cast<const float2*>(matrix.bias + part * matrix.rows + row));
    }
  }

  __device__ __forceinline__ void run(const Work& work, int first_column, const TileSums& sums,
                                      const RowScale* token_scales, Staging& staging,
                                      int barrier) const {
    const auto with = [&](auto is_gated, auto is_unrolled, const Gate& gate) {
      store<is_gated.value, is_unrolled.value>(work, first_column, sums, token_scales, staging,
                                               barrier, gate);
    };
    // Unrolled code is several times as fast, but too large to have for every activation.
    const std::true_type yes;
    const std::false_type no;
    const Activation activation = problem_.gating.activation;
    if (problem_.kind == Result::kProduct) return with(no, yes, {});
    if (activation == Activation::kSilu) return with(yes, yes, {Activation::kSilu});
    if (activation == Activation::kGptOss) return with(yes, yes, {Activation::kGptOss});
    if (activation == Activation::kRelu2) return with(no, no, {Activation::kRelu2});
    with(yes, no, problem_.gating);
  }

 private:
  static constexpr int kChunks = kTileTokens / kChunkTokens;

  // Chunks take turns at two buffers, so that one barrier for each is enough.
  template <bool kIsGated, bool kIsUnrolled>
  __device__ __forceinline__ void store(const Work& work, int first_column, const TileSums& sums,
                                        const RowScale* token_scales, Staging& staging, int barrier,
                                        const Gate& gate) const {
    constexpr int kPieces = kIsGated ? 4 : 8;
    constexpr int kRows = kIsGated ? kGateRows : kStripRows;
    const int thread = threadIdx.x % kGroupThreads;
    // This lane writes a pair of columns of some tokens, and then reads 16 bytes of others.
    int pair = (thread / kWarp / 2 * kRows + place_.row % kRows) / 2;
    if (problem_.kind == Result::kInterleavedHidden) pair = interleaved(pair);
    const auto word_of = [&](int token) {
      return reinterpret_cast<uint32_t*>(&staging[0][token][swizzled(token, pair / 4)]) + pair % 4;
    };
    uint32_t* const words[] = {word_of(2 * place_.quarter + (kIsGated && place_.is_second)),
                               word_of(2 * place_.quarter + 1)};
    const int token = thread / kPieces, piece = thread % kPieces, pitch = problem_.width / 8;
    const uint4* from = &staging[0][token][swizzled(token, piece)];
    uint4* to =
        problem_.result + int64_t{work.first_row + token} * pitch + first_column / 8 + piece;
    const int tokens = first_column / 8 + piece < pitch ? work.tokens - token : 0;
    ptx::sync_threads<kGroupThreads>(barrier);
#pragma unroll(kIsUnrolled ? kChunks : 1)
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int first = chunk * kChunkTokens, buffer = chunk % 2 * kChunkTokens;
      if (first >= work.tokens) break;
      float values[16];
      read(sums, chunk, token_scales + first, values);
      if constexpr (kIsGated) {
        // Of two tokens, the lane with the gate takes the first, and that with up the second.
        float gates[8], ups[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float even = values[2 * i], odd = values[2 * i + 1];
          const float other = __shfl_xor_sync(kAllLanes, place_.is_second ? even : odd, 8);
          gates[i] = place_.is_second ? other : even, ups[i] = place_.is_second ? odd : other;
        }
        gate.apply(gates, ups);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          words[0][(buffer + 8 * i) * 32] = round(ups[2 * i], ups[2 * i + 1]);
      } else {
        if constexpr (!kIsUnrolled) gate.apply(values, values);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float* v = values + i / 2 * 4 + i % 2;
          words[i % 2][(buffer + i / 2 * 8) * 32] = round(v[0], v[2]);
        }
      }
      ptx::sync_threads<kGroupThreads>(barrier);
#pragma unroll
      for (int i = 0; i < kChunkTokens; i += kGroupThreads / kPieces) {
        const uint4 bits = from[(buffer + i) * 8];
        if (first + i < tokens) to[(first + i) * pitch] = bits;
      }
    }
  }

  // values[4 * i + 2 * row + j] belongs to the chunk's token 8 * i + 2 * quarter + j.
  __device__ __forceinline__ void read(const TileSums& sums, int chunk,
                                       const RowScale* token_scales, float (&values)[16]) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      // An index that is not a constant would move the sums to memory.
      uint32_t bits = sums[i];
#pragma unroll
      for (int other = 1; other < kChunks; ++other) {
        const uint32_t candidate = sums[16 * other + i];
        bits = chunk == other ? candidate : bits;
      }
      const float bias = i / 2 % 2 ? bias_.y : bias_.x;
      if constexpr (kIsInteger<Codec>) {
        // The weights were unsigned. If the sum has wrapped round, this takes it back.
        const RowScale token = token_scales[i / 4 * 8 + 2 * place_.quarter + i % 2];
        const int sum = bits - uint32_t{Codec::kZero} * token.sum;
        values[i] = fmaf(sum * (i / 2 % 2 ? scales_.y : scales_.x), token.step, bias);
      } else {
        values[i] = __uint_as_float(bits) + bias;
      }
    }
  }

  __device__ __forceinline__ uint32_t round(float low, float high) const {
    if constexpr (!kIsInteger<Codec>) return pack<typename Codec::Element>(low, high);
    return problem_.dtype == Dtype::kFloat16 ? pack<half>(low, high) : pack<nv_bfloat16>(low, high);
  }

  // Spreads the writes over all banks, with a gate and without.
  static __device__ __forceinline__ int swizzled(int token, int piece) {
    return piece ^ ((token >> 1 & 1) | (token & 1) << 1 | (token & 4));
  }

  const Problem& problem_;
  const Place& place_;
  float2 scales_ = {}, bias_ = {};
};

}  // namespace moekit::gpu_experts::strips
