#include "kernels/collectives/codec.h"

#include <algorithm>
#include <atomic>

namespace moekit::collectives {
namespace {

constexpr int64_t kBlocksPerTask = 256;

std::vector<Isa> detect_isas() {
  std::vector<Isa> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back({"avx512", run_avx512});
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c")) {
    found.push_back({"avx2", run_avx2});
  }
#endif
  found.push_back({"portable", run_portable});
  return found;
}

}  // namespace

const std::vector<Isa>& isas() {
  static const std::vector<Isa> found = detect_isas();
  return found;
}

void run(const Job& job, Kernel kernel, ThreadPool* pool, int threads) {
  const int64_t blocks = job.rows * ((job.width + kBlock - 1) / kBlock);
  if (blocks == 0) return;
  if (pool == nullptr) return kernel(job, 0, blocks);
  std::atomic<int64_t> next{0};
  pool->run([&](int seat) {
    if (seat >= threads) return;
    for (int64_t first; (first = next.fetch_add(kBlocksPerTask)) < blocks;) {
      kernel(job, first, std::min(first + kBlocksPerTask, blocks));
    }
  });
}

}  // namespace moekit::collectives
