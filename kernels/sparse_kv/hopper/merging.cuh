// The splits of a cluster send each head's result to the block that owns that head, which merges
// them.
//
// A thread sends four values of a row at once, so each 16 columns of a `Partial` are in the
// order 0 1 8 9 | 2 3 10 11 | 4 5 12 13 | 6 7 14 15.
#pragma once

#include <math_constants.h>

#include "kernels/sparse_kv/hopper/layout.cuh"

namespace moekit::sparse_kv {

__device__ inline uint32_t address_in(int rank, const void* shared) {
  return ptx::in_block(ptx::shared_address(shared), rank);
}

__device__ inline int owned_heads(const Job& job, const Work& work) {
  return max(0, min(job.owned_heads, work.heads - work.rank * job.owned_heads));
}

__device__ inline int bytes_to_receive(const Job& job, const Work& work) {
  return (job.cluster - 1) * owned_heads(job, work) *
         (sizeof(Partial::sums) + sizeof(Partial::softmax));
}

// The partial results replace the tiles, here and in the other blocks. Called by every thread.
__device__ inline void wait_until_tiles_are_free(const Job& job) {
  if (job.cluster > 1) {
    ptx::sync_cluster();
  } else {
    ptx::sync_threads<kThreads>(kAllThreads);
  }
}

// The thread's two rows are the heads `first_head` and `first_head + 8`, here and below.
__device__ inline void send_softmax(const Job& job, const Work& work, Shared& shared,
                                    int first_head, const float (&exponent)[2],
                                    const float (&sum)[2]) {
  const int column = first_column(), head = first_head + 4 * column;
  if (column > 2 || head >= work.heads) return;
  const float2 softmax = column ? float2{exponent[1], sum[1]} : float2{exponent[0], sum[0]};
  const auto [owner, index] = job.by_owned_heads.divide(head);
  float2& to = shared.partials[work.rank * job.owned_heads + index].softmax;
  if (owner == work.rank) {
    to = softmax;
  } else {
    ptx::send(address_in(owner, &to), softmax, address_in(owner, &shared.received));
  }
}

template <int kCount>
__device__ void send_sums(const Job& job, const Work& work, Shared& shared, int first_head,
                          int column, const float (&sums)[kCount]) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    if (first_head + 8 * row >= work.heads) return;
    const auto [owner, index] = job.by_owned_heads.divide(first_head + 8 * row);
    float* partial = shared.partials[work.rank * job.owned_heads + index].sums;
    auto* to = reinterpret_cast<float4*>(partial + column + 2 * first_column());
    const auto four = [&](int step) {
      const int i = 8 * step + 2 * row;
      return float4{sums[i], sums[i + 1], sums[i + 4], sums[i + 5]};
    };
    if (owner == work.rank) {
#pragma unroll
      for (int step = 0; step < kCount / 8; ++step) to[4 * step] = four(step);
    } else {
      const uint32_t theirs = address_in(owner, to);
      const uint32_t barrier = address_in(owner, &shared.received);
#pragma unroll
      for (int step = 0; step < kCount / 8; ++step) {
        ptx::send(theirs + 64 * step, four(step), barrier);
      }
    }
  }
}

// Each warp takes kPieces times 128 columns of a head at a time, from at most kSplits splits. With
// both fixed, all loads of a step are in flight together.
template <typename Element, int kSplits, int kPieces>
__device__ void merge_heads(const Job& job, Shared& shared) {
  constexpr int kHeadSteps = kRank / (128 * kPieces);
  const Work work(job);
  const Selection& selection = job.selection;
  const int64_t rows =
      int64_t{selection.batch * selection.queries * selection.kv_heads} * job.group;
  const int64_t first_row = work.part * rows + work.first_row + work.rank * job.owned_heads;
  const int lane = threadIdx.x % 32, steps = owned_heads(job, work) * kHeadSteps;
  const int lane_column = lane / 4 * 16 + lane % 2 * 8 + lane / 2 % 2 * 4;
  ptx::sync_threads<kThreads>(kAllThreads);
  if (job.cluster > 1) ptx::wait_for_cluster(shared.received, 0);
#pragma unroll 1
  for (int step = threadIdx.x / 32; step < steps; step += kThreads / 32) {
    const int index = step / kHeadSteps, column = step % kHeadSteps * kPieces * 128;
    float2 softmax[kSplits];
    float4 pieces[kSplits][kPieces];
    float exponent = -CUDART_MAX_NORMAL_F, total = 0.0f;
#pragma unroll
    for (int split = 0; split < kSplits; ++split) {
      const bool exists = split < job.cluster;
      const Partial& partial = shared.partials[split * job.owned_heads + index];
      softmax[split] = exists ? partial.softmax : float2{-CUDART_MAX_NORMAL_F, 0.0f};
      exponent = fmaxf(exponent, softmax[split].x);
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        pieces[split][i] =
            exists ? reinterpret_cast<const float4*>(partial.sums + column)[i * 32 + lane]
                   : float4{};
      }
    }
    float factors[kSplits];
#pragma unroll
    for (int split = 0; split < kSplits; ++split) {
      factors[split] = fast_exp2(softmax[split].x - exponent);
      total += factors[split] * softmax[split].y;
    }
    const float inverse = total == 0.0f ? 0.0f : __fdividef(1.0f, total);
    float4 merged[kPieces];
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      float4 sum = {};
#pragma unroll
      for (int split = 0; split < kSplits; ++split) {
        const float factor = factors[split] * inverse;
        const float4 piece = pieces[split][i];
        sum = {sum.x + factor * piece.x, sum.y + factor * piece.y, sum.z + factor * piece.z,
               sum.w + factor * piece.w};
      }
      // Two lanes swap halves, which leaves each with four neighbouring columns.
      const float a = __shfl_xor_sync(kAllLanes, lane % 2 ? sum.x : sum.z, 1);
      const float b = __shfl_xor_sync(kAllLanes, lane % 2 ? sum.y : sum.w, 1);
      merged[i] = lane % 2 ? float4{a, b, sum.z, sum.w} : float4{sum.x, sum.y, a, b};
    }

    const int64_t first = (first_row + index) * kRank + column + lane_column;
    if (job.clusters == 1) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        reinterpret_cast<uint2*>(job.out + first)[i * 32] = {
            pack<Element>(merged[i].x, merged[i].y), pack<Element>(merged[i].z, merged[i].w)};
      }
    } else {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        reinterpret_cast<float4*>(job.partial + first)[i * 32] = merged[i];
      }
      if (column + lane == 0) job.log_sum[first_row + index] = exponent + __log2f(total);
    }
  }
}

template <typename Element>
__device__ void merge_partials(const Job& job, Shared& shared) {
  if (job.cluster == 1) {
    merge_heads<Element, 1, 4>(job, shared);
  } else if (job.cluster == 2) {
    merge_heads<Element, 2, 4>(job, shared);
  } else if (job.cluster <= 4) {
    merge_heads<Element, 4, 2>(job, shared);
  } else {
    merge_heads<Element, kMaxCluster, 1>(job, shared);
  }
}

}  // namespace moekit::sparse_kv
