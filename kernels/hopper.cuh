// The Hopper instructions that several ops use, one function each. Shared memory is named by its
// 32-bit address.
#pragma once

#include <cstdint>

namespace moekit::ptx {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// The same place in the shared memory of the cluster's block `rank`.
__device__ __forceinline__ uint32_t in_block(uint32_t address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Makes this thread's writes to shared memory visible to the copy engine and the tensor cores.
__device__ __forceinline__ void fence_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void init_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void wait(uint32_t barrier, int phase) {
  asm volatile(
      "{\n.reg .pred done;\nagain:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again;\n}" ::"r"(barrier),
      "r"(phase)
      : "memory");
}

__device__ __forceinline__ void init_barrier(uint64_t& barrier, int arrivals) {
  init_barrier(shared_address(&barrier), arrivals);
}

__device__ __forceinline__ void arrive_expecting(uint64_t& barrier, int bytes) {
  arrive_expecting(shared_address(&barrier), bytes);
}

__device__ __forceinline__ void wait(uint64_t& barrier, int phase) {
  wait(shared_address(&barrier), phase);
}

__device__ __forceinline__ void begin_mmas() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_mmas() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wait_for_mmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of the sums across the asynchronous products.
template <int kCount>
__device__ __forceinline__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// An asm statement takes only literal text and a written-out operand list.
// clang-format off
#define MOEKIT_LIST_128 \
  "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
  "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, " \
  "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, " \
  "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, " \
  "%70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, " \
  "%87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, " \
  "%103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, " \
  "%117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127}"
#define MOEKIT_SUMS_4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define MOEKIT_SUMS_16(d, i) \
  MOEKIT_SUMS_4(d, i), MOEKIT_SUMS_4(d, i + 4), MOEKIT_SUMS_4(d, i + 8), MOEKIT_SUMS_4(d, i + 12)
#define MOEKIT_SUMS_32(d, i) MOEKIT_SUMS_16(d, i), MOEKIT_SUMS_16(d, i + 16)
#define MOEKIT_SUMS_128(d) \
  MOEKIT_SUMS_32(d, 0), MOEKIT_SUMS_32(d, 32), MOEKIT_SUMS_32(d, 64), MOEKIT_SUMS_32(d, 96)
// clang-format on

}  // namespace moekit::ptx
