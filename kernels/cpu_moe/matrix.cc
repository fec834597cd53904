#include "kernels/cpu_moe/matrix.h"

#include <new>

namespace moekit::cpu_moe {

Matrix::Matrix(Format format, int experts, int strips, int columns, const Pool& pool,
               uint8_t* borrowed)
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
    slices_.push_back({begin, end, pages.data(), std::move(pages)});
    begin = end;
  }
}

}  // namespace moekit::cpu_moe
