// One projection's strips for all experts. Each NUMA node holds a range of every expert's strips,
// so that a node computes whole output rows and the result does not depend on the nodes.
#pragma once

#include <vector>

#include "kernels/cpu_moe/layout.h"
#include "kernels/cpu_moe/pool.h"

namespace moekit::cpu_moe {

class Matrix {
 public:
  // A node's strips, as [expert][strip].
  struct Slice {
    int begin, end;
    uint8_t* data;
    Pages pages;
  };

  // With `borrowed`, which holds [expert][strip] and must outlive this, nothing is allocated.
  Matrix(Format format, int experts, int strips, int columns, Pool& pool, uint8_t* borrowed);

  uint8_t* strip(int expert, int index) const {
    const Slice* slice = slices_.data();
    while (index >= slice->end) ++slice;
    const size_t position = size_t(expert) * (slice->end - slice->begin) + index - slice->begin;
    return slice->data + position * strip_bytes;
  }

  const std::vector<Slice>& slices() const { return slices_; }
  size_t expert_bytes() const { return strips * strip_bytes; }

  const int strips, columns, depth;
  const size_t strip_bytes;
  // [expert][strip][32], or empty.
  std::vector<float> bias;

  const float* bias_of(int expert, int index) const {
    return bias.empty() ? nullptr : &bias[(size_t(expert) * strips + index) * kStripRows];
  }

 private:
  std::vector<Slice> slices_;
};

}  // namespace moekit::cpu_moe
