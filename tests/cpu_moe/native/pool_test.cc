// The pool under stress. Jobs write plain memory, so that TSan sees any ordering that is missing.
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <numeric>
#include <thread>

#include "kernels/cpu_matmul/ceilings.h"
#include "tests/cpu_moe/native/problem.h"
#include "tests/tools/check.h"

namespace moekit::testing {
namespace {

using namespace cpu_moe;
using namespace std::chrono_literals;

void check_each_index_runs_once(Pool& pool, int count) {
  std::vector<int> runs(count), by_thread(pool.threads());
  Pool::Lease(pool).for_each(count, [&](int64_t index, int thread) {
    ++runs[index];
    ++by_thread.at(thread);
    // On few cores the caller would otherwise finish before any worker is scheduled.
    if (index == 1) std::this_thread::yield();
  });
  CHECK(std::count(runs.begin(), runs.end(), 1) == count);
  CHECK(std::accumulate(by_thread.begin(), by_thread.end(), 0) == count);
}

// Runs `body` on every thread, by holding the job open until all have come.
template <typename Body>
void run_on_every_thread(Pool& pool, Body body) {
  std::atomic<int> arrived{0};
  const auto deadline = std::chrono::steady_clock::now() + 200s;
  Pool::Lease(pool).run([&](int thread) {
    body(thread);
    ++arrived;
    while (arrived < pool.threads() && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(20us);
    }
  });
  CHECK(arrived == pool.threads(), arrived.load(), " of ", pool.threads(), " threads came");
}

void on_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::future<void>> threads;
  for (int i = 0; i < count; ++i) threads.push_back(std::async(std::launch::async, body, i));
  for (auto& thread : threads) thread.get();
}

TEST(jobs_back_to_back) {
  for (const int threads : {1, 2, 5}) {
    Pool pool(threads);
    for (int job = 0; job < 300; ++job) check_each_index_runs_once(pool, job % 23);
  }
}

TEST(no_wake_up_is_lost_as_workers_fall_asleep) {
  Pool pool(3);
  std::vector<int> jobs(pool.threads());
  // Pauses on both sides of the millisecond for which workers stay awake.
  for (int job = 0; job < 100; ++job) {
    std::this_thread::sleep_for(job * 20us);
    run_on_every_thread(pool, [&](int thread) { ++jobs[thread]; });
  }
  CHECK(jobs == std::vector<int>(pool.threads(), 100));
}

TEST(a_job_outlasts_its_slowest_worker) {
  Pool pool(2);
  std::atomic<bool> started{false};
  bool finished = false;
  Pool::Lease(pool).run([&](int thread) {
    if (thread == 0) {
      while (!started) std::this_thread::sleep_for(20us);
    } else {
      started = true;
      std::this_thread::sleep_for(20ms);
      finished = true;
    }
  });
  CHECK(finished);
}

TEST(a_team_passes_its_barriers_with_more_threads_than_cores) {
  for (const int threads : {1, 2, 3, 4 * int(std::thread::hardware_concurrency())}) {
    Pool pool(threads);
    for (int job = 0; job < 3; ++job) {
      // The last job starts with the workers asleep.
      std::this_thread::sleep_for(job * 2ms);
      std::vector<int> runs(40), sizes(threads), wrong(threads);
      int rounds_checked = 0;
      Pool::Lease(pool).run_team([&](Team& team) {
        sizes[team.thread] = team.size;
        for (int count = 0; count <= 40; ++count) {
          team.for_each(count, [&](int64_t index) { ++runs[index]; });
          for (int i = 0; i < count; ++i) wrong[team.thread] += runs[i] != count - i;
          team.barrier([&] { ++rounds_checked; });
        }
      });
      CHECK(sizes == std::vector<int>(threads, threads) && wrong == std::vector<int>(threads));
      CHECK(rounds_checked == 41);
    }
  }
}

TEST(pools_may_end_at_any_moment) {
  for (int round = 0; round < 40; ++round) {
    Pool pool(1 + round % 4);
    if (round % 3) check_each_index_runs_once(pool, 9);
    if (round % 5 == 0) std::this_thread::sleep_for(2ms);
  }
}

TEST(a_lease_has_the_scratch_to_itself) {
  Pool pool(3);
  on_threads(4, [&](int caller) {
    for (int round = 1; round <= 40; ++round) {
      Pool::Lease lease(pool);
      const int count = 100 * round;
      uint8_t* scratch = lease.scratch(count);
      lease.for_each(count / 100,
                     [&](int64_t i, int) { std::fill_n(scratch + 100 * i, 100, caller); });
      CHECK(std::count(scratch, scratch + count, caller) == count);
    }
  });
}

TEST(callers_share_layers_and_a_pool) {
  const auto pool =
      std::make_shared<Pool>(std::vector<Placement>{{0, {}}, {1, {}}, {0, {}}, {1, {}}},
                             std::vector<int>{kAnyNode, kAnyNode});
  std::vector<Problem> problems;
  std::vector<std::unique_ptr<Layer>> layers;
  std::vector<Values> expected;
  for (int i = 0; i < kFormats; ++i) {
    problems.push_back(random_problem(Format(i), {1 + 14 * i, 4, 2, 160, 96}, i));
    layers.push_back(build(problems[i], find_path(""), pool));
    expected.push_back(
        run(*build(problems[i], find_path(""), std::make_shared<Pool>(1)), problems[i]));
  }
  on_threads(3, [&](int caller) {
    for (int round = caller; round < caller + 16; ++round) {
      const int i = round % kFormats;
      CHECK(same_bits(run(*layers[i], problems[i]), expected[i]), "format ", i);
    }
    CHECK(exported(*build(problems[caller], find_path(""), pool)) == exported(*layers[caller]));
  });
}

TEST(workers_are_pinned_and_the_caller_is_not) {
  cpu_set_t before, seen[3];
  sched_getaffinity(0, sizeof before, &before);
  const int cpu = sched_getcpu(), absent_cpu = 100000;
  Pool pool({{0, {cpu}}, {0, {cpu}}, {0, {absent_cpu}}}, {kAnyNode});
  run_on_every_thread(pool,
                      [&](int thread) { sched_getaffinity(0, sizeof before, &seen[thread]); });
  CHECK(CPU_COUNT(&seen[1]) == 1 && CPU_ISSET(cpu, &seen[1]));
  CHECK(CPU_EQUAL(&seen[0], &before) && CPU_EQUAL(&seen[2], &before));
}

TEST(a_child_forked_in_mid_job_gets_new_workers) {
#ifdef __SANITIZE_THREAD__
  throw Skip("TSan cannot start threads in the child of a threaded process");
#endif
  Pool pool(3);
  std::promise<void> leased, forked;
  // Once every worker has been in a job, none is still starting up inside the allocator.
  run_on_every_thread(pool, [](int) {});
  std::thread holder([&, done = forked.get_future()] {
    Pool::Lease lease(pool);
    leased.set_value();
    done.wait();
  });
  leased.get_future().wait();
  const pid_t child = fork();
  if (child == 0) {
    alarm(200);
    _exit(thrown<Failure>([&] { run_on_every_thread(pool, [](int) {}); }) != "nothing was thrown");
  }
  forked.set_value();
  holder.join();
  int status = -1;
  CHECK(waitpid(child, &status, 0) == child && status == 0, "status ", status);
  check_each_index_runs_once(pool, 50);
}

TEST(a_refused_allocation_leaves_the_pool_usable) {
  Pool pool(2);
  CHECK_THROWS(std::bad_alloc, "alloc", Pool::Lease(pool).scratch(size_t{1} << 60));
  Pool::Lease(pool).scratch(4096)[4095] = 1;
  check_each_index_runs_once(pool, 50);
}

TEST(impossible_placements_are_refused) {
  CHECK_THROWS(std::invalid_argument, "threads", Pool(0));
  CHECK_THROWS(std::invalid_argument, "node", Pool({{0, {}}}, {kAnyNode, kAnyNode}));
  CHECK_THROWS(std::invalid_argument, "node", Pool({{0, {}}, {1, {}}}, {kAnyNode}));
}

TEST(the_read_probe_reads_all_its_memory_once) {
  const ReadProbe probe(std::make_shared<Pool>(3), 3 << 20);
  CHECK(probe.bytes() >= 3 << 20);
  CHECK(probe.read(0) == static_cast<uint32_t>(probe.bytes() / 4 * 0x01010101));
}

}  // namespace
}  // namespace moekit::testing
