// The Hopper instructions that only the attention uses.
#pragma once

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "kernels/hopper.cuh"

namespace moekit::sparse_kv::ptx {

using namespace moekit::ptx;

template <int kCount>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kBarrier, int kThreads>
__device__ void sync() {
  asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "n"(kThreads) : "memory");
}

// A predicate, because a branch between two wgmmas would serialise them.
__device__ inline void arrive_if(bool condition, uint64_t& barrier) {
  asm volatile(
      "{ .reg .pred wanted;\n"
      "setp.ne.u32 wanted, %1, 0;\n"
      "@wanted mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(shared_address(&barrier)),
      "r"(uint32_t{condition})
      : "memory");
}

__device__ inline bool is_complete(uint64_t& barrier, int parity) {
  uint32_t complete;
  asm volatile(
      "{ .reg .pred done;\n"
      "mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\n"
      "selp.u32 %0, 1, 0, done; }"
      : "=r"(complete)
      : "r"(shared_address(&barrier)), "r"(parity)
      : "memory");
  return complete;
}

// Like wait(), for data that other blocks of the cluster sent.
__device__ inline void wait_for_cluster(uint64_t& barrier, int parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
}

__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Publishes no writes, which would take a fence across the whole GPU.
__device__ inline void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

__device__ inline uint32_t address_in(int rank, const void* shared) {
  return in_block(shared_address(shared), rank);
}

__device__ inline void send(uint32_t to, float4 value, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
      "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(barrier)
      : "memory");
}

__device__ inline void send(uint32_t to, float2 value, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::
          "r"(to),
      "f"(value.x), "f"(value.y), "r"(barrier)
      : "memory");
}

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ inline void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

__device__ inline void copy_box(uint32_t to, const CUtensorMap& map, int atom, int band,
                                uint64_t& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {0, 0, %2, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(atom), "r"(band), "r"(shared_address(&barrier))
      : "memory");
}

// Copies 16 bytes, or writes zeros without reading.
__device__ inline void copy_16(uint32_t to, const void* from, bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(real ? 16 : 0)
               : "memory");
}

__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ inline void load_matrices(uint32_t (&to)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

__device__ inline void load_transposed(uint32_t (&to)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

__device__ inline void store_matrices(uint32_t row, const uint32_t (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

__device__ inline float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <typename Element>
__device__ uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<Element, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <typename Element>
__device__ float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<Element, __half>) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
}

// Describes a wgmma operand made of swizzled atoms: 1024 bytes from one to the next along a row,
// and `band_bytes` from eight rows to the next eight.
__device__ inline uint64_t operand(uint32_t start, uint64_t band_bytes) {
  return 1ull << 62 | band_bytes >> 4 << 32 | uint64_t{1024 >> 4} << 16 | (start & 0x3ffff) >> 4;
}

// Describes a 64 x 16 operand stored as two unswizzled runs of 64 rows by 8 columns.
__device__ inline uint64_t narrow_operand(uint32_t start) {
  constexpr uint64_t kLayout = uint64_t{128 >> 4} << 32 | uint64_t{1024 >> 4} << 16;
  return kLayout | (start & 0x3ffff) >> 4;
}

__device__ inline uint64_t advance(uint64_t operand, int bytes) {
  return (operand & ~0xffffffffull) | (static_cast<uint32_t>(operand) + (bytes >> 4));
}

template <int kCount>
__device__ void begin_products(float (&sums)[kCount]) {
  pin(sums);
  begin_mmas();
}

template <int kCount>
__device__ void finish_products(float (&sums)[kCount]) {
  commit_mmas();
  wait_for_mmas<0>();
  pin(sums);
}

// clang-format off
#define MOEKIT_LIST_32 \
  "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
  "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}"
#define MOEKIT_WGMMA(shape, ...)                                                      \
  if constexpr (std::is_same_v<Element, __half>) {                                    \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " __VA_ARGS__);  \
  } else {                                                                            \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " __VA_ARGS__); \
  }

// sums[64, 64] (+)= a[64, 16] * b[64, 16]^T, with `a` in shared memory.
template <typename Element, bool kAdd>
__device__ void product_64(float (&sums)[32], uint64_t a, uint64_t b) {
  MOEKIT_WGMMA("m64n64k16", MOEKIT_LIST_32 ", %32, %33, %34, 1, 1, 0, 0;"
               : MOEKIT_SUMS_32(sums, 0) : "l"(a), "l"(b), "n"(int{kAdd}))
}

// sums[64, 64] += a[64, 16] * b[64, 16]^T, with `a` in registers.
template <typename Element>
__device__ void product_64(float (&sums)[32], const uint32_t (&a)[4], uint64_t b) {
  MOEKIT_WGMMA("m64n64k16", MOEKIT_LIST_32 ", {%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
               : MOEKIT_SUMS_32(sums, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
}

// sums[64, 256] += a[64, 16] * b[16, 256].
template <typename Element>
__device__ void product_256(float (&sums)[128], uint64_t a, uint64_t b) {
  MOEKIT_WGMMA("m64n256k16", MOEKIT_LIST_128 ", %128, %129, 1, 1, 1, 0, 1;"
               : MOEKIT_SUMS_128(sums) : "l"(a), "l"(b))
}

#define MOEKIT_MMA(types)                                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32"                                     \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                        \
      : MOEKIT_SUMS_4(sums, 2 * i)                                                              \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[i]), "r"(b[i + 1]))

// sums[16, 16] += a[16, 16] * b[16, 16], by one warp and all in registers.
template <typename Element>
__device__ void product_16(float* sums, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    if constexpr (std::is_same_v<Element, __half>) {
      MOEKIT_MMA("f16.f16");
    } else {
      MOEKIT_MMA("bf16.bf16");
    }
  }
}
// clang-format on

}  // namespace moekit::sparse_kv::ptx
