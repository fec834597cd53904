#include "kernels/cpu_matmul/linear.h"

#include <cstring>

#include "kernels/formats/read_float.h"

namespace moekit::cpu_matmul {
namespace {

// Up to this many tokens are prepared by every thread for itself, which costs less than a barrier.
constexpr int kPrivateTokens = 2;
// With more tokens, turning plain weights into strips as they are read pays.
constexpr int kDotTokens = 24;

// How tokens are laid out for a layer. Layers that agree share their panels.
struct Operand {
  Operand(const Path& path, const Linear& linear, int tokens)
      : kernels(linear.packed ? &linear.packed->kernels : &path.kernels.float32),
        uses_dots(!linear.packed && !linear.is_transposed && tokens <= kDotTokens &&
                  linear.columns % kDotColumns == 0),
        splits_pairs(uses_dots && linear.plain.dtype == Dtype::kBfloat16) {}

  bool operator==(const Operand& other) const {
    return kernels == other.kernels && uses_dots == other.uses_dots &&
           splits_pairs == other.splits_pairs;
  }

  const FormatKernels* kernels;
  bool uses_dots, splits_pairs;
};

// The tokens go into even panels, and a task is one panel times one strip.
struct Layout {
  Layout(const FormatKernels& kernels, int columns, int tokens) {
    const int depth = depth_of(columns);
    const Blocking blocking = default_blocking(kernels, depth);
    panels = divide_up(tokens, blocking.tokens);
    panel_tokens = divide_up(tokens, panels);
    k_block = std::min(blocking.columns, depth);
    bytes = round_up(panel_bytes(kernels, depth, panel_tokens), kLineBytes);
    product = own.take(round_up(panel_tokens, kTokenStep) * kLineBytes);
    expanded = own.take(k_block * kStripRows * kernels.value_bytes);
    work = own.take(depth * sizeof(float));
    own_panel = own.take(tokens <= kPrivateTokens ? bytes : 0);
  }

  int panels, panel_tokens, k_block;
  Offsets own;
  size_t bytes, product, expanded, work, own_panel;
};

// A router has so few rows that whole strips would leave most threads idle.
int rows_per_task(const Operand& operand, int64_t rows, int threads) {
  return operand.uses_dots && rows < 4 * kStripRows * threads ? 4 : kStripRows;
}

// One thread's part in projections that share an Operand.
class Worker : Layout {
 public:
  Worker(Team& team, Scratch scratch, const Path& path, const Projection* begin,
         const Projection* end, int tokens)
      : Layout(*Operand(path, begin->linear, tokens).kernels, begin->linear.columns, tokens),
        team_(team),
        own_(scratch.own),
        panels_(tokens <= kPrivateTokens ? scratch.own + own_panel : scratch.shared),
        kernels_(path.kernels),
        operand_(path, begin->linear, tokens),
        begin_(begin),
        tokens_(tokens) {
    int64_t rows = 0;
    for (const Projection* p = begin; p < end; ++p) rows += p->linear.rows;
    step_ = rows_per_task(operand_, rows, team.size);
    for (const Projection* p = begin; p < end; ++p) strips_ += divide_up(p->linear.rows, step_);
  }

  void run(Input input) {
    if (tokens_ <= kPrivateTokens) {
      for (int token = 0; token < tokens_; ++token) prepare(input, token);
    } else {
      team_.for_each(tokens_, [&](int token) { prepare(input, token); });
    }
    const bool uses_gemm = begin_->linear.packed && tokens_ >= operand_.kernels->gemm_min_tokens;
    if (uses_gemm && kernels_.begin_gemm) kernels_.begin_gemm();
    // The next task is claimed early, so that its strip can be prefetched, but not another
    // thread's, which might have started it sooner.
    for (Task task = claim(true), next; task.projection; task = next) {
      next = claim(false);
      store(task, multiply(task, next, uses_gemm));
      if (!next.projection) next = claim(true);
    }
    if (uses_gemm && kernels_.end_gemm) kernels_.end_gemm();
  }

 private:
  struct Task {
    const Projection* projection = nullptr;
    int panel = 0, first_row = 0, rows = 0;
  };

  int tokens_of(int panel) const { return std::min(panel_tokens, tokens_ - panel * panel_tokens); }

  void prepare(Input input, int token) const {
    const int panel = token / panel_tokens, place = token % panel_tokens;
    const int columns = begin_->linear.columns;
    float* buffer = at(own_, work);
    const Row row = input(token, buffer);
    if (operand_.uses_dots) {
      return kernels_.prepare_dots(row, columns, operand_.splits_pairs,
                                   at(panels_, 0) + place * columns);
    }
    operand_.kernels->prepare(row, columns, buffer, panels_ + panel * bytes + place * kBlockBytes,
                              panel_stride(tokens_of(panel)));
  }

