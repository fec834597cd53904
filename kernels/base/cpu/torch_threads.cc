#include <dlfcn.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <ctime>

#include "kernels/base/cpu/pool.h"

namespace moekit {
namespace {

// Only the main thread touches this.
struct OpenMp {
  void (*parallel)(void (*)(void*), void*, unsigned threads, unsigned flags) = nullptr;
  int (*max_threads)() = nullptr;
  int (*thread_number)() = nullptr;
  int (*size)() = nullptr;
  int (*in_parallel)() = nullptr;
  bool looked_for = false;
  // The CPU clock of one member.
  bool has_clock = false;
  clockid_t clock{};
} team;

// OpenMP hangs in a child that was forked from a process with a team.
bool is_forked_child() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  char text[1024] = {};
  std::FILE* file = std::fopen("/proc/self/stat", "re");
  if (!file) return true;
  const bool read = std::fread(text, 1, sizeof text - 1, file) > 0;
  std::fclose(file);
  const char* fields = read ? std::strrchr(text, ')') : nullptr;
  unsigned flags;
  return !fields || std::sscanf(fields, ") %*c %*d %*d %*d %*d %*d %u", &flags) != 1 ||
         (flags & kForkedWithoutExec);
}

template <typename Function>
bool find_symbol(void* torch, const char* name, Function& function) {
  // In the order that torch's own calls are bound, since another runtime may be preloaded.
  void* symbol = dlsym(RTLD_DEFAULT, name);
  function = reinterpret_cast<Function>(symbol ? symbol : dlsym(torch, name));
  return function != nullptr;
}

void look_for_team() {
  team.looked_for = true;
  void* torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  if (torch && !is_forked_child() && find_symbol(torch, "omp_get_max_threads", team.max_threads) &&
      find_symbol(torch, "omp_get_thread_num", team.thread_number) &&
      find_symbol(torch, "omp_get_num_threads", team.size) &&
      find_symbol(torch, "omp_in_parallel", team.in_parallel) &&
      pthread_atfork(nullptr, nullptr, [] { team.parallel = nullptr; }) == 0) {
    find_symbol(torch, "GOMP_parallel", team.parallel);
  }
}

// A member that is on a CPU has a clock that moves. One that is unknown is met by running a job.
bool may_be_spinning() {
  timespec before, after;
  if (!team.has_clock || clock_gettime(team.clock, &before) || clock_gettime(team.clock, &after)) {
    return true;
  }
  return before.tv_nsec != after.tv_nsec;
}

struct Region {
  int threads;
  Job job;
};

void join_region(void* shared) {
  const Region& region = *static_cast<const Region*>(shared);
  const int thread = team.thread_number();
  if (thread == 1) team.has_clock = pthread_getcpuclockid(pthread_self(), &team.clock) == 0;
  // OpenMP may start fewer threads than its maximum.
  if (thread < region.threads) region.job(thread, std::min(region.threads, team.size()));
}

}  // namespace

bool run_on_torch_threads(int threads, Job job) {
  // Every calling thread would get a team of its own.
  static thread_local const bool is_main_thread = syscall(SYS_gettid) == getpid();
  if (!is_main_thread) return false;
  if (!team.looked_for) look_for_team();
  if (!team.parallel || team.max_threads() < threads || team.in_parallel() || !may_be_spinning()) {
    return false;
  }
  Region region{threads, job};
  // The whole team: a smaller one would end the other threads, for torch to start again.
  team.parallel(join_region, &region, 0, 0);
  return true;
}

}  // namespace moekit
