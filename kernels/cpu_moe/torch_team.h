// After each op, torch's OpenMP threads spin for milliseconds, on the very cores that the pool
// wants. While they do, a job runs on them and the pool's own workers sleep.
#pragma once

#include "kernels/cpu_moe/parallel.h"

namespace moekit::cpu_moe {

// Runs `body` for each seat and returns true, or returns false if the team is absent, asleep, too
// small, or not the calling thread's to use.
bool run_on_torch_team(int seats, ThreadPool::Body body, void* context);

}  // namespace moekit::cpu_moe
