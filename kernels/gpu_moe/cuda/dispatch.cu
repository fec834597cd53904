// A stable counting sort of slots by expert.
//
// Each warp owns a run of slots. A slot's row is the number of slots of lower experts, plus those
// of its own expert in earlier blocks, earlier warps and earlier lanes.

#include <algorithm>

#include "kernels/gpu_moe/cuda/calls.cuh"
#include "kernels/gpu_moe/cuda/common.cuh"

namespace moekit {
namespace {

// As in _routing.py.
constexpr int kOneKernelSlots = 4096;
constexpr int kMaxBlocks = 128;

// A warp's turn at 32 slots is slow enough that one multiprocessor should have few of them.
constexpr int kSlotsPerBlock = 1024;
constexpr int kFewSlotsPerBlock = 512;
constexpr int kMaxWarps = 32;
constexpr int kSharedInts = 48 * 1024 / sizeof(int);

__global__ void count_kernel(Ids ids, int slots, int block_slots, int* block_counts) {
  extern __shared__ int counts[];
  const int bins = ids.experts + 1;
  for (int bin = threadIdx.x; bin < bins; bin += blockDim.x) counts[bin] = 0;
  __syncthreads();
  const int begin = blockIdx.x * block_slots, end = min(slots, begin + block_slots);
  for (int slot = begin + threadIdx.x; slot < end; slot += blockDim.x) {
    atomicAdd(&counts[ids[slot]], 1);
  }
  __syncthreads();
  for (int bin = threadIdx.x; bin < bins; bin += blockDim.x) {
    block_counts[blockIdx.x * bins + bin] = counts[bin];
  }
}

// Without `block_counts`, each block counts the others' slots itself.
__global__ void __launch_bounds__(kMaxWarps* kWarp)
    place_kernel(Ids ids, int warp_slots, const int* block_counts, int top_k, Routing routing) {
#if __CUDA_ARCH__ >= 900
  // A kernel that was launched to start early may prepare the tokens meanwhile.
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  extern __shared__ int shared[];
  const int bins = ids.experts + 1, warps = blockDim.x / kWarp;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  int* const totals = shared;
  int* const starts = shared + bins;
  int* const by_warp = shared + 2 * bins;
  int* const mine = by_warp + warp * bins;
  const int begin = (blockIdx.x * warps + warp) * warp_slots;
  const int end = min(routing.slots, begin + warp_slots);

  for (int index = threadIdx.x; index < (2 + warps) * bins; index += blockDim.x) shared[index] = 0;
  __syncthreads();
  for (int slot = begin + lane; slot < end; slot += kWarp) atomicAdd(&mine[ids[slot]], 1);
  if (!block_counts && gridDim.x > 1) {
    const int own_slots = warps * warp_slots, first = blockIdx.x * own_slots;
#pragma unroll 8
    for (int slot = threadIdx.x; slot < routing.slots; slot += blockDim.x) {
      const int bin = ids[slot];
      if (slot < first || slot >= first + own_slots) atomicAdd(&totals[bin], 1);
      if (slot < first) atomicAdd(&starts[bin], 1);
    }
  } else if (block_counts) {
#pragma unroll 4
    for (int index = threadIdx.x; index < gridDim.x * bins; index += blockDim.x) {
      const int count = block_counts[index], block = index / bins, bin = index % bins;
      if (block != blockIdx.x) atomicAdd(&totals[bin], count);
      if (block < blockIdx.x) atomicAdd(&starts[bin], count);
    }
  }
  __syncthreads();

  for (int bin = threadIdx.x; bin < bins; bin += blockDim.x) {
    int before = 0;
    for (int other = 0; other < warps; ++other) {
      const int count = by_warp[other * bins + bin];
      by_warp[other * bins + bin] = before;
      before += count;
    }
    totals[bin] += before;
  }
  __syncthreads();

  if (warp == 0) {
    for (int first = 0, before = 0; first < bins; first += kWarp) {
      const int bin = first + lane, total = bin < bins ? totals[bin] : 0;
      const int offset = before + inclusive_scan(total) - total;
      if (bin < bins) starts[bin] += offset;
      if (blockIdx.x == 0 && bin < bins) routing.offsets[bin] = offset;
      if (blockIdx.x == 0 && bin < ids.experts) routing.counts[bin] = total;
      before = __shfl_sync(kAllLanes, offset + total, kWarp - 1);
    }
    if (blockIdx.x == 0 && lane == 0) *routing.next_tile = 0;
  }
  __syncthreads();

  for (int first = begin; first < end; first += kWarp) {
    const int slot = first + lane, bin = slot < end ? ids[slot] : -1;
    const unsigned same = __match_any_sync(kAllLanes, bin);
    const int rank = __popc(same & ((1u << lane) - 1));
    if (slot < end) {
      const int row = starts[bin] + mine[bin] + rank;
      routing.order[row] = slot;
      routing.inverse[slot] = row;
      routing.tokens[row] = slot / top_k;
    }
    __syncwarp();
    if (slot < end && rank == 0) mine[bin] += __popc(same);
    __syncwarp();
  }
}

// Loads a kernel, which fails if the driver is too old or the library has no code for the GPU.
struct ProbeCall {
  int arch;

  void run(int, cudaStream_t) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, place_kernel));
    arch = attributes.binaryVersion;
  }
};

}  // namespace

void DispatchCall::run(int, cudaStream_t stream) const {
  const int bins = experts + 1;
  const bool is_few = slots <= kOneKernelSlots;
  const int block_slots = is_few ? kFewSlotsPerBlock : kSlotsPerBlock;
  const int blocks = std::clamp(ceil_div(slots, block_slots), 1, kMaxBlocks);
  const int warps =
      std::min({kMaxWarps, kSharedInts / bins - 2, slots / kWarp + 1, block_slots / kWarp});
  if (warps < 1) throw std::runtime_error("too many experts");
  const int warp_slots = ceil_div(slots, blocks * warps * kWarp) * kWarp;
  const Ids ids{expert_ids, id_bytes, experts};
  if (!is_few) {
    launch(count_kernel, blocks, kMaxWarps * kWarp, bins * sizeof(int), stream, ids, slots,
           warps * warp_slots, scratch);
  }
  launch(place_kernel, blocks, warps * kWarp, (2 + warps) * bins * sizeof(int), stream, ids,
         warp_slots, is_few ? nullptr : scratch, top_k, Routing(table, slots, experts));
}

MOEKIT_EXPORT(probe, ProbeCall, arch)
MOEKIT_EXPORT(dispatch, DispatchCall, expert_ids, table, scratch, id_bytes, slots, top_k, experts)

}  // namespace moekit
