// The thread pool as other native modules see it. They receive `CpuPool.address` from Python and
// call through the virtual table, so they link nothing of this package.
#pragma once

#include <atomic>
#include <cstdint>

namespace moekit {

class ThreadPool {
 public:
  using Body = void (*)(void* context, int seat);

  virtual int threads() const = 0;

  // Calls `body` on the calling thread, as seat 0, and on every other thread that arrives before
  // that call returns, each with its own seat below threads(). Any one call must therefore be able
  // to do all the work. Returns once all have returned. `body` must not throw.
  virtual void run(Body body, void* context) = 0;

  template <typename Function>
  void run(Function&& function) {
    auto call = [&](int seat) { function(seat); };
    run([](void* context, int seat) { (*static_cast<decltype(call)*>(context))(seat); }, &call);
  }

  // Calls `task(index, seat)` for each index below `count`, handing them out as threads fall idle.
  template <typename Task>
  void for_each(int64_t count, Task&& task) {
    std::atomic<int64_t> next{0};
    run([&](int seat) {
      for (int64_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < count;) task(i, seat);
    });
  }

 protected:
  ~ThreadPool() = default;
};

}  // namespace moekit
