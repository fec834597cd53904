// A chunk is one job of the pool, in three steps with no barrier between the last two:
//
//   1. Prepare each token, once however many experts it visits.
//   2. Gate and up, with the activation. Whoever finishes a unit prepares its intermediate.
//   3. Down. A task owns output columns and walks the units in order, waiting for any that is not
//      ready, so each sum has one order whatever the threads do.
#include "kernels/cpu_moe/forward.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>
#include <utility>

#include "kernels/cpu_moe/cpu.h"
#include "kernels/cpu_moe/wait.h"

namespace moekit::cpu_moe {
namespace {

struct alignas(64) Counter {
  std::atomic<int64_t> value{0};
};

// Hands out offsets into one allocation.
struct Offsets {
  size_t size = 0;
  size_t take(size_t bytes) { return std::exchange(size, size + round_up(bytes, kLineBytes)); }
};

class Chunk {
 public:
  Chunk(const Layer& layer, const Call& call, const Tiling& tiling, int64_t first, int tokens)
      : layer_(layer),
        call_(call),
        k_block_(std::min(tiling.k_block, std::max(layer.gate_up.depth, layer.down.depth))),
        first_token_(first),
        tokens_(tokens),
        plan_(layer, tiling, call.routing, first, tokens),
        nodes_(plan_.down_tasks.size()),
        token_blocks_(layer.kernels().token_blocks(layer.gate_up.depth)),
        h_stride_((layer.gate_up.strips | 1) * kGateRows),
        y_stride_(ptrdiff_t{tokens | 1} * kStripRows),
        claimed_(2 * nodes_),
        strips_done_(plan_.units.size()) {}

  void run() {
    Offsets own;
    const int value_bytes = layer_.kernels().value_bytes;
    const size_t product = own.take(round_up(plan_.most_tokens, kTokenStep) * kLineBytes);
    const size_t expanded = own.take(plan_.uses_gemm * k_block_ * kStripRows * value_bytes);
    const size_t work = own.take(std::max(layer_.gate_up.depth, layer_.down.depth) * sizeof(float));
    // A seat has finished with gate and up before it starts on down.
    Offsets for_down = own;
    const size_t y = for_down.take(plan_.most_down_strips * y_stride_ * sizeof(float));
    const size_t panel = own.take(panel_bytes(layer_, layer_.gate_up.depth, plan_.most_tokens));
    const size_t h = own.take(plan_.most_own_tokens * h_stride_ * sizeof(float));
    const size_t seat_bytes = round_up(std::max(own.size, for_down.size), 4096);

    Offsets shared{seat_bytes * layer_.pool->threads()};
    const size_t prepared = shared.take(size_t(tokens_) * token_blocks_ * kBlockBytes);
    const size_t panels = shared.take(plan_.panels_bytes);
    const size_t shared_h = shared.take(plan_.shared_rows * h_stride_ * sizeof(float));

    Pool::Lease lease(*layer_.pool);
    uint8_t* scratch = lease.scratch(shared.size);
    prepared_ = scratch + prepared;
    panels_ = scratch + panels;
    shared_h_ = reinterpret_cast<float*>(scratch + shared_h);
    lease.run([&](int seat) {
      uint8_t* base = scratch + seat * seat_bytes;
      auto floats = [&](size_t offset) { return reinterpret_cast<float*>(base + offset); };
      Desk desk{layer_.pool->node_of(seat),
                floats(product),
                floats(work),
                floats(h),
                floats(y),
                base + expanded,
                base + panel};
      serve(desk);
    });
  }

 private:
  // One seat's own memory and progress.
  struct Desk {
    int node;
    float *product, *work, *h, *y;
    uint8_t *expanded, *panel;
    const Unit* gathered = nullptr;
    int queue = 0;
  };

  void serve(Desk& desk) {
    const Microkernels& kernels = layer_.path.kernels;
    const bool sets_up = plan_.uses_gemm && kernels.begin_gemm;
    prepare_tokens(desk);
    const Task* task = claim(desk);
    await_tokens(task && task->unit ? first_span(task) : Span{});
    if (sets_up) kernels.begin_gemm();
    while (task) task = task->unit ? gate_up(desk, *task) : down(desk, *task);
    if (sets_up) kernels.end_gemm();
  }

  size_t row_offset(int token) const {
    return (first_token_ + token) * layer_.spec.hidden * size_of(call_.dtype);
  }

  uint8_t* prepared(int token) const {
    return prepared_ + size_t(token) * token_blocks_ * kBlockBytes;
  }

