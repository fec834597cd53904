// The threads of a job that holds barriers. See Pool::Lease::run_team.
#pragma once

#include <atomic>
#include <cstdint>

#include "kernels/base/cpu/wait.h"

namespace moekit {

// On a cache line of its own. A copy starts at zero, which lets a vector hold them.
struct alignas(64) Counter {
  Counter() = default;
  Counter(const Counter&) {}
  void operator=(const Counter&) { value.store(0, std::memory_order_relaxed); }

  std::atomic<int64_t> value{0};
};

// One thread's view of its team.
class Team {
 public:
  // The Counters that a team of this size shares. All must start at zero.
  static constexpr int counters_for(int size) { return 2 + 2 * size; }

  Team(Counter* counters, int thread, int size) : thread(thread), size(size), counters_(counters) {}

  // Waits for the whole team. The last thread to arrive first runs `alone`.
  template <typename Function>
  void barrier(Function&& alone) {
    std::atomic<int64_t>&arrived = counters_[0].value, &passed = counters_[1].value;
    ++barriers_;
    victim_ = 0;
    claimed_from(thread).store(0, std::memory_order_relaxed);
    if (++arrived < barriers_ * size) {
      while (wanted_ < wanted_end_ && passed != barriers_) {
        for (int i = 0; i < 8; ++i, wanted_ += 64)
          __builtin_prefetch(reinterpret_cast<void*>(wanted_), 0, 2);
      }
      return wait_until([&] { return passed == barriers_; });
    }
    alone();
    passed.store(barriers_, std::memory_order_release);
  }
  void barrier() {
    barrier([] {});
  }

  // Memory that this thread will read soon, and pulls into its L2 cache while it waits at barriers.
  void prefetch_when_idle(const void* data, size_t bytes) {
    wanted_ = reinterpret_cast<uintptr_t>(data);
    wanted_end_ = wanted_ + bytes;
  }

  // Hands out each of `count` tasks once between two barriers, then returns -1. A thread takes its
  // own range of them in order, which keeps it on its node's memory, and then, if it `helps`,
  // those of the others.
  int64_t claim(int64_t count, bool helps = true) {
    for (; victim_ < (helps ? size : 1); ++victim_) {
      const int owner = (thread + victim_) % size;
      const int64_t first = count * owner / size, own = count * (owner + 1) / size - first;
      if (claimed_from(owner).load(std::memory_order_relaxed) >= own) continue;
      if (const int64_t index = claimed_from(owner)++; index < own) return first + index;
    }
    return -1;
  }

  // Shares out `task(index)`, and returns once all are done.
  template <typename Task>
  void for_each(int64_t count, Task&& task) {
    for (int64_t index; (index = claim(count)) >= 0;) task(index);
    barrier();
  }

  const int thread, size;

 private:
  // Two in turn, since a thread resets the next while others still claim from the current one.
  std::atomic<int64_t>& claimed_from(int owner) {
    return counters_[2 + 2 * owner + barriers_ % 2].value;
  }

  Counter* const counters_;
  int64_t barriers_ = 0;
  int victim_ = 0;
  uintptr_t wanted_ = 0, wanted_end_ = 0;
};

}  // namespace moekit
