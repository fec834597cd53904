// A chunk runs in three steps with no barrier between the last two:
//
//   1. Prepare each token, once however many experts it visits.
//   2. Gate and up, with the activation. Whoever finishes a unit prepares its intermediate.
//   3. Down. A task owns output columns and walks the units in order, waiting for any that is not
//      ready, so each sum has one order whatever the threads do.
#include "kernels/cpu_moe/chunk.h"

#include <cstring>

namespace moekit::cpu_moe {

Chunk::Layout::Layout(const Layer& layer, const Tiling& tiling, const Extents& extents, int tokens)
    : token_blocks(layer.gate_up.kernels.token_blocks(layer.gate_up.depth)),
      h_stride(((layer.gate_up.strips() * 2 / layer.spec.parts()) | 1) * kGateRows),
      y_stride(ptrdiff_t{tokens | 1} * kStripRows) {
  const int depth = std::max(layer.gate_up.depth, layer.down.depth);
  k_block = std::min(tiling.k_block, depth);
  Offsets own, shared;
  product = own.take(round_up(extents.most_tokens, kTokenStep) * kLineBytes);
  const int value_bytes =
      std::max(layer.gate_up.kernels.value_bytes, layer.down.kernels.value_bytes);
  expanded = own.take(extents.uses_gemm * k_block * kStripRows * value_bytes);
  work = own.take(depth * sizeof(float));
  // A thread has finished with gate and up before it starts on down.
  Offsets for_down = own;
  y = for_down.take(extents.most_down_strips * y_stride * sizeof(float));
  panel = own.take(panel_bytes(layer.gate_up.kernels, layer.gate_up.depth, extents.most_tokens));
  h = own.take(extents.most_own_tokens * h_stride * sizeof(float));
  prepared = shared.take(size_t(tokens) * token_blocks * kBlockBytes);
  panels = shared.take(extents.panels_bytes);
  shared_h = shared.take(extents.shared_rows * h_stride * sizeof(float));
  size = {std::max(own.size, for_down.size), shared.size};
}

// One thread's part in a chunk.
class Chunk::Worker : Layout {
 public:
  Worker(Chunk& chunk, int thread, Scratch scratch)
      : Layout(chunk.layout_),
        chunk_(chunk),
        node_(layer_.pool->node_of(thread)),
        scratch_(scratch) {}

  void run(Input input) {
    const Microkernels& kernels = layer_.path.kernels;
    const bool sets_up = plan_.uses_gemm && kernels.begin_gemm;
    prepare_tokens(input);
    const Task* task = claim();
    await_tokens(task && task->unit ? first_span(task) : Span{});
    if (sets_up) kernels.begin_gemm();
    while (task) task = task->unit ? gate_up(*task) : down(*task);
    if (sets_up) kernels.end_gemm();
  }

 private:
  size_t row_offset(int token) const {
    return (chunk_.first_token_ + token) * layer_.spec.hidden * size_of(call_.dtype);
  }

  uint8_t* prepared_token(int token) const {
    return scratch_.shared + prepared + size_t(token) * token_blocks * kBlockBytes;
  }

  void prepare_tokens(Input input) {
    const int batch = std::clamp(tokens_ / layer_.pool->threads() / 4, 1, 16);
    for (int64_t begin; (begin = chunk_.tokens_claimed_.value.fetch_add(batch)) < tokens_;) {
      const int end = std::min<int64_t>(begin + batch, tokens_);
      for (int token = begin; token < end; ++token) {
        const Row row = input(token, work_);
        layer_.gate_up.kernels.prepare(row, layer_.spec.hidden, work_, prepared_token(token),
                                       kBlockBytes);
      }
      chunk_.tokens_done_.value += end - begin;
    }
  }

  // In decoding, all threads but one would otherwise leave the memory idle meanwhile.
  void await_tokens(Span first) const {
    auto are_ready = [&] { return chunk_.tokens_done_.value == tokens_; };
    for (size_t offset = 0; offset < first.bytes && !are_ready(); offset += kBlockBytes) {
      __builtin_prefetch(first.data + offset, 0, 2);
    }
    wait_until(are_ready);
  }

  // A thread's own node comes first, then the others'. All of gate and up is claimed before any of
  // down, so a down task only ever waits for work that some thread has in hand.
  const Task* claim() {
    for (; queue_ < 2 * nodes_; ++queue_) {
      const int queue = queue_ / nodes_ * nodes_ + (node_ + queue_) % nodes_;
      const size_t index = plan_.queues[queue] + chunk_.claimed_[queue].value++;
      if (index < plan_.queues[queue + 1]) return &plan_.tasks[index];
    }
    return nullptr;
  }

  Span first_span(const Task* task) const {
    if (!task) return {};
    return task->unit ? layer_.gate_up.strip(task->unit->expert, task->begin)
                      : layer_.down.strip(plan_.units.front().expert, task->begin);
  }

  void multiply(const Matrix& matrix, const Unit& unit, int strip, const uint8_t* tokens,
                Span next) const {
    matrix.multiply(
        unit.expert, strip, unit.uses_gemm,
        {nullptr, 0, {}, tokens, unit.tokens, product_, next, 0, k_block, scratch_.own + expanded});
  }

