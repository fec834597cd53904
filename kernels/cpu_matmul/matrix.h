// A packed matrix, or one for each expert, and the product of a strip with a panel of tokens.
//
// Each NUMA node holds a range of every expert's strips, so that a node computes whole output rows
// and the result does not depend on the nodes. Bad input throws std::invalid_argument.
#pragma once

#include <memory>
#include <vector>

#include "kernels/base/cpu/pool.h"
#include "kernels/cpu_matmul/registry.h"

namespace moekit::cpu_matmul {

// A row-major matrix, whose rows are `stride` values apart.
struct FloatMatrix {
  const void* data;
  Dtype dtype;
  int64_t stride;

  Row row(int64_t index) const {
    return {static_cast<const uint8_t*>(data) + index * stride * size_of(dtype), dtype};
  }
};

// codes[rows][columns / 2] has the even column in the low nibble. The others are the parts of a
// strip's head in layout.h, row by row: scales[rows][columns / 32] has group4_k's multiples, and
// extras[rows][extra_words] the offsets, pairs of zero points or units.
struct Group4Matrix {
  const uint8_t* codes;
  const uint16_t* scales;
  const uint16_t* extras = nullptr;
};

int extra_words(Format format, int columns);

struct MatrixSpec {
  Format format;
  int rows, columns;
  // The number of sources of that shape that share each strip: 2 for gate and up, else 1.
  int parts = 1;
  int experts = 1;
  GroupCode code{};

  int strips() const { return divide_up(rows, kStripRows / parts); }
  size_t expert_bytes() const { return strips() * strip_bytes(format, depth_of(columns)); }
};

// The most tokens that a pass over the weights serves, and the columns that gemm takes at a time.
struct Blocking {
  int tokens, columns;
};
Blocking default_blocking(const FormatKernels& kernels, int depth);

inline size_t panel_bytes(const FormatKernels& kernels, int depth, int tokens) {
  return kernels.token_blocks(depth) * panel_stride(tokens) + kPanelSlack;
}

class Matrix : public MatrixSpec {
 public:
  // A node's strips, as [expert][strip].
  struct Slice {
    int begin, end;
    uint8_t* data;
    Pages pages;
  };

  // With `borrowed`, which holds [expert][strip] and must outlive this, nothing is allocated.
  Matrix(const MatrixSpec& spec, const Path& path, std::shared_ptr<Pool> pool,
         uint8_t* borrowed = nullptr);
  Matrix(const Matrix&) = delete;

  // Each takes an array with an entry for every part. `pack` returns a part that has a weight that
  // is not finite, or -1. `unpack` gives the weights that the products compute with.
  int pack(int expert, const FloatMatrix* sources);
  int pack(int expert, const Group4Matrix* sources);
  void unpack(int expert, float* const* targets) const;
  // Each is [experts][rows], or null.
  void set_bias(const float* const* sources);

  // Copy an expert's strips, in order, whichever nodes hold them.
  void export_expert(int expert, uint8_t* target) const;
  void import_expert(int expert, const uint8_t* source);

  Span strip(int expert, int index) const { return {data_of(expert, index), strip_bytes_}; }
  const float* bias_of(int expert, int index) const {
    return bias_.empty() ? nullptr : &bias_[(size_t(expert) * strips_ + index) * kStripRows];
  }
  // `product` brings the panel and the buffers.
  void multiply(int expert, int index, bool uses_gemm, Product product) const {
    product.strip = data_of(expert, index);
    product.depth = depth;
    product.format = format;
    product.code = code;
    product.read_runs = read_runs_;
    (uses_gemm ? kernels.gemm : kernels.stream)(product);
  }

  const std::vector<Slice>& slices() const { return slices_; }
  size_t nbytes() const { return experts * expert_bytes() + bias_.size() * sizeof(float); }

  const Path& path;
  const FormatKernels& kernels;
  const std::shared_ptr<Pool> pool;
  const int depth;

 private:
  // Which row of which part a row of a strip is.
  struct Origin {
    int part, row;
  };
  Origin origin(int index, int row) const {
    const int each = kStripRows / parts;
    return {row / each, index * each + row % each};
  }

  uint8_t* data_of(int expert, int index) const {
    const Slice* slice = slices_.data();
    while (index >= slice->end) ++slice;
    const size_t position = size_t(expert) * (slice->end - slice->begin) + index - slice->begin;
    return slice->data + position * strip_bytes_;
  }

  void for_each_strip(int expert, size_t work_bytes,
                      FunctionRef<void(int index, uint8_t* strip, uint8_t* work)> visit) const;

  const int strips_, read_runs_ = caches().read_runs;
  const size_t strip_bytes_;
  std::vector<Slice> slices_;
  // [expert][strip][32], or empty.
  std::vector<float> bias_;
};

}  // namespace moekit::cpu_matmul
