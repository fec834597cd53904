// The Hopper kernel's host side.
#include "kernels/sparse_kv/hopper/attention.cuh"

namespace moekit::sparse_kv {
namespace {

using Kernel = void (*)(Job, Maps);

// By whether the dtype is bfloat16, then by whether a block's heads fit the narrow kernel.
constexpr Kernel kKernels[2][2] = {{attend<half, false>, attend<half, true>},
                                   {attend<nv_bfloat16, false>, attend<nv_bfloat16, true>}};

// Prepares the device, and sets `count` to the clusters of `cluster` blocks that it runs at once.
struct ResidentClustersCall {
  int cluster, count;

  void run(int, cudaStream_t) {
    for (Kernel kernel : {kKernels[0][0], kKernels[0][1], kKernels[1][0], kKernels[1][1]}) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 sizeof(Shared)));
    }
    cudaLaunchAttribute shape = cluster_of(1, cluster);
    const cudaLaunchConfig_t config{dim3(1, cluster), kThreads, sizeof(Shared), nullptr, &shape, 1};
    check(cudaOccupancyMaxActiveClusters(&count, kKernels[0][0], &config));
  }
};

struct AttendCall : Problem {
  // Its coordinates are (column of an atom, row of an atom, atom of a row, band of eight rows).
  CUtensorMap cache_map(const uint16_t* cache, int width, int64_t stride) const {
    const cuuint32_t atoms = width / kAtomColumns;
    const cuuint64_t row_bytes = stride * sizeof(uint16_t);
    const cuuint64_t sizes[] = {kAtomColumns, kAtomRows, cuuint64_t(selection.kv_heads) * atoms,
                                cuuint64_t(selection.pages) * selection.page_size / kAtomRows};
    const cuuint64_t strides[] = {row_bytes, kAtomRowBytes, kAtomRows * row_bytes};
    const cuuint32_t box[] = {kAtomColumns, kAtomRows, atoms, cuuint32_t(segment_rows / kAtomRows)};
    return encode_map(cache, 4, sizes, strides, box, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
  }

  void run(int, cudaStream_t stream) const {
    const Maps maps{cache_map(latent, kRank, latent_stride), cache_map(rope, kRope, rope_stride)};
    const int head_tiles = ceil_div(group, block_heads);
    const int owned_heads = ceil_div(block_heads, cluster);
    const Job job = {*this,
                     Divisor(clusters),
                     Divisor(head_tiles),
                     Divisor(selection.kv_heads),
                     Divisor(selection.queries),
                     Divisor(selection.block_len / segment_rows),
                     Divisor(selection.page_size),
                     Divisor(owned_heads),
                     owned_heads};
    const unsigned units = selection.batch * selection.queries * selection.kv_heads * head_tiles;
    const dim3 blocks(units * clusters, cluster);
    cudaLaunchAttribute shape = cluster_of(1, cluster);
    const cudaLaunchConfig_t config{blocks, kThreads, sizeof(Shared), stream, &shape, 1};
    const Kernel kernel = kKernels[dtype == Dtype::kBfloat16][block_heads <= kNarrowHeads];
    check(cudaLaunchKernelEx(&config, kernel, job, maps));
  }
};

}  // namespace

MOEKIT_EXPORT(resident_clusters, ResidentClustersCall, cluster, count)
MOEKIT_EXPORT(attend, AttendCall, selection.topk, selection.num_blocks, selection.block_table,
              selection.seq_lens, selection.batch, selection.queries, selection.kv_heads,
              selection.front, selection.chosen, selection.near, selection.block_len,
              selection.page_size, selection.max_pages, selection.pages, q, latent, rope, out,
              partial, log_sum, latent_stride, rope_stride, group, block_heads, segment_rows,
              split_segments, cluster, clusters, dtype, scale_log2)

}  // namespace moekit::sparse_kv