  void gather(const Unit& unit) {
    if (std::exchange(gathered_, &unit) == &unit) return;
    const ptrdiff_t stride = panel_stride(unit.tokens);
    for (int i = 0; i < unit.tokens; ++i) {
      const uint8_t* token = prepared_token(plan_.rows[unit.first + i]);
      uint8_t* target = panel_ + i * kBlockBytes;
      for (int block = token_blocks; block > 0; --block, token += kBlockBytes, target += stride) {
        std::memcpy(target, token, kBlockBytes);
      }
    }
  }

  // This and down() return the thread's next task, which they claim early so as to prefetch it.
  const Task* gate_up(const Task& task) {
    const Matrix& matrix = layer_.gate_up;
    const Unit& unit = *task.unit;
    float* h = unit.shared_row < 0 ? at(scratch_.own, Layout::h)
                                   : at(scratch_.shared, shared_h) + unit.shared_row * h_stride;
    gather(unit);
    const Task* next = nullptr;
    for (int strip = task.begin; strip < task.end; ++strip) {
      const Span ahead =
          strip + 1 < task.end ? matrix.strip(unit.expert, strip + 1) : first_span(next = claim());
      multiply(matrix, unit, strip, panel_, ahead);
      layer_.path.kernels.activate(layer_.spec.activation, layer_.spec.custom, product_,
                                   unit.tokens, matrix.bias_of(unit.expert, strip),
                                   h + strip * layer_.spec.strip_outputs(), h_stride);
    }
    if ((progress(unit) += task.end - task.begin) == gate_up_strips_) {
      for (int i = 0; i < unit.tokens; ++i) {
        layer_.down.kernels.prepare({h + i * h_stride, Dtype::kFloat32}, layer_.spec.intermediate,
                                    work_, panels_ + unit.panel_offset + i * kBlockBytes,
                                    panel_stride(unit.tokens));
      }
      ++progress(unit);
    }
    return next;
  }

  // A unit's finished strips, and one more once its intermediate is prepared.
  std::atomic<int64_t>& progress(const Unit& unit) {
    return chunk_.strips_done_[&unit - plan_.units.data()].value;
  }

  const Task* down(const Task& task) {
    const Matrix& matrix = layer_.down;
    std::fill_n(y_, (task.end - task.begin) * y_stride, 0.0f);
    const Task* next = plan_.units.empty() ? claim() : nullptr;
    for (const Unit& unit : plan_.units) {
      wait_until([&] { return progress(unit) > gate_up_strips_; });
      for (int strip = task.begin; strip < task.end; ++strip) {
        const Span ahead = strip + 1 < task.end ? matrix.strip(unit.expert, strip + 1)
                           : &unit != &plan_.units.back()
                               ? matrix.strip((&unit)[1].expert, task.begin)
                               : first_span(next = claim());
        multiply(matrix, unit, strip, panels_ + unit.panel_offset, ahead);
        layer_.path.kernels.combine(product_, unit.tokens, matrix.bias_of(unit.expert, strip),
                                    &plan_.rows[unit.first], &plan_.weights[unit.first],
                                    y_ + (strip - task.begin) * y_stride);
      }
    }
    const int first = task.begin * kStripRows;
    const int columns = std::min(task.end * kStripRows, layer_.spec.hidden) - first;
    uint8_t* out = static_cast<uint8_t*>(call_.out) + first * size_of(call_.dtype);
    for (int token = 0; token < tokens_; ++token) {
      layer_.path.kernels.store(y_ + ptrdiff_t{token} * kStripRows, y_stride, columns,
                                out + row_offset(token), call_.dtype, call_.accumulate);
    }
    return next;
  }

  Chunk& chunk_;
  const Layer& layer_ = *chunk_.layer_;
  const Call& call_ = chunk_.call_;
  const Plan& plan_ = chunk_.plan_;
  const int tokens_ = chunk_.tokens_, nodes_ = plan_.queues.size() / 2, node_;
  const int gate_up_strips_ = layer_.gate_up.strips();
  const Scratch scratch_;
  float *const product_ = at(scratch_.own, product), *const work_ = at(scratch_.own, work);
  float* const y_ = at(scratch_.own, y);
  uint8_t *const panel_ = scratch_.own + panel, *const panels_ = scratch_.shared + panels;
  const Unit* gathered_ = nullptr;
  int queue_ = 0;
};

ScratchSize Chunk::reserve(const Layer& layer, const Tiling& tiling, int tokens, int top_k) {
  const Extents largest = plan_.reserve(layer, tiling, tokens, top_k);
  claimed_.reserve(plan_.queues.capacity());
  strips_done_.reserve(plan_.units.capacity());
  return Layout(layer, tiling, largest, tokens).size;
}

ScratchSize Chunk::plan(const Layer& layer, const Call& call, int64_t first, int tokens) {
  layer_ = &layer;
  call_ = call;
  first_token_ = first;
  tokens_ = tokens;
  plan_.make(layer, call.tiling, call.routing, first, tokens);
  layout_ = Layout(layer, call.tiling, plan_, tokens);
  claimed_.assign(plan_.queues.size(), Counter());
  strips_done_.assign(plan_.units.size(), Counter());
  tokens_claimed_ = Counter();
  tokens_done_ = Counter();
  return layout_.size;
}

void Chunk::run(int thread, Scratch scratch) {
  const FloatMatrix x{call_.x, call_.dtype, layer_->spec.hidden};
  run(thread, scratch, [&](int token, float*) { return x.row(first_token_ + token); });
}

void Chunk::run(int thread, Scratch scratch, Input input) {
  Worker(*this, thread, scratch).run(input);
}

}  // namespace moekit::cpu_moe
