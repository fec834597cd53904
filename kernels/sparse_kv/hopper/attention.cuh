// Attention of some query heads over one split of a query's selected rows.
//
// One warpgroup turns each tile's keys into softmax weights while two others add up the previous
// tile's values and then request the tile that replaces it. The splits of a cluster merge their
// results through each other's shared memory.
#pragma once

#include "kernels/sparse_kv/hopper/layout.cuh"
#include "kernels/sparse_kv/hopper/merging.cuh"
#include "kernels/sparse_kv/hopper/narrow.cuh"
#include "kernels/sparse_kv/hopper/wide.cuh"

namespace moekit::sparse_kv {

template <typename Element, bool kNarrow>
__global__ void __launch_bounds__(kThreads, 1)
    attend(const __grid_constant__ Job job, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (uniform(threadIdx.x / kWarpgroup) == 0) {
    ptx::grow_registers<kNarrow ? 232 : 184>();
    if constexpr (kNarrow) {
      narrow::compute_weights<Element>(job, shared);
    } else {
      wide::compute_weights<Element>(job, shared);
    }
  } else {
    ptx::shrink_registers<kNarrow ? 136 : 160>();
    if constexpr (kNarrow) {
      narrow::sum_values<Element>(job, maps, shared);
    } else {
      wide::sum_values<Element>(job, maps, shared);
    }
  }
  __syncwarp();
  merge_partials<Element>(job, shared);
}

}  // namespace moekit::sparse_kv
