// Sorts a chunk of tokens by expert, and cuts its work into tasks.
#pragma once

#include <vector>

#include "kernels/cpu_moe/layer.h"

namespace moekit::cpu_moe {

// Zero is automatic. No value changes the result of an integer format.
struct Tiling {
  // The most tokens that one pass over an expert's weights serves.
  int m_block = 0;
  // The columns that gemm takes at a time; a multiple of 64.
  int k_block = 0;
  // The output columns of a task; multiples of 32.
  int n_block_up_gate = 0, n_block_down = 0;
  int n_block_up_gate_prefill = 0, n_block_down_prefill = 0;
  // An expert with this many tokens uses gemm, and with fewer, stream.
  int prefill_min_tokens = 0;
};

// Fills in all but the task widths, which depend on the call.
Tiling resolve(Tiling tiling, const Layer& layer);

struct Routing {
  int64_t tokens = 0;
  int top_k = 0;
  // [tokens][top_k], both.
  const void* ids = nullptr;
  bool ids_are_64_bit = true;
  const void* weights = nullptr;
  Dtype weight_type = Dtype::kFloat32;

  int64_t id(int64_t index) const {
    return ids_are_64_bit ? static_cast<const int64_t*>(ids)[index]
                          : static_cast<const int32_t*>(ids)[index];
  }
};

// Up to m_block of one expert's tokens.
struct Unit {
  int expert;
  // Its range of the plan's rows and weights.
  int64_t first;
  int tokens;
  bool uses_gemm;
  // Where its prepared intermediate goes.
  size_t panel_offset;
  // Where its float intermediate goes, in tokens, if several tasks share it. Otherwise -1: the one
  // task keeps it in its own cache.
  int64_t shared_row;
};

// A range of strips: of gate and up for one unit, or of down for every unit.
struct Task {
  const Unit* unit;
  int begin, end;
};

// What decides the size of a chunk's scratch.
struct Extents {
  bool uses_gemm = false;
  int most_tokens = 0, most_own_tokens = 0, most_down_strips = 0;
  size_t panels_bytes = 0;
  int64_t shared_rows = 0;
};

// `tiling` must be resolved.
struct Plan : Extents {
  // Makes room, so that `make` allocates nothing for up to this many tokens, however they are
  // routed. Returns the largest extents that they can have.
  Extents reserve(const Layer& layer, const Tiling& tiling, int tokens, int top_k);
  void make(const Layer& layer, const Tiling& tiling, const Routing& routing, int64_t first_token,
            int tokens);

  // Each assignment's token, counted within the chunk, and routing weight.
  std::vector<int32_t> rows;
  std::vector<float> weights;
  // By ascending expert, the order in which every token sums them.
  std::vector<Unit> units;
  // Each node's gate and up tasks, then each node's down tasks: queue q starts at task queues[q].
  std::vector<Task> tasks;
  std::vector<size_t> queues;
  // For sorting.
  std::vector<int> ids;
  std::vector<int64_t> starts;
};

}  // namespace moekit::cpu_moe
