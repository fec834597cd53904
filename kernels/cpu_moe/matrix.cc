#include "kernels/cpu_moe/matrix.h"

#include <algorithm>
#include <new>

namespace moekit::cpu_moe {
namespace {

// An expert spans few huge pages, so the threads that pack it would queue for their faults.
void touch(const Pages& pages, Pool& pool) {
  pool.for_each(divide_up(pages.size(), kHugePage), [&](size_t index, int) {
    const size_t end = std::min(pages.size(), (index + 1) * kHugePage);
    for (size_t offset = index * kHugePage; offset < end; offset += 4096) pages.data()[offset] = 0;
  });
}

}  // namespace

Matrix::Matrix(Format format, int experts, int strips, int columns, Pool& pool, uint8_t* borrowed)
    : strips(strips),
      columns(columns),
      depth(depth_of(columns)),
      strip_bytes(cpu_moe::strip_bytes(format, depth)) {
  if (borrowed) {
    slices_.push_back({0, strips, borrowed, {}});
    return;
  }
  if (expert_bytes() > size_t{PTRDIFF_MAX} / 2 / experts) throw std::bad_alloc();
  for (int node = 0, seats = 0, begin = 0; node < int(pool.nodes().size()); ++node) {
    seats += pool.threads_on(node);
    const int end = int64_t{strips} * seats / pool.threads();
    Pages pages(size_t(experts) * (end - begin) * strip_bytes, pool.nodes()[node]);
    touch(pages, pool);
    slices_.push_back({begin, end, pages.data(), std::move(pages)});
    begin = end;
  }
}

}  // namespace moekit::cpu_moe
