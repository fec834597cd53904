#include "kernels/base/cpu/pool.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <memory>
#include <stdexcept>
#include <system_error>
#include <thread>

#include "kernels/base/cpu/wait.h"

namespace moekit {
namespace {

// Long enough to stay awake from one layer of a model to the next.
constexpr std::chrono::microseconds kSpinTime{1000};

std::atomic<int> forks{0};

int fork_count() {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks;
}

// A refusal leaves the thread where it is, which is slower at worst.
void move_to(const std::vector<int>& cpus) {
  if (cpus.empty()) return;
  std::vector<cpu_set_t> set(*std::max_element(cpus.begin(), cpus.end()) / CPU_SETSIZE + 1);
  const size_t bytes = set.size() * sizeof(cpu_set_t);
  for (int cpu : cpus) CPU_SET_S(cpu, bytes, set.data());
  sched_setaffinity(0, bytes, set.data());
}

}  // namespace

// The worker threads. They do not survive `fork`, so a child starts its own.
class Workers {
 public:
  explicit Workers(const std::vector<Placement>& placements)
      : counters(Team::counters_for(placements.size())) {
    threads_.reserve(placements.size());
    try {
      for (size_t thread = 1; thread < placements.size(); ++thread) {
        threads_.emplace_back([this, thread, cpus = placements[thread].cpus] {
          pthread_setname_np(pthread_self(), "moekit");
          move_to(cpus);
          serve(thread);
        });
      }
    } catch (const std::system_error&) {
      // Out of threads. A job runs on any number, so those that started will do.
    } catch (const std::bad_alloc&) {
    }
  }

  ~Workers() {
    stopping_ = true;
    wake_all();
    for (std::thread& worker : threads_) worker.join();
  }

  // The caller never waits for a worker to wake, only for those that joined in time.
  void run(Job job) {
    job_ = &job;
    started_ = threads_.size() + 1;
    open_job_ = ++jobs_;
    wake_all();
    job(0, started_);
    open_job_ = 0;
    wait_until([&] { return active_ == 0; });
  }

  const int forks_at_start = fork_count();
  std::mutex mutex;
  Pages scratch;
  std::vector<Counter> counters;

 private:
  void wake_all() {
    ++signals_;
    if (sleepers_ > 0) syscall(SYS_futex, &signals_, FUTEX_WAKE_PRIVATE, INT_MAX);
  }

  void await_signal(uint32_t seen) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    wait_until([&] { return signals_ != seen || std::chrono::steady_clock::now() > deadline; });
    while (signals_ == seen) {
      ++sleepers_;
      syscall(SYS_futex, &signals_, FUTEX_WAIT_PRIVATE, seen, nullptr);
      --sleepers_;
    }
  }

  void serve(int thread) {
    uint64_t last_job = 0;
    for (uint32_t seen = 0;;) {
      await_signal(seen);
      seen = signals_;
      if (stopping_) return;
      ++active_;
      if (const uint64_t job = open_job_; job > last_job) {
        last_job = job;
        (*job_)(thread, started_);
      }
      --active_;
    }
  }

  std::vector<std::thread> threads_;
  uint64_t jobs_ = 0;
  alignas(64) std::atomic<uint32_t> signals_{0};
  std::atomic<uint64_t> open_job_{0};
  std::atomic<bool> stopping_{false};
  const Job* job_ = nullptr;
  int started_ = 0;
  alignas(64) std::atomic<int> active_{0};
  std::atomic<int> sleepers_{0};
};

Pool::Pool(std::vector<Placement> placements, std::vector<int> nodes)
    : placements_(std::move(placements)), nodes_(std::move(nodes)) {
  int placed = 0;
  for (size_t node = 0; node < nodes_.size(); ++node) {
    if (threads_on(node) == 0) throw std::invalid_argument("each node needs threads");
    placed += threads_on(node);
  }
  if (placed == 0 || placed != threads()) throw std::invalid_argument("all threads need a node");
  is_placed_ = !placements_[0].cpus.empty();
  workers();
}

Pool::~Pool() {
  if (Workers* current = workers_; current->forks_at_start == fork_count()) delete current;
}

Workers& Pool::workers() {
  Workers* current = workers_;
  if (current && current->forks_at_start == fork_count()) return *current;
  auto fresh = std::make_unique<Workers>(placements_);
  return workers_.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
}

int Pool::threads_on(int node) const {
  return std::count_if(placements_.begin(), placements_.end(),
                       [&](auto& placement) { return placement.node == node; });
}

size_t Pool::scratch_bytes() { return Lease(*this).workers_.scratch.size(); }

Pool::Lease::Lease(Pool& pool) : pool_(pool), workers_(pool.workers()), lock_(workers_.mutex) {}

void Pool::Lease::start(Job job) {
  if (pool_.threads() == 1) return job(0, 1);
  if (pool_.is_placed_ || !run_on_torch_threads(pool_.threads(), job)) workers_.run(job);
}

void Pool::Lease::run(FunctionRef<void(int)> body) {
  start([&](int thread, int) { body(thread); });
}

void Pool::Lease::for_each(int64_t count, FunctionRef<void(int64_t, int)> task) {
  std::atomic<int64_t> next{0};
  start([&](int thread, int) {
    for (int64_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < count;) task(i, thread);
  });
}

void Pool::Lease::run_team(FunctionRef<void(Team&)> body) {
  std::fill(workers_.counters.begin(), workers_.counters.end(), Counter());
  start([&](int thread, int threads) {
    Team team(workers_.counters.data(), thread, threads);
    body(team);
    // The job stays open until every worker has joined it.
    team.barrier();
  });
}

uint8_t* Pool::Lease::scratch(size_t bytes) {
  if (bytes > workers_.scratch.size()) {
    workers_.scratch = Pages();
    // The need varies a little with the routing, and fresh pages are slow.
    workers_.scratch = Pages(bytes + bytes / 8);
  }
  return workers_.scratch.data();
}

}  // namespace moekit
