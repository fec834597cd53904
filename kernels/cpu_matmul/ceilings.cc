#include "kernels/cpu_matmul/ceilings.h"

#include <cstring>
#include <stdexcept>

namespace moekit::cpu_matmul {
namespace {

constexpr size_t kPieceBytes = 512 << 10;

}  // namespace

template <typename Visit>
void ReadProbe::for_each_piece(Visit&& visit) const {
  std::vector<std::atomic<size_t>> claimed(nodes_.size());
  Pool::Lease(*pool_).run([&](int thread) {
    for (size_t i = 0; i < nodes_.size(); ++i) {
      const size_t node = (pool_->node_of(thread) + i) % nodes_.size();
      for (size_t offset; (offset = claimed[node].fetch_add(kPieceBytes)) < nodes_[node].size();) {
        visit(nodes_[node].data() + offset);
      }
    }
  });
}

ReadProbe::ReadProbe(std::shared_ptr<Pool> pool, size_t bytes) : pool_(pool) {
  const size_t pieces = divide_up(bytes, kPieceBytes);
  for (size_t node = 0, threads = 0, begin = 0; node < pool->nodes().size(); ++node) {
    threads += pool->threads_on(node);
    const size_t end = pieces * threads / pool->threads();
    nodes_.emplace_back((end - begin) * kPieceBytes, pool->nodes()[node]);
    begin = end;
  }
  // Untouched pages would all read one page of zeros, from the cache.
  for_each_piece([](uint8_t* piece) { std::memset(piece, 1, kPieceBytes); });
}

uint32_t ReadProbe::read(int variant) const {
  if (variant < 0 || variant >= kReadVariants) throw std::invalid_argument("no such variant");
  const auto read = find_path("").kernels.read;
  std::atomic<uint32_t> sum{0};
  for_each_piece([&](const uint8_t* piece) { sum += read({piece, kPieceBytes}, variant); });
  return sum;
}

size_t ReadProbe::bytes() const {
  size_t total = 0;
  for (const Pages& pages : nodes_) total += pages.size();
  return total;
}

int64_t peak_ops(Pool& pool, const Path& path, Format format) {
  constexpr int kTasksPerThread = 128, kRepeats = 1 << 14;
  std::atomic<int64_t> operations{0};
  Pool::Lease(pool).for_each(int64_t{kTasksPerThread} * pool.threads(), [&](int64_t, int) {
    if (path.kernels.begin_gemm) path.kernels.begin_gemm();
    operations += path.of(format).peak(kRepeats);
    if (path.kernels.end_gemm) path.kernels.end_gemm();
  });
  return operations;
}

}  // namespace moekit::cpu_matmul
