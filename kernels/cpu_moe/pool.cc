#include "kernels/cpu_moe/pool.h"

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

#include "kernels/cpu_moe/torch_team.h"
#include "kernels/cpu_moe/wait.h"

namespace moekit::cpu_moe {
namespace {

// Long enough to stay awake from one layer of a model to the next.
constexpr std::chrono::microseconds kStayAwake{1000};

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

// All of a pool that a fork spoils. A child abandons its parent's and makes its own.
class Crew {
 public:
  explicit Crew(const std::vector<Seat>& seats) {
    workers_.reserve(seats.size());
    try {
      for (size_t seat = 1; seat < seats.size(); ++seat) {
        workers_.emplace_back([this, seat, cpus = seats[seat].cpus] {
          pthread_setname_np(pthread_self(), "moekit");
          move_to(cpus);
          serve(seat);
        });
      }
    } catch (const std::system_error&) {
      // Out of threads. Any seat can do a whole job, so those that started will do.
    } catch (const std::bad_alloc&) {
    }
  }

  ~Crew() {
    stopping_ = true;
    ring();
    for (std::thread& worker : workers_) worker.join();
  }

  // The caller never waits for a worker to wake, only for those that joined in time.
  void run(ThreadPool::Body body, void* context) {
    body_ = body;
    context_ = context;
    open_job_ = ++jobs_;
    ring();
    body(context, 0);
    open_job_ = 0;
    wait_until([&] { return inside_ == 0; });
  }

  const int born_at_fork = fork_count();
  std::mutex mutex;
  Pages scratch;

 private:
  void ring() {
    ++bell_;
    if (sleepers_ > 0) syscall(SYS_futex, &bell_, FUTEX_WAKE_PRIVATE, INT_MAX);
  }

  void await_bell(uint32_t heard) {
    const auto bedtime = std::chrono::steady_clock::now() + kStayAwake;
    wait_until([&] { return bell_ != heard || std::chrono::steady_clock::now() > bedtime; });
    while (bell_ == heard) {
      ++sleepers_;
      syscall(SYS_futex, &bell_, FUTEX_WAIT_PRIVATE, heard, nullptr);
      --sleepers_;
    }
  }

  void serve(int seat) {
    uint64_t last_job = 0;
    for (uint32_t heard = 0;;) {
      await_bell(heard);
      heard = bell_;
      if (stopping_) return;
      ++inside_;
      if (const uint64_t job = open_job_; job > last_job) {
        last_job = job;
        body_(context_, seat);
      }
      --inside_;
    }
  }

  std::vector<std::thread> workers_;
  uint64_t jobs_ = 0;
  alignas(64) std::atomic<uint32_t> bell_{0};
  std::atomic<uint64_t> open_job_{0};
  std::atomic<bool> stopping_{false};
  ThreadPool::Body body_ = nullptr;
  void* context_ = nullptr;
  alignas(64) std::atomic<int> inside_{0};
  std::atomic<int> sleepers_{0};
};

Pool::Pool(std::vector<Seat> seats, std::vector<int> nodes)
    : seats_(std::move(seats)), nodes_(std::move(nodes)) {
  int seated = 0;
  for (size_t node = 0; node < nodes_.size(); ++node) {
    if (threads_on(node) == 0) throw std::invalid_argument("each node needs threads");
    seated += threads_on(node);
  }
  if (seated == 0 || seated != threads()) throw std::invalid_argument("all threads need a node");
  for (const Seat& seat : seats_) is_placed_ |= !seat.cpus.empty();
  crew();
}

Pool::~Pool() {
  if (Crew* crew = crew_; crew->born_at_fork == fork_count()) delete crew;
}

Crew& Pool::crew() {
  Crew* crew = crew_;
  if (crew && crew->born_at_fork == fork_count()) return *crew;
  auto fresh = std::make_unique<Crew>(seats_);
  return crew_.compare_exchange_strong(crew, fresh.get()) ? *fresh.release() : *crew;
}

int Pool::threads_on(int node) const {
  return std::count_if(seats_.begin(), seats_.end(), [&](auto& seat) { return seat.node == node; });
}

size_t Pool::scratch_bytes() { return Lease(*this).crew_.scratch.size(); }

Pool::Lease::Lease(Pool& pool) : pool_(pool), crew_(pool.crew()), lock_(crew_.mutex) {}

void Pool::Lease::run(Body body, void* context) {
  if (threads() == 1) return body(context, 0);
  if (pool_.is_placed_ || !run_on_torch_team(threads(), body, context)) crew_.run(body, context);
}

uint8_t* Pool::Lease::scratch(size_t bytes) {
  if (bytes > crew_.scratch.size()) {
    crew_.scratch = Pages();
    // The need varies a little with the routing, and fresh pages are slow.
    crew_.scratch = Pages(bytes + bytes / 8);
  }
  return crew_.scratch.data();
}

}  // namespace moekit::cpu_moe
