#include "kernels/collectives/codec.h"

#include <algorithm>

#include "kernels/base/cpu/isa.h"
#include "kernels/base/cpu/pool.h"

namespace moekit::collectives {

Kernel kernel_for([[maybe_unused]] const InstructionSet& isa) {
#ifdef __x86_64__
  if (isa.simd == Simd::kAvx512) return {"avx512", run_avx512};
  if (isa.simd == Simd::kAvx2) return {"avx2", run_avx2};
#endif
  return {"portable", run_portable};
}

void run(const Job& job, const InstructionSet& isa, Pool* pool, int threads) {
  constexpr int64_t kBlocksPerTask = 256;
  const auto kernel = kernel_for(isa).run;
  const int64_t blocks = job.rows * ((job.width + kBlock - 1) / kBlock);
  if (blocks == 0) return;
  if (pool == nullptr) return kernel(job, 0, blocks);
  std::atomic<int64_t> next{0};
  Pool::Lease(*pool).run([&](int thread) {
    if (thread >= threads) return;
    for (int64_t first; (first = next.fetch_add(kBlocksPerTask)) < blocks;) {
      kernel(job, first, std::min(first + kBlocksPerTask, blocks));
    }
  });
}

}  // namespace moekit::collectives
