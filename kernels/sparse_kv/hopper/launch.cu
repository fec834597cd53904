// The Hopper kernel's C interface, for ctypes. Each function returns null or what went wrong.
#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include "kernels/sparse_kv/hopper/attention.cuh"

namespace moekit::sparse_kv {
namespace {

const char* explain(cudaError_t status) {
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

// Looked up at run time, so that the library loads on a machine with no driver.
PFN_cuTensorMapEncodeTiled_v12000 map_encoder() {
  static void* const function = [] {
    void* found = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, cudaEnableDefault);
#endif
    return found;
  }();
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

bool describe_cache(CUtensorMap& map, const Problem& problem, const uint16_t* cache, int width,
                    int64_t stride) {
  const Selection& selection = problem.selection;
  const cuuint32_t atoms = width / kAtomColumns;
  const cuuint64_t row_bytes = stride * sizeof(uint16_t);
  const cuuint64_t shape[] = {kAtomColumns, kAtomRows, cuuint64_t(selection.kv_heads) * atoms,
                              cuuint64_t(selection.pages) * selection.page_size / kAtomRows};
  const cuuint64_t strides[] = {row_bytes, kAtomRowBytes, kAtomRows * row_bytes};
  const cuuint32_t box[] = {kAtomColumns, kAtomRows, atoms,
                            cuuint32_t(problem.segment_rows / kAtomRows)};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  return map_encoder() &&
         map_encoder()(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<uint16_t*>(cache), shape,
                       strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                       CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                       CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

using Kernel = void (*)(Job, Maps);

// By `is_bf16`, then by whether a block's heads fit the narrow kernel.
constexpr Kernel kKernels[2][2] = {{attend<__half, false>, attend<__half, true>},
                                   {attend<__nv_bfloat16, false>, attend<__nv_bfloat16, true>}};

struct Launch {
  cudaLaunchAttribute attribute{};
  cudaLaunchConfig_t config{};

  Launch(unsigned clusters, unsigned cluster, cudaStream_t stream) {
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {1, cluster, 1};
    config = {dim3(clusters, cluster), dim3(kThreads), sizeof(Shared), stream, &attribute, 1};
  }
  Launch(const Launch&) = delete;
};

}  // namespace

// Prepares the current device, and counts the clusters of `cluster` blocks that it runs at once.
extern "C" const char* moekit_resident_clusters(int cluster, int* count) {
  for (Kernel kernel : {kKernels[0][0], kKernels[0][1], kKernels[1][0], kKernels[1][1]}) {
    const cudaError_t status =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared));
    if (status != cudaSuccess) return explain(status);
  }
  const Launch launch(1, cluster, nullptr);
  return explain(cudaOccupancyMaxActiveClusters(count, kKernels[0][0], &launch.config));
}

extern "C" const char* moekit_attend(const Problem* problem, int device, cudaStream_t stream) {
  // A thread that has made no CUDA call yet has no context, which the encoder needs.
  if (const char* error = explain(cudaSetDevice(device))) return error;
  Maps maps;
  if (!describe_cache(maps.latent, *problem, problem->latent, kRank, problem->latent_stride) ||
      !describe_cache(maps.rope, *problem, problem->rope, kRope, problem->rope_stride)) {
    return "the driver could not describe the cache to the copy engine";
  }
  const Selection& selection = problem->selection;
  const int head_tiles = (problem->group + problem->block_heads - 1) / problem->block_heads;
  const int owned_heads = (problem->block_heads + problem->cluster - 1) / problem->cluster;
  const Job job = {*problem,
                   Divisor(problem->clusters),
                   Divisor(head_tiles),
                   Divisor(selection.kv_heads),
                   Divisor(selection.queries),
                   Divisor(selection.block_len / problem->segment_rows),
                   Divisor(selection.page_size),
                   Divisor(owned_heads),
                   owned_heads};
  const unsigned units = selection.batch * selection.queries * selection.kv_heads * head_tiles;
  const Launch launch(units * problem->clusters, problem->cluster, stream);
  const Kernel kernel = kKernels[problem->is_bf16][problem->block_heads <= kNarrowHeads];
  return explain(cudaLaunchKernelEx(&launch.config, kernel, job, maps));
}

}  // namespace moekit::sparse_kv
