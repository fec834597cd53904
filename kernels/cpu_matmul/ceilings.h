// Loads that reach the hardware's limits, for a benchmark to time beside the layer.
#pragma once

#include <memory>

#include "kernels/base/cpu/pool.h"
#include "kernels/cpu_matmul/registry.h"

namespace moekit::cpu_matmul {

// Memory that is allocated and shared among the nodes as weights are.
class ReadProbe {
 public:
  ReadProbe(std::shared_ptr<Pool> pool, size_t bytes);

  // Reads all of it in one of kReadVariants patterns, and returns the sum of its words.
  uint32_t read(int variant) const;
  size_t bytes() const;

 private:
  template <typename Visit>
  void for_each_piece(Visit&& visit) const;

  const std::shared_ptr<Pool> pool_;
  std::vector<Pages> nodes_;
};

// Keeps every thread multiplying in registers for some milliseconds. Returns the operations done.
int64_t peak_ops(Pool& pool, const Path& path, Format format);

}  // namespace moekit::cpu_matmul
