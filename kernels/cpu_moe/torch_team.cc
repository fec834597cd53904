#include "kernels/cpu_moe/torch_team.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <ctime>

namespace moekit::cpu_moe {
namespace {

// Only the main thread touches this.
struct Team {
  void (*parallel)(void (*)(void*), void*, unsigned threads, unsigned flags) = nullptr;
  int (*max_threads)() = nullptr;
  int (*thread_number)() = nullptr;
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

struct Job {
  int seats;
  ThreadPool::Body body;
  void* context;
};

void join_job(void* shared) {
  const Job& job = *static_cast<const Job*>(shared);
  const int seat = team.thread_number();
  if (seat == 1) team.has_clock = pthread_getcpuclockid(pthread_self(), &team.clock) == 0;
  if (seat < job.seats) job.body(job.context, seat);
}

}  // namespace

bool run_on_torch_team(int seats, ThreadPool::Body body, void* context) {
  // Every calling thread would get a team of its own.
  static thread_local const bool is_main_thread = syscall(SYS_gettid) == getpid();
  if (!is_main_thread) return false;
  if (!team.looked_for) look_for_team();
  if (!team.parallel || team.max_threads() < seats || team.in_parallel() || !may_be_spinning()) {
    return false;
  }
  Job job{seats, body, context};
  // The whole team: a smaller one would end the other threads, for torch to start again.
  team.parallel(join_job, &job, 0, 0);
  return true;
}

}  // namespace moekit::cpu_moe
