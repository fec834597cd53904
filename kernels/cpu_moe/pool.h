// Persistent workers, and the scratch memory that their jobs share. One job runs at a time.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "kernels/cpu_moe/pages.h"
#include "kernels/cpu_moe/parallel.h"

namespace moekit::cpu_moe {

struct Seat {
  // An index into the pool's nodes.
  int node = 0;
  // Where its worker may run; empty for anywhere. Seat 0 is the caller, which is never moved.
  std::vector<int> cpus;
};

class Crew;

class Pool final : public ThreadPool {
 public:
  explicit Pool(int threads) : Pool(std::vector<Seat>(threads), {kAnyNode}) {}
  // `nodes` are the kernel's NUMA node numbers, or kAnyNode. Each needs a seat.
  Pool(std::vector<Seat> seats, std::vector<int> nodes);
  ~Pool();

  int threads() const override { return seats_.size(); }
  using ThreadPool::run;
  void run(Body body, void* context) override { Lease(*this).run(body, context); }

  const std::vector<int>& nodes() const { return nodes_; }
  int node_of(int seat) const { return seats_[seat].node; }
  int threads_on(int node) const;
  size_t scratch_bytes();

  // Sole use of the pool, for as long as this lives.
  class Lease final : public ThreadPool {
   public:
    explicit Lease(Pool& pool);

    int threads() const override { return pool_.threads(); }
    using ThreadPool::run;
    void run(Body body, void* context) override;
    // Page-aligned, with stale content, valid until the next call. Throws std::bad_alloc.
    uint8_t* scratch(size_t bytes);

   private:
    friend class Pool;
    Pool& pool_;
    Crew& crew_;
    std::lock_guard<std::mutex> lock_;
  };

 private:
  Crew& crew();

  const std::vector<Seat> seats_;
  const std::vector<int> nodes_;
  bool is_placed_ = false;
  std::atomic<Crew*> crew_{nullptr};
};

}  // namespace moekit::cpu_moe