  void prepare_tokens(Desk& desk) {
    const int batch = std::clamp(tokens_ / layer_.pool->threads() / 4, 1, 16);
    for (int64_t begin; (begin = tokens_claimed_.value.fetch_add(batch)) < tokens_;) {
      const int end = std::min<int64_t>(begin + batch, tokens_);
      for (int token = begin; token < end; ++token) {
        const Row row{static_cast<const uint8_t*>(call_.x) + row_offset(token), call_.dtype};
        layer_.kernels().prepare(row, layer_.spec.hidden, desk.work, prepared(token), kBlockBytes);
      }
      tokens_done_.value += end - begin;
    }
  }

  // In decoding, all seats but one would otherwise leave the memory idle meanwhile.
  void await_tokens(Span first) const {
    auto are_ready = [&] { return tokens_done_.value == tokens_; };
    for (size_t offset = 0; offset < first.bytes && !are_ready(); offset += kBlockBytes) {
      __builtin_prefetch(first.data + offset, 0, 2);
    }
    wait_until(are_ready);
  }

  // A seat's own node comes first, then the others'. All of gate and up is claimed before any of
  // down, so a down task only ever waits for work that some thread has in hand.
  const Task* claim(Desk& desk) {
    for (; desk.queue < 2 * nodes_; ++desk.queue) {
      const bool is_down = desk.queue >= nodes_;
      const int node = (desk.node + desk.queue) % nodes_;
      const std::vector<Task>& tasks = (is_down ? plan_.down_tasks : plan_.gate_up_tasks)[node];
      const size_t index = claimed_[is_down * nodes_ + node].value++;
      if (index < tasks.size()) return &tasks[index];
    }
    return nullptr;
  }

  static Span span_of(const Matrix& matrix, const Unit& unit, int strip) {
    return {matrix.strip(unit.expert, strip), matrix.strip_bytes};
  }

  Span first_span(const Task* task) const {
    if (!task) return {};
    return task->unit ? span_of(layer_.gate_up, *task->unit, task->begin)
                      : span_of(layer_.down, plan_.units.front(), task->begin);
  }

  void multiply(Desk& desk, const Matrix& matrix, const Unit& unit, int strip, const uint8_t* panel,
                Span next) const {
    const Product product{matrix.strip(unit.expert, strip),
                          matrix.depth,
                          layer_.spec.code,
                          panel,
                          unit.tokens,
                          desk.product,
                          next,
                          read_runs_,
                          k_block_,
                          desk.expanded};
    (unit.uses_gemm ? layer_.kernels().gemm : layer_.kernels().stream)(product);
  }

  void gather(Desk& desk, const Unit& unit) const {
    if (std::exchange(desk.gathered, &unit) == &unit) return;
    const ptrdiff_t stride = panel_stride(unit.tokens);
    for (int i = 0; i < unit.tokens; ++i) {
      const uint8_t* token = prepared(plan_.rows[unit.first + i]);
      uint8_t* target = desk.panel + i * kBlockBytes;
      for (int block = token_blocks_; block > 0; --block, token += kBlockBytes, target += stride) {
        std::memcpy(target, token, kBlockBytes);
      }
    }
  }

  // This and down() return the seat's next task, which they claim early so as to prefetch it.
  const Task* gate_up(Desk& desk, const Task& task) {
    const Matrix& matrix = layer_.gate_up;
    const Unit& unit = *task.unit;
    float* h = unit.shared_row < 0 ? desk.h : shared_h_ + unit.shared_row * h_stride_;
    gather(desk, unit);
    const Task* next = nullptr;
    for (int strip = task.begin; strip < task.end; ++strip) {
      const Span ahead =
          strip + 1 < task.end ? span_of(matrix, unit, strip + 1) : first_span(next = claim(desk));
      multiply(desk, matrix, unit, strip, desk.panel, ahead);
      layer_.path.kernels.activate(layer_.spec.activation, desk.product, unit.tokens,
                                   matrix.bias_of(unit.expert, strip), h + strip * kGateRows,
                                   h_stride_);
    }
    if ((progress(unit) += task.end - task.begin) == matrix.strips) {
      for (int i = 0; i < unit.tokens; ++i) {
        layer_.kernels().prepare({h + i * h_stride_, Dtype::kFloat32}, layer_.spec.intermediate,
                                 desk.work, panels_ + unit.panel_offset + i * kBlockBytes,
                                 panel_stride(unit.tokens));
      }
      ++progress(unit);
    }
    return next;
  }