  Task claim(bool helps) {
    const int64_t index = team_.claim(strips_ * panels, helps);
    if (index < 0) return {};
    const Projection* p = begin_;
    int64_t row = index % strips_ * step_;
    for (; row >= p->linear.rows; ++p) row -= round_up(p->linear.rows, step_);
    return {p, int(index / strips_), int(row), int(std::min<int64_t>(step_, p->linear.rows - row))};
  }

  static Span weights_of(const Task& task) {
    if (!task.projection || task.projection->linear.is_transposed) return {};
    const Linear& linear = task.projection->linear;
    if (linear.packed) return linear.packed->strip(0, task.first_row / kStripRows);
    return {static_cast<const uint8_t*>(linear.plain.row(task.first_row).data),
            size_t(task.rows) * linear.plain.stride * size_of(linear.plain.dtype)};
  }

  float* multiply(const Task& task, const Task& next, bool uses_gemm) const {
    const Linear& linear = task.projection->linear;
    Product p{};
    p.depth = depth_of(linear.columns);
    p.panel = panels_ + task.panel * bytes;
    p.tokens = tokens_of(task.panel);
    p.out = at(own_, product);
    p.next = weights_of(next);
    p.k_block = k_block;
    p.expanded = own_ + expanded;
    if (linear.packed) {
      linear.packed->multiply(0, task.first_row / kStripRows, uses_gemm, p);
      return p.out;
    }
    const FloatMatrix& plain = linear.plain;
    const int64_t first = task.first_row * (linear.is_transposed ? 1 : plain.stride);
    const PlainStrip strip{static_cast<const uint8_t*>(plain.data) + first * size_of(plain.dtype),
                           plain.dtype,
                           plain.stride,
                           task.rows,
                           linear.columns,
                           linear.is_transposed};
    (operand_.uses_dots ? kernels_.dot_rows : kernels_.plain_gemm)(strip, p);
    return p.out;
  }

  void store(const Task& task, float* sums) const {
    const Projection& to = *task.projection;
    const int tokens = tokens_of(task.panel);
    if (const Row bias = to.linear.bias; bias.data || to.scale != 1) {
      float biases[kStripRows] = {};
      for (int i = 0; bias.data && i < task.rows; ++i)
        biases[i] = read_float(bias.data, bias.dtype, task.first_row + i);
      for (float* row = sums; row < sums + tokens * kStripRows; row += kStripRows) {
        for (int i = 0; i < kStripRows; ++i) row[i] = (row[i] + biases[i]) * to.scale;
      }
    }
    const int64_t stride = to.stride * size_of(to.dtype);
    uint8_t* out = static_cast<uint8_t*>(to.out) + task.panel * panel_tokens * stride +
                   task.first_row * size_of(to.dtype);
    for (int i = 0; i < tokens; ++i, out += stride) {
      // Each token's piece is in another page, where the hardware would not look ahead.
      for (int line = 0; line < kLineBytes && i + 8 < tokens; line += 64)
        __builtin_prefetch(out + 8 * stride + line, 1);
      kernels_.store(sums + i * kStripRows, 0, task.rows, out, to.dtype, to.accumulates);
    }
  }

  Team& team_;
  uint8_t *const own_, *const panels_;
  const Microkernels& kernels_;
  const Operand operand_;
  const Projection* const begin_;
  const int tokens_;
  int step_;
  int64_t strips_ = 0;
};

}  // namespace

ScratchSize scratch_for(const Path& path, const Linear& linear, int tokens) {
  if (linear.rows == 0 || tokens == 0) return {};
  const Layout layout(*Operand(path, linear, tokens).kernels, linear.columns, tokens);
  return {layout.own.size, layout.panels * layout.bytes};
}

void multiply(Team& team, Scratch scratch, const Path& path,
              std::initializer_list<Projection> projections, Input input, int tokens) {
  bool is_first = true;
  for (const Projection *begin = projections.begin(), *end; tokens && begin < projections.end();
       begin = end) {
    end = begin + 1;
    if (begin->linear.rows == 0) continue;
    const Operand operand(path, begin->linear, tokens);
    while (end < projections.end() &&
           (end->linear.rows == 0 || operand == Operand(path, end->linear, tokens)))
      ++end;
    if (!std::exchange(is_first, false)) team.barrier();
    Worker(team, scratch, path, begin, end, tokens).run(input);
  }
}

Span first_weights(const Team& team, std::initializer_list<const Linear*> layers) {
  int64_t rows = 0;
  for (const Linear* linear : layers) rows += linear->rows;
  int64_t row = rows * team.thread / team.size;
  for (const Linear* linear : layers) {
    if (row >= linear->rows) {
      row -= linear->rows;
      continue;
    }
    const int64_t count = std::min(divide_up(rows, team.size), linear->rows - row);
    if (!linear->packed) {
      return {static_cast<const uint8_t*>(linear->plain.row(row).data),
              size_t(count) * linear->columns * size_of(linear->plain.dtype)};
    }
    const Span strip = linear->packed->strip(0, row / kStripRows);
    return {strip.data, strip.bytes * divide_up(count, kStripRows)};
  }
  return {};
}

}  // namespace moekit::cpu_matmul
