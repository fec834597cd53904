// Hopper's barriers, fences and clusters. Shared memory is named by its 32-bit address.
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

// Makes this thread's writes to shared memory visible to TMA and the tensor cores.
__device__ __forceinline__ void fence_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

template <int kCount>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// True in one lane of the warp, in a way that lets the compiler issue a copy without a loop.
__device__ __forceinline__ bool elect() {
  int chosen;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.b32 %0, 1, 0, p;\n}"
               : "=r"(chosen));
  return chosen;
}

template <int kThreads>
__device__ __forceinline__ void sync_threads(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// Orders no memory accesses, which would take a fence across the whole GPU.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

// Lets the cluster's other blocks use this thread's new mbarriers after the next `sync_cluster`.
__device__ __forceinline__ void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// For a kernel with an `early_start`: waits for the previous one, and lets the next start.
__device__ __forceinline__ void follow_previous_kernel() {
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
}

// A place in a ring of pipeline stages, and the phase that the stage's barriers are in.
template <int kStages>
struct Ring {
  int stage = 0, phase = 0;

  __device__ __forceinline__ void advance() {
    if (++stage == kStages) stage = 0, phase ^= 1;
  }
};

__device__ __forceinline__ void init_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void arrive_in_block(uint32_t barrier, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, rank))
               : "memory");
}

// A predicate, because a branch between two wgmmas would serialise them.
__device__ __forceinline__ void arrive_if(bool condition, uint64_t& barrier) {
  asm volatile(
      "{ .reg .pred wanted;\n"
      "setp.ne.u32 wanted, %1, 0;\n"
      "@wanted mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(shared_address(&barrier)),
      "r"(uint32_t{condition})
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

// Like wait(), for data that other blocks of the cluster sent.
__device__ __forceinline__ void wait_for_cluster(uint64_t& barrier, int phase) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(shared_address(&barrier)),
      "r"(phase)
      : "memory");
}

__device__ __forceinline__ bool is_complete(uint64_t& barrier, int phase) {
  uint32_t complete;
  asm volatile(
      "{ .reg .pred done;\n"
      "mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\n"
      "selp.u32 %0, 1, 0, done; }"
      : "=r"(complete)
      : "r"(shared_address(&barrier)), "r"(phase)
      : "memory");
  return complete;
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

}  // namespace moekit::ptx
