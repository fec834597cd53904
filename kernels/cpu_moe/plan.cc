#include "kernels/cpu_moe/plan.h"

#include <algorithm>

#include "kernels/formats/read_float.h"

namespace moekit::cpu_moe {
namespace {

// A task takes this part of a thread's share of the work that is left. Tasks so start large, which
// is cheap to hand out, and end small, so that all threads finish together.
constexpr int kTasksPerShare = 2;

void sort_by_expert(Plan& plan, const Layer& layer, const Tiling& tiling, const Routing& routing,
                    int64_t first_token, int tokens) {
  const int experts = layer.spec.experts;
  const int64_t first = first_token * routing.top_k, count = int64_t{tokens} * routing.top_k;
  // Each id is read once, so that a caller who changes them meanwhile cannot cause a stray write.
  std::vector<int>& ids = plan.ids;
  std::vector<int64_t>& starts = plan.starts;
  ids.resize(count);
  starts.assign(experts, 0);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t id = routing.id(first + i);
    ids[i] = id >= 0 && id < experts ? id : -1;
    if (ids[i] >= 0) ++starts[id];
  }
  int64_t total = 0;
  for (int expert = 0; expert < experts; ++expert) {
    int64_t left = starts[expert];
    if (left == 0) continue;
    starts[expert] = total;
    const bool uses_gemm = left >= tiling.prefill_min_tokens;
    plan.uses_gemm |= uses_gemm;
    for (int64_t parts = divide_up(left, tiling.m_block); parts > 0; --parts) {
      const int size = divide_up(left, parts);
      plan.units.push_back({expert, total, size, uses_gemm, plan.panels_bytes, -1});
      plan.panels_bytes += panel_bytes(layer.down.kernels, layer.down.depth, size);
      plan.most_tokens = std::max(plan.most_tokens, size);
      total += size;
      left -= size;
    }
  }
  plan.rows.resize(total);
  plan.weights.resize(total);
  for (int64_t token = 0, i = 0; token < tokens; ++token) {
    for (int k = 0; k < routing.top_k; ++k, ++i) {
      if (ids[i] < 0) continue;
      const int64_t position = starts[ids[i]]++;
      plan.rows[position] = token;
      plan.weights[position] = read_float(routing.weights, routing.weight_type, first + i);
    }
  }
}

void cut_gate_up(Plan& plan, const Layer& layer, const Tiling& tiling, const Matrix::Slice& slice,
                 int threads) {
  auto strip_cost = [&](const Unit& unit) {
    return unit.tokens + layer.gate_up.kernels.tokens_per_read;
  };
  int64_t left = 0;
  for (const Unit& unit : plan.units) left += int64_t{strip_cost(unit)} * (slice.end - slice.begin);
  for (Unit& unit : plan.units) {
    const int fixed =
        (unit.uses_gemm ? tiling.n_block_up_gate_prefill : tiling.n_block_up_gate) / kGateRows;
    for (int begin = slice.begin, size; begin < slice.end; begin += size) {
      const int64_t share = left / (int64_t{strip_cost(unit)} * threads * kTasksPerShare);
      size = std::clamp<int64_t>(fixed ? fixed : share, 1, slice.end - begin);
      plan.tasks.push_back({&unit, begin, begin + size});
      left -= int64_t{strip_cost(unit)} * size;
      if (size == layer.gate_up.strips()) {
        plan.most_own_tokens = std::max(plan.most_own_tokens, unit.tokens);
      } else if (unit.shared_row < 0) {
        unit.shared_row = plan.shared_rows;
        plan.shared_rows += unit.tokens;
      }
    }
  }
}

void cut_down(Plan& plan, const Layer& layer, const Tiling& tiling, const Matrix::Slice& slice,
              int threads, int tokens) {
  const bool is_prefill = plan.rows.size() >= plan.units.size() * tiling.prefill_min_tokens;
  const int fixed = (is_prefill ? tiling.n_block_down_prefill : tiling.n_block_down) / kStripRows;
  // Every task reads every unit's intermediate, which the faster the kernel, the more strips it
  // takes to pay for. But its sums should stay in the L2 cache, and few tasks end unevenly.
  const int64_t fitting = caches().l2 / 2 / (int64_t{tokens} * kLineBytes);
  const int64_t widest = std::clamp<int64_t>(layer.down.kernels.tokens_per_read / 2, 1,
                                             std::clamp<int64_t>(fitting, 4, 8));
  int64_t even_tasks = round_up(divide_up(slice.end - slice.begin, widest), threads);
  for (int begin = slice.begin, size; begin < slice.end; begin += size) {
    const int left = slice.end - begin;
    // Streamed strips follow each other in memory, so a wide task jumps less.
    const int64_t streamed =
        std::min(std::max(widest, fitting), int64_t{left} / threads / kTasksPerShare);
    const int64_t share = fixed ? fixed : is_prefill ? divide_up(left, even_tasks--) : streamed;
    size = std::clamp<int64_t>(share, 1, left);
    plan.tasks.push_back({nullptr, begin, begin + size});
    plan.most_down_strips = std::max(plan.most_down_strips, size);
  }
}

}  // namespace

Tiling resolve(Tiling tiling, const Layer& layer) {
  // Where down has another format, gate and up decide, since they are twice the work.
  const FormatKernels& kernels = layer.gate_up.kernels;
  const Blocking blocking =
      default_blocking(kernels, std::max(layer.gate_up.depth, layer.down.depth));
  if (tiling.m_block <= 0) tiling.m_block = blocking.tokens;
  if (tiling.k_block <= 0) tiling.k_block = blocking.columns;
  tiling.k_block = depth_of(std::clamp(tiling.k_block, 1, kMaxDepth));
  if (tiling.prefill_min_tokens <= 0) tiling.prefill_min_tokens = kernels.gemm_min_tokens;
  return tiling;
}

Extents Plan::reserve(const Layer& layer, const Tiling& tiling, int tokens, int top_k) {
  const int64_t count = int64_t{tokens} * top_k;
  const int64_t most_units = std::min(count, layer.spec.experts + count / tiling.m_block);
  const int most = std::min<int64_t>(count, tiling.m_block);
  rows.reserve(count);
  weights.reserve(count);
  ids.reserve(count);
  starts.reserve(layer.spec.experts);
  units.reserve(most_units);
  tasks.reserve(most_units * layer.gate_up.strips() + layer.down.strips());
  queues.reserve(2 * layer.gate_up.slices().size() + 1);
  // A unit's panel has at most one token of padding.
  const size_t one = panel_bytes(layer.down.kernels, layer.down.depth, 1);
  return {true, most, most, layer.down.strips(), count * (one - kPanelSlack) + most_units * one,
          count};
}

void Plan::make(const Layer& layer, const Tiling& tiling, const Routing& routing,
                int64_t first_token, int tokens) {
  static_cast<Extents&>(*this) = {};
  units.clear();
  tasks.clear();
  queues.assign(1, 0);
  sort_by_expert(*this, layer, tiling, routing, first_token, tokens);
  const int nodes = layer.gate_up.slices().size();
  for (int queue = 0; queue < 2 * nodes; ++queue) {
    const int node = queue % nodes;
    const int threads = nodes == 1 ? layer.pool->threads() : layer.pool->threads_on(node);
    if (queue < nodes) {
      cut_gate_up(*this, layer, tiling, layer.gate_up.slices()[node], threads);
    } else {
      cut_down(*this, layer, tiling, layer.down.slices()[node], threads, tokens);
    }
    queues.push_back(tasks.size());
  }
}

}  // namespace moekit::cpu_moe
