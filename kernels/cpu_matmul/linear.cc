#include "kernels/cpu_matmul/linear.h"

#include "kernels/formats/read_float.h"

namespace moekit::cpu_matmul {
namespace {

// The tokens go into even panels, and a task is one panel times one strip.
struct Layout {
  Layout(const Linear& linear, int tokens) : depth(depth_of(linear.columns)) {
    const FormatKernels& kernels =
        linear.packed ? linear.packed->kernels : linear.path->of(Format::kBf16);
    const Blocking blocking = default_blocking(kernels, depth);
    panels = divide_up(tokens, blocking.tokens);
    panel_tokens = divide_up(tokens, panels);
    k_block = std::min(blocking.columns, depth);
    bytes = round_up(linear.packed ? panel_bytes(kernels, depth, panel_tokens)
                                   : panel_tokens * depth * sizeof(float),
                     kLineBytes);
    product = own.take(round_up(panel_tokens, kTokenStep) * kLineBytes);
    expanded = own.take(k_block * kStripRows * kernels.value_bytes);
    work = own.take(depth * sizeof(float));
  }

  int depth, panels, panel_tokens, k_block;
  Offsets own;
  size_t bytes, product, expanded, work;
};

}  // namespace

ScratchSize scratch_for(const Linear& linear, int tokens) {
  const Layout layout(linear, tokens);
  return {layout.own.size, layout.panels * layout.bytes};
}

void multiply(Team& team, Scratch scratch, const Linear& linear, FloatMatrix x, int tokens,
              void* out, Dtype dtype) {
  const Layout layout(linear, tokens);
  const Matrix* matrix = linear.packed;
  const Microkernels& kernels = linear.path->kernels;
  auto tokens_of = [&](int panel) {
    return std::min(layout.panel_tokens, tokens - panel * layout.panel_tokens);
  };

  team.for_each(tokens, [&](int token) {
    const int panel = token / layout.panel_tokens, place = token % layout.panel_tokens;
    uint8_t* target = scratch.shared + panel * layout.bytes;
    if (matrix) {
      return matrix->kernels.prepare(x.row(token), linear.columns, at(scratch.own, layout.work),
                                     target + place * kBlockBytes, panel_stride(tokens_of(panel)));
    }
    for (int i = 0; i < linear.columns; ++i) {
      at(target, 0)[place * linear.columns + i / 16 * 16 + i % 2 * 8 + i % 16 / 2] =
          read_float(x.row(token).data, x.dtype, i);
    }
  });

  const int64_t strips = divide_up(linear.rows, kStripRows), tasks = strips * layout.panels;
  const bool uses_gemm = matrix && tokens >= matrix->kernels.gemm_min_tokens;
  Product product{};
  product.out = at(scratch.own, layout.product);
  product.k_block = layout.k_block;
  product.expanded = scratch.own + layout.expanded;
  if (uses_gemm && kernels.begin_gemm) kernels.begin_gemm();
  // The next task is claimed early, so that its strip can be prefetched.
  for (int64_t task = team.claim(tasks), next; task >= 0; task = next) {
    next = team.claim(tasks);
    const int64_t panel = task / strips, first_row = task % strips * kStripRows;
    const int rows = std::min<int64_t>(kStripRows, linear.rows - first_row);
    product.panel = scratch.shared + panel * layout.bytes;
    product.tokens = tokens_of(panel);
    if (matrix) {
      product.next = next < 0 ? Span{} : matrix->strip(0, next % strips);
      matrix->multiply(0, task % strips, uses_gemm, product);
    } else {
      kernels.dot_rows(linear.plain + first_row * linear.columns, rows, linear.columns,
                       reinterpret_cast<const float*>(product.panel), product.tokens, product.out);
    }
    for (int i = 0; i < product.tokens; ++i) {
      const int64_t first = (panel * layout.panel_tokens + i) * linear.rows + first_row;
      kernels.store(product.out + i * kStripRows, 0, rows,
                    static_cast<uint8_t*>(out) + first * size_of(dtype), dtype, false);
    }
  }
  if (uses_gemm && kernels.end_gemm) kernels.end_gemm();
  team.barrier();
}

}  // namespace moekit::cpu_matmul
