// Persistent worker threads, and the scratch memory that their jobs share. One job runs at a time.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "kernels/base/cpu/function_ref.h"
#include "kernels/base/cpu/pages.h"
#include "kernels/base/cpu/team.h"

namespace moekit {

struct Placement {
  // An index into the pool's nodes.
  int node = 0;
  // Where the thread may run; empty to inherit that. Thread 0 is the caller, which is never moved.
  std::vector<int> cpus;
};

// What each thread of a job runs, given its index and the number of threads that can join.
using Job = FunctionRef<void(int thread, int threads)>;

class Workers;

class Pool {
 public:
  explicit Pool(int threads) : Pool(std::vector<Placement>(threads), {kAnyNode}) {}
  // `nodes` are the kernel's NUMA node numbers, or kAnyNode. Each needs a thread.
  Pool(std::vector<Placement> placements, std::vector<int> nodes);
  ~Pool();

  int threads() const { return placements_.size(); }
  const std::vector<int>& nodes() const { return nodes_; }
  int node_of(int thread) const { return placements_[thread].node; }
  int threads_on(int node) const;
  size_t scratch_bytes();

  // Sole use of the pool, for as long as this lives. No job may throw.
  class Lease {
   public:
    explicit Lease(Pool& pool);

    // Calls `body(thread)` on the calling thread, as thread 0, and on every worker that wakes
    // before that call returns. Any one call must therefore be able to do all the work.
    void run(FunctionRef<void(int thread)> body);
    // Calls `task(index, thread)` for each index below `count`, as threads fall idle.
    void for_each(int64_t count, FunctionRef<void(int64_t index, int thread)> task);
    // Calls `body` on every thread, however late it wakes, so the job may hold barriers.
    void run_team(FunctionRef<void(Team&)> body);
    // Page-aligned, with stale content, valid until the next call. Throws std::bad_alloc.
    uint8_t* scratch(size_t bytes);

   private:
    friend class Pool;
    void start(Job job);

    Pool& pool_;
    Workers& workers_;
    std::lock_guard<std::mutex> lock_;
  };

 private:
  Workers& workers();

  const std::vector<Placement> placements_;
  const std::vector<int> nodes_;
  bool is_placed_ = false;  // If thread 0 has CPUs. Such a pool never borrows torch's threads.
  std::atomic<Workers*> workers_{nullptr};
};

// After each op, torch's OpenMP threads spin for milliseconds, on the very cores that the pool
// wants. While they do, a job runs on them and the pool's own workers sleep.
// Runs the job on them and returns true, or returns false if they are absent, asleep, too
// few, or not the calling thread's to use.
bool run_on_torch_threads(int threads, Job job);

}  // namespace moekit
