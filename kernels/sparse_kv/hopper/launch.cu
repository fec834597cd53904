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
  const cuuint64_t shape[] = {cuuint64_t(selection.kv_heads) * width,
                              cuuint64_t(selection.pages) * selection.page_size};
  const cuuint64_t row_bytes = stride * sizeof(uint16_t);
  const cuuint32_t box[] = {kPanelColumns, cuuint32_t(problem.segment_rows)}, steps[] = {1, 1};
  return map_encoder() &&
         map_encoder()(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<uint16_t*>(cache), shape,
                       &row_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                       CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                       CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

struct Launch {
  cudaLaunchAttribute attribute{};
  cudaLaunchConfig_t config{};

  Launch(unsigned blocks, unsigned cluster, cudaStream_t stream) {
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {cluster, 1, 1};
    config = {dim3(blocks), dim3(kThreads), sizeof(Shared), stream, &attribute, 1};
  }
  Launch(const Launch&) = delete;
};

}  // namespace

// Prepares the current device, and counts the clusters of `cluster` blocks that it runs at once.
extern "C" const char* moekit_resident_clusters(int cluster, int* count) {
  for (auto kernel : {attend<__half>, attend<__nv_bfloat16>}) {
    const cudaError_t status =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared));
    if (status != cudaSuccess) return explain(status);
  }
  const Launch launch(cluster, cluster, nullptr);
  return explain(cudaOccupancyMaxActiveClusters(count, attend<__half>, &launch.config));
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
  const unsigned units = selection.batch * selection.queries * selection.kv_heads *
                         ((problem->group + kHeads - 1) / kHeads);
  const Launch launch(units * problem->splits, problem->cluster, stream);
  const auto kernel = problem->is_bf16 ? attend<__nv_bfloat16> : attend<__half>;
  return explain(cudaLaunchKernelEx(&launch.config, kernel, *problem, maps));
}

}  // namespace moekit::sparse_kv
