// The splits of a cluster send each head's result to the block that owns that head, which merges them.
//
// A thread sends four values of a row at once, so each 16 columns of a share are in the order
// 0 1 8 9 | 2 3 10 11 | 4 5 12 13 | 6 7 14 15.
#pragma once

#include <math_constants.h>

#include "kernels/sparse_kv/hopper/layout.cuh"
#include "kernels/sparse_kv/hopper/ptx.cuh"

namespace moekit::sparse_kv {

__device__ inline int owned_heads(const Job& job, const Work& work) {
  return max(0, min(job.owned_heads, work.heads - work.rank * job.owned_heads));
}

__device__ inline int bytes_to_receive(const Job& job, const Work& work) {
  return (job.cluster - 1) * owned_heads(job, work) * (sizeof(Share::sums) + sizeof(Share::softmax));
}

// The shares replace the tiles, here and in the other blocks. Called by every thread.
__device__ inline void wait_until_tiles_are_free(const Job& job) {
  if (job.cluster > 1) {
    ptx::meet_cluster();
  } else {
    ptx::sync<kEveryone, kThreads>();
  }
}

__device__ inline void send_softmax(const Job& job, const Work& work, Shared& shared, int head,
                                    float2 softmax) {
  if (head >= work.heads) return;
  const auto [owner, index] = job.by_owned_heads.divide(head);
  float2& to = shared.shares[work.rank * job.owned_heads + index].softmax;
  if (owner == work.rank) {
    to = softmax;
  } else {
    ptx::send(ptx::address_in(owner, &to), softmax, ptx::address_in(owner, &shared.received));
  }
}

// Sends the thread's part of its first (0) or second (1) row.
template <int kRow>
__device__ void send_sums(const Job& job, const Work& work, Shared& shared, int half,
                          const float (&sums)[128]) {
  const int head = first_row() + 8 * kRow;
  if (head >= work.heads) return;
  const auto [owner, index] = job.by_owned_heads.divide(head);
  float* row = shared.shares[work.rank * job.owned_heads + index].sums;
  auto* to = reinterpret_cast<float4*>(row + half * (kRank / 2) + 2 * first_column());
  const auto four = [&](int step) {
    const int i = 8 * step + 2 * kRow;
    return float4{sums[i], sums[i + 1], sums[i + 4], sums[i + 5]};
  };
  if (owner == work.rank) {
#pragma unroll
    for (int step = 0; step < 16; ++step) to[4 * step] = four(step);
  } else {
    const uint32_t theirs = ptx::address_in(owner, to);
    const uint32_t barrier = ptx::address_in(owner, &shared.received);
#pragma unroll
    for (int step = 0; step < 16; ++step) ptx::send(theirs + 64 * step, four(step), barrier);
  }
}

// Each warp takes whole heads, and adds the splits in their order.
template <typename Element>
__device__ void merge_shares(const Job& job, Shared& shared) {
  constexpr int kPieces = kRank / (32 * 4);
  const Work work(job);
  const int lane = threadIdx.x % 32;
  ptx::sync<kEveryone, kThreads>();
  if (job.cluster > 1) ptx::wait_for_cluster(shared.received, 0);
#pragma unroll 1
  for (int index = threadIdx.x / 32; index < owned_heads(job, work); index += kThreads / 32) {
    const auto share = [&](int split) -> const Share& {
      return shared.shares[split * job.owned_heads + index];
    };
    float exponent = -CUDART_MAX_NORMAL_F, total = 0.0f;
#pragma unroll
    for (int split = 0; split < kMaxCluster; ++split) {
      if (split < job.cluster) exponent = fmaxf(exponent, share(split).softmax.x);
    }
    float4 merged[kPieces] = {};
#pragma unroll 2
    for (int split = 0; split < job.cluster; ++split) {
      const float factor = ptx::exp2(share(split).softmax.x - exponent);
      total += factor * share(split).softmax.y;
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const float4 piece = reinterpret_cast<const float4*>(share(split).sums)[i * 32 + lane];
        merged[i] = {merged[i].x + factor * piece.x, merged[i].y + factor * piece.y,
                     merged[i].z + factor * piece.z, merged[i].w + factor * piece.w};
      }
    }

    const Selection& selection = job.selection;
    const int64_t rows = int64_t{selection.batch * selection.queries * selection.kv_heads} * job.group;
    const int64_t row = work.part * rows + work.first_row + work.rank * job.owned_heads + index;
    const float inverse = total == 0.0f ? 0.0f : __fdividef(1.0f, total);
    const bool is_odd = lane % 2;
    const int64_t first = row * kRank + lane / 4 * 16 + lane % 2 * 8 + lane / 2 % 2 * 4;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      // Two lanes swap halves, which leaves each with four neighbouring columns.
      const float4 mine = merged[i];
      const float a = __shfl_xor_sync(~0u, is_odd ? mine.x : mine.z, 1);
      const float b = __shfl_xor_sync(~0u, is_odd ? mine.y : mine.w, 1);
      float4 four = is_odd ? float4{a, b, mine.z, mine.w} : float4{mine.x, mine.y, a, b};
      four = {four.x * inverse, four.y * inverse, four.z * inverse, four.w * inverse};
      if (job.clusters == 1) {
        *reinterpret_cast<uint2*>(job.out + first + i * 128) = {ptx::pack<Element>(four.x, four.y),
                                                                ptx::pack<Element>(four.z, four.w)};
      } else {
        *reinterpret_cast<float4*>(job.partial + first + i * 128) = four;
      }
    }
    if (job.clusters > 1 && lane == 0) job.log_sum[row] = exponent + __log2f(total);
  }
}

}  // namespace moekit::sparse_kv