  // A unit's finished strips, and one more once its intermediate is prepared.
  std::atomic<int64_t>& progress(const Unit& unit) {
    return strips_done_[&unit - plan_.units.data()].value;
  }

  const Task* down(Desk& desk, const Task& task) {
    const Matrix& matrix = layer_.down;
    std::fill_n(desk.y, (task.end - task.begin) * y_stride_, 0.0f);
    const Task* next = plan_.units.empty() ? claim(desk) : nullptr;
    for (const Unit& unit : plan_.units) {
      wait_until([&] { return progress(unit) > layer_.gate_up.strips; });
      for (int strip = task.begin; strip < task.end; ++strip) {
        const Span ahead = strip + 1 < task.end           ? span_of(matrix, unit, strip + 1)
                           : &unit != &plan_.units.back() ? span_of(matrix, (&unit)[1], task.begin)
                                                          : first_span(next = claim(desk));
        multiply(desk, matrix, unit, strip, panels_ + unit.panel_offset, ahead);
        layer_.path.kernels.combine(desk.product, unit.tokens, matrix.bias_of(unit.expert, strip),
                                    &plan_.rows[unit.first], &plan_.weights[unit.first],
                                    desk.y + (strip - task.begin) * y_stride_);
      }
    }
    const int first = task.begin * kStripRows;
    const int columns = std::min(task.end * kStripRows, layer_.spec.hidden) - first;
    uint8_t* out = static_cast<uint8_t*>(call_.out) + first * size_of(call_.dtype);
    for (int token = 0; token < tokens_; ++token) {
      layer_.path.kernels.store(desk.y + ptrdiff_t{token} * kStripRows, y_stride_, columns,
                                out + row_offset(token), call_.dtype, call_.accumulate);
    }
    return next;
  }

  const Layer& layer_;
  const Call& call_;
  const int read_runs_ = caches().read_runs;
  const int k_block_;
  const int64_t first_token_;
  const int tokens_;
  const Plan plan_;
  const int nodes_, token_blocks_;
  // In floats. Each is an odd number of cache lines, to spread rows over the cache's sets.
  const ptrdiff_t h_stride_, y_stride_;

  uint8_t *prepared_ = nullptr, *panels_ = nullptr;
  float* shared_h_ = nullptr;
  std::vector<Counter> claimed_, strips_done_;
  Counter tokens_claimed_, tokens_done_;
};

void check_ids(const Routing& routing, int experts) {
  for (int64_t i = 0; i < routing.tokens * routing.top_k; ++i) {
    const int64_t id = routing.id(i);
    if (id < -1 || id > experts) {
      throw std::invalid_argument("expert_ids must be from -1 to " + std::to_string(experts) +
                                  ", but token " + std::to_string(i / routing.top_k) + " has " +
                                  std::to_string(id));
    }
  }
}

void check_overlap(const Layer& layer, const Call& call) {
  const Routing& routing = call.routing;
  const size_t out_bytes = routing.tokens * layer.spec.hidden * size_of(call.dtype);
  const size_t count = routing.tokens * routing.top_k;
  auto overlaps = [&](const void* data, size_t bytes) {
    const auto begin = reinterpret_cast<uintptr_t>(data),
               out = reinterpret_cast<uintptr_t>(call.out);
    return bytes && begin < out + out_bytes && out < begin + bytes;
  };
  if ((call.x != call.out && overlaps(call.x, out_bytes)) ||
      overlaps(routing.ids, count * (routing.ids_are_64_bit ? 8 : 4)) ||
      overlaps(routing.weights, count * size_of(routing.weight_type))) {
    throw std::invalid_argument("out overlaps an input, which it may only do by being x itself");
  }
}

}  // namespace

void forward(const Layer& layer, const Call& call) {
  if (call.max_len < 1) throw std::invalid_argument("max_len must be positive");
  check_ids(call.routing, layer.spec.experts);
  check_overlap(layer, call);
  const Tiling tiling = resolve(call.tiling, layer);
  // Even chunks, so that none has too few tokens to keep the cores busy.
  const int64_t tokens = call.routing.tokens;
  for (int64_t first = 0, chunks = divide_up(tokens, call.max_len); chunks > 0; --chunks) {
    const int size = divide_up(tokens - first, chunks);
    Chunk(layer, call, tiling, first, size).run();
    first += size;
  }
}

}  // namespace moekit::cpu_moe
