// After each op, torch's OpenMP threads spin for milliseconds, on the very cores that the pool
// wants. While they do, a job runs on them and the pool's own workers sleep.
#pragma once

#include "kernels/base/cpu/pool.h"

namespace moekit {

// Runs the job on them and returns true, or returns false if they are absent, asleep, too
// few, or not the calling thread's to use.
bool run_on_torch_threads(int threads, Job job);

}  // namespace moekit
