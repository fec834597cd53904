// Hopper's copies between global memory, shared memory and registers.
#pragma once

#include "kernels/base/cuda/ptx/sync.cuh"
#include "kernels/base/cuda/tensor_map.cuh"

namespace moekit::ptx {

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Starts to copy 16 bytes, or writes zeros without reading. `kPrefetch` brings 256 bytes to L2.
template <bool kPrefetch = false>
__device__ __forceinline__ void copy_16(uint32_t to, const void* from, bool is_real) {
#define MOEKIT_COPY(hint)                                                                    \
  asm volatile("cp.async.cg.shared.global" hint " [%0], [%1], 16, %2;" ::"r"(to), "l"(from), \
               "r"(is_real ? 16 : 0)                                                         \
               : "memory")
  if constexpr (kPrefetch) MOEKIT_COPY(".L2::256B");
  if constexpr (!kPrefetch) MOEKIT_COPY("");
}

// Like `copy_16` from `from + row * stride`, but only if `is_wanted`. It takes no branch, and keeps
// the compiler from holding a 64-bit address for each row.
__device__ __forceinline__ void copy_16_if(bool is_wanted, uint32_t to, const void* from,
                                           uint32_t row, uint32_t stride, bool is_real) {
  asm volatile(
      "{ .reg .pred wanted; .reg .b64 from;\n"
      "setp.ne.u32 wanted, %5, 0;\n"
      "mad.wide.u32 from, %2, %3, %1;\n"
      "@wanted cp.async.cg.shared.global.L2::256B [%0], [from], 16, %4; }" ::"r"(to),
      "l"(from), "r"(row), "r"(stride), "r"(is_real ? 16 : 0), "r"(uint32_t{is_wanted})
      : "memory");
}

__device__ __forceinline__ void copy_8(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(to), "l"(from) : "memory");
}

__device__ __forceinline__ void copy_4(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Arrives once this thread's earlier `copy_16` calls are complete.
__device__ __forceinline__ void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ uint4 load_16(uint32_t from) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(from)
               : "memory");
  return v;
}

// Writes to a block of the cluster, and counts the bytes on that block's barrier. Both addresses
// come from `in_block`.
__device__ __forceinline__ void send(uint32_t to, int value, uint32_t barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(to),
      "r"(value), "r"(barrier)
      : "memory");
}

__device__ __forceinline__ void send(uint32_t to, float4 value, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
      "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(barrier)
      : "memory");
}

__device__ __forceinline__ void send(uint32_t to, float2 value, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::
          "r"(to),
      "f"(value.x), "f"(value.y), "r"(barrier)
      : "memory");
}

// clang-format off
#define MOEKIT_TMA_LOAD(rank, cast, at, mask, ...) \
  asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes" \
               cast " [%0], [%1, " at "], [%2]" mask ";" \
               :: "r"(to), "l"(&map), "r"(barrier), __VA_ARGS__ : "memory")
#define MOEKIT_LOAD_BOX(rank, at, ...) \
  if constexpr (kToPair) MOEKIT_TMA_LOAD(rank, ".multicast::cluster", at, ", 3", __VA_ARGS__); \
  if constexpr (!kToPair) MOEKIT_TMA_LOAD(rank, "", at, "", __VA_ARGS__)
// clang-format on

// With `kToPair`, both blocks of the cluster get the box, and both barriers count it.
template <bool kToPair = false>
__device__ __forceinline__ void load_box(uint32_t to, const CUtensorMap& map, InStack at,
                                         uint32_t barrier) {
  MOEKIT_LOAD_BOX("3d", "{%3, %4, %5}", "r"(at.column), "r"(at.row), "r"(at.matrix));
}

template <bool kToPair = false>
__device__ __forceinline__ void load_box(uint32_t to, const CUtensorMap& map, int4 at,
                                         uint32_t barrier) {
  MOEKIT_LOAD_BOX("4d", "{%3, %4, %5, %6}", "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w));
}

// A box that is read once leaves L2 first, so that it displaces nothing that will be read again.
__device__ __forceinline__ uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ void load_box_once(uint32_t to, const CUtensorMap& map, InStack at,
                                              uint32_t barrier) {
  MOEKIT_TMA_LOAD("3d", ".L2::cache_hint", "{%3, %4, %5}", ", %6", "r"(at.column), "r"(at.row),
                  "r"(at.matrix), "l"(evict_first()));
}

__device__ __forceinline__ void load_box_once(uint32_t to, const CUtensorMap& map, int4 at,
                                              uint32_t barrier) {
  MOEKIT_TMA_LOAD("4d", ".L2::cache_hint", "{%3, %4, %5, %6}", ", %7", "r"(at.x), "r"(at.y),
                  "r"(at.z), "r"(at.w), "l"(evict_first()));
}

__device__ __forceinline__ void store_box(uint32_t from, const CUtensorMap& map, InStack at) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%2, %3, %4}], [%0];\n"
      "cp.async.bulk.commit_group;" ::"r"(from),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.matrix)
      : "memory");
}

__device__ __forceinline__ void store_box(uint32_t from, const CUtensorMap& map, int4 at) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];\n"
      "cp.async.bulk.commit_group;" ::"r"(from),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
      : "memory");
}

// Waits until at most `kPending` of this thread's stores are still reading shared memory.
template <int kPending>
__device__ __forceinline__ void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Each moves four 8x8 matrices; lane `l` gives the address of row `l % 8` of matrix `l / 8`.
template <bool kTranspose = false>
__device__ __forceinline__ void load_matrices(uint32_t (&r)[4], uint32_t from) {
#define MOEKIT_LDMATRIX(trans)                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" trans ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                            \
               : "r"(from)                                                                 \
               : "memory")
  if constexpr (kTranspose) MOEKIT_LDMATRIX(".trans");
  if constexpr (!kTranspose) MOEKIT_LDMATRIX("");
}

template <bool kTranspose = false>
__device__ __forceinline__ void store_matrices(uint32_t to, const uint32_t* r) {
#define MOEKIT_STMATRIX(trans)                                  \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" trans            \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), \
               "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])       \
               : "memory")
  if constexpr (kTranspose) MOEKIT_STMATRIX(".trans");
  if constexpr (!kTranspose) MOEKIT_STMATRIX("");
}

}  // namespace moekit::ptx
