// What narrow and wide tiles share: their arguments, and how a warp stores its strip's sums.
#pragma once

#include "kernels/gpu_experts/cuda/gate.cuh"
#include "kernels/gpu_experts/cuda/schedule.cuh"
#include "kernels/gpu_experts/cuda/tokens.cuh"

namespace moekit::gpu_experts {

constexpr int kMmaTokens = 8;

struct TiledCall {
  Matrix matrix;
  const uint8_t* records;  // One for each `slots_per_record` slots.
  const void* expert_ids;
  int* table;        // A `Schedule` for narrow tiles, and a `Routing` for wide ones.
  uint16_t* output;  // bfloat16 [slots, strips * 32 / parts]
  Activation activation;
  int is_first, is_wide, id_bytes, slots, slots_per_record, experts;
  // The progress at which a slot's record for down is complete, or 0 if none is counted.
  int ready;
  float scale, gate_limit, up_limit, up_offset, gate_cap, up_cap;

  void run(int device, cudaStream_t stream) const;
};

struct Tiled : TiledCall {
  Strips m;
  Gate gate;
};

// A function, because the kernel would otherwise have a copy for each 8 tokens.
static __device__ __noinline__ uint2 activate_four(Gate form, float4 gates, float4 ups) {
  const float gate[] = {gates.x, gates.y, gates.z, gates.w};
  float up[] = {ups.x, ups.y, ups.z, ups.w};
  form.apply(gate, up);
  return {pack<nv_bfloat16>(up[0], up[1]), pack<nv_bfloat16>(up[2], up[3])};
}

// The scales of a lane's rows.
template <typename F>
__device__ __forceinline__ float4 row_scales_of(const Strips& m, int expert, int strip) {
  if constexpr (F::kRounding != Rounding::kRotated) return {1, 1, 1, 1};
  return __ldg(reinterpret_cast<const float4*>(m.strip(expert, strip)) + threadIdx.x % kWarp / 4);
}

// One of a tile's tokens.
struct Member {
  int slot;
  RowTrailer trailer;
};

// The whole warp calls `member_of(token)` together, also for some tokens past the tile's count.
template <typename F, int kGroups, typename MemberOf>
__device__ __forceinline__ void store_strip(const Tiled& p, TileHead tile, int strip,
                                            const typename F::Sum (&sums)[kGroups][8],
                                            float4 row_scales, MemberOf member_of) {
  const Strips& m = p.m;
  const int lane = threadIdx.x % kWarp, quad = lane / 4, part = lane % 4;
  const float scales[] = {row_scales.x, row_scales.y, row_scales.z, row_scales.w};
  float biases[kQuadRows] = {};
  if (m.bias) {
#pragma unroll
    for (int i = 0; i < kQuadRows; ++i)
      biases[i] = m.bias_of(tile.expert, strip, quad * kQuadRows + i);
  }
  const bool is_gated = m.parts == 2, has_up = lane >= kGateRows;
  const int outputs = is_gated ? kGateRows : kStripRows, stride = m.strips * outputs;
  uint16_t* column = p.output + strip * outputs + (quad * kQuadRows & (outputs - 1));
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    if (group * kMmaTokens >= tile.count) break;
    const int token = group * kMmaTokens + 2 * part;
    const Member members[] = {member_of(token), member_of(token + 1)};
    const auto write = [&](bool is_second, uint2 four) {
      const int64_t slot = is_second ? members[1].slot : members[0].slot;
      if (token + is_second < tile.count) *reinterpret_cast<uint2*>(column + slot * stride) = four;
    };
    float v[2][kQuadRows];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float sum = sums[group][i];
      if constexpr (F::kRounding != Rounding::kGroups)
        sum = scaled(sums[group][i], members[i % 2].trailer) * scales[i / 2];
      v[i % 2][i / 2] = sum + biases[i / 2];
    }
    if (is_gated) {
      // The lanes with the gate's rows finish the first token, and the others the second.
#pragma unroll
      for (int i = 0; i < kQuadRows; ++i) {
        const float other = __shfl_xor_sync(kAllLanes, has_up ? v[0][i] : v[1][i], kGateRows);
        v[0][i] = has_up ? other : v[0][i], v[1][i] = has_up ? v[1][i] : other;
      }
    }
    const float4 a{v[0][0], v[0][1], v[0][2], v[0][3]}, b{v[1][0], v[1][1], v[1][2], v[1][3]};
    if (is_gated) {
      write(has_up, activate_four(p.gate, a, b));
    } else if (p.is_first) {
      write(false, activate_four(p.gate, a, a));
      write(true, activate_four(p.gate, b, b));
    } else {
      write(false, {pack<nv_bfloat16>(a.x, a.y), pack<nv_bfloat16>(a.z, a.w)});
      write(true, {pack<nv_bfloat16>(b.x, b.y), pack<nv_bfloat16>(b.z, b.w)});
    }
  }
}

}  // namespace moekit::gpu_experts
