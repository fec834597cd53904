// Hopper's instructions, one function each. Shared memory is named by its 32-bit address.
#pragma once

#include "kernels/gpu_moe/cuda/tensor_map.cuh"

namespace moekit::ptx {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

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

__device__ __forceinline__ void arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Arrives once this thread's earlier `copy_16` calls have landed.
__device__ __forceinline__ void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void wait(uint32_t barrier, int phase) {
  asm volatile(
      "{\n.reg .pred done;\nagain:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again;\n}" ::"r"(barrier),
      "r"(phase)
      : "memory");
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

// Keeps the compiler from moving uses of the sums across a wait.
__device__ __forceinline__ void pin(float (&sums)[128]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// Tells the compiler that all lanes agree, so that it may use the warp's uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// clang-format off
#define MOEKIT_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define MOEKIT_16(i) MOEKIT_4(i), MOEKIT_4(i + 4), MOEKIT_4(i + 8), MOEKIT_4(i + 12)
#define MOEKIT_64(i) MOEKIT_16(i), MOEKIT_16(i + 16), MOEKIT_16(i + 32), MOEKIT_16(i + 48)
#define MOEKIT_WGMMA(type) \
  asm volatile( \
      "{\n.reg .pred add;\nsetp.ne.b32 add, %130, 0;\n" \
      "wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type " {" \
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, " \
      "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, " \
      "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, " \
      "%70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, " \
      "%87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, " \
      "%103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, " \
      "%117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127" \
      "}, %128, %129, add, 1, 1, %131, %132;\n}" \
      : MOEKIT_64(0), MOEKIT_64(64) \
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
#undef MOEKIT_64
#undef MOEKIT_16
#undef MOEKIT_4

}  // namespace moekit::ptx
