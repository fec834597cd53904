// The Hopper instructions that only the grouped GEMM uses.
#pragma once

#include "kernels/gpu_moe/cuda/tensor_map.cuh"
#include "kernels/hopper.cuh"

namespace moekit::ptx {

template <int kThreads>
__device__ __forceinline__ void sync_threads(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// Every thread of the cluster takes part. It orders the set-up of barriers, and no other memory.
__device__ __forceinline__ void sync_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster;\n"
      "barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::
          : "memory");
}

// True in one lane of the warp, in a way that lets the compiler issue a copy without a loop.
__device__ __forceinline__ bool elect() {
  int chosen;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.b32 %0, 1, 0, p;\n}"
               : "=r"(chosen));
  return chosen;
}

__device__ __forceinline__ void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void arrive_in_block(uint32_t barrier, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, rank))
               : "memory");
}

// Writes to a block of the cluster, and counts the four bytes on that block's barrier.
__device__ __forceinline__ void send(uint32_t to, int value, uint32_t barrier, int rank) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                   in_block(to, rank)),
               "r"(value), "r"(in_block(barrier, rank))
               : "memory");
}

// Arrives once this thread's earlier `copy_16` calls have landed.
__device__ __forceinline__ void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Copies 16 bytes, or writes 16 zeros without reading.
__device__ __forceinline__ void copy_16(uint32_t to, const void* from, bool is_real) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(is_real ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ uint4 load_16(uint32_t from) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(from)
               : "memory");
  return v;
}

// Coordinates in a `stack_map` and in a `ragged_map`.
struct InStack {
  int column, row, matrix;
};
struct InRows {
  int column, row, start, count;
};

// With `kToPair`, both blocks of the cluster get the box, and both barriers count it.
template <bool kToPair>
__device__ __forceinline__ void load_box(uint32_t to, const CUtensorMap& map, InStack at,
                                         uint32_t barrier) {
#define MOEKIT_LOAD(cast, mask)                                                                   \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" cast \
               " [%0], [%1, {%3, %4, %5}], [%2]" mask ";" ::"r"(to),                              \
               "l"(&map), "r"(barrier), "r"(at.column), "r"(at.row), "r"(at.matrix)               \
               : "memory")
  if constexpr (kToPair) {
    MOEKIT_LOAD(".multicast::cluster", ", 3");
  } else {
    MOEKIT_LOAD("", "");
  }
#undef MOEKIT_LOAD
}

template <bool kToPair>
__device__ __forceinline__ void load_box(uint32_t to, const CUtensorMap& map, InRows at,
                                         uint32_t barrier) {
#define MOEKIT_LOAD(cast, mask)                                                                   \
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes" cast \
               " [%0], [%1, {%3, %4, %5, %6}], [%2]" mask ";" ::"r"(to),                          \
               "l"(&map), "r"(barrier), "r"(at.column), "r"(kRaggedRows - at.count + at.row),     \
               "r"(at.start + at.count), "r"(kRaggedRows)                                         \
               : "memory")
  if constexpr (kToPair) {
    MOEKIT_LOAD(".multicast::cluster", ", 3");
  } else {
    MOEKIT_LOAD("", "");
  }
#undef MOEKIT_LOAD
}

__device__ __forceinline__ void store_box(uint32_t from, const CUtensorMap& map, InStack at) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%2, %3, %4}], [%0];\n"
      "cp.async.bulk.commit_group;" ::"r"(from),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.matrix)
      : "memory");
}

__device__ __forceinline__ void store_box(uint32_t from, const CUtensorMap& map, InRows at) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];\n"
      "cp.async.bulk.commit_group;" ::"r"(from),
      "l"(&map), "r"(at.column), "r"(kRaggedRows - at.count + at.row), "r"(at.start + at.count),
      "r"(kRaggedRows)
      : "memory");
}

// Waits until at most `kPending` of this thread's stores are still reading shared memory.
template <int kPending>
__device__ __forceinline__ void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Stores four 8x8 matrices; lane `l` gives the address of row `l % 8` of matrix `l / 8`.
template <bool kTranspose>
__device__ __forceinline__ void store_matrices(uint32_t to, const uint32_t* r) {
  if constexpr (kTranspose) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
                 "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
                 "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
                 : "memory");
  }
}

// Describes swizzled boxes of 64 rows to wgmma: 8 rows take 1024 bytes, and a box 8192.
__device__ __forceinline__ uint64_t describe(uint32_t address, int offset) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  const uint32_t low = (8192 >> 4 << 16) + ((address & 0x3ffff) >> 4) + (offset >> 4);
  return kSwizzle128 | uint64_t{1024 >> 4} << 32 | low;
}

// Tells the compiler that all lanes agree, so that it may use the warp's uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// clang-format off
#define MOEKIT_WGMMA(type) \
  asm volatile( \
      "{\n.reg .pred add;\nsetp.ne.b32 add, %130, 0;\n" \
      "wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type " " \
      MOEKIT_LIST_128 ", %128, %129, add, 1, 1, %131, %132;\n}" \
      : MOEKIT_SUMS_128(d) \
      : "l"(a), "l"(b), "r"(int{add}), "n"(int{kTransposeA}), "n"(int{kTransposeB}))
// clang-format on

// d[64,256] = a[64,16] @ b[256,16].T, added to d if `add`. A transposed operand has depth as rows.
template <typename T, bool kTransposeA, bool kTransposeB>
__device__ __forceinline__ void mma(float (&d)[128], uint64_t a, uint64_t b, bool add) {
  if constexpr (std::is_same_v<T, half>) {
    MOEKIT_WGMMA("f16");
  } else {
    MOEKIT_WGMMA("bf16");
  }
}

#undef MOEKIT_WGMMA

}  // namespace moekit::ptx
