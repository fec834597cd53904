// The expert layer on a chunk of tokens, as an op inside a job that its caller started.
#pragma once

#include "kernels/cpu_matmul/linear.h"
#include "kernels/cpu_moe/plan.h"

namespace moekit::cpu_moe {

struct Call {
  // Both [tokens][hidden] of `dtype`. They may be the same memory, but not overlap otherwise.
  const void* x = nullptr;
  void* out = nullptr;
  Dtype dtype = Dtype::kFloat32;
  Routing routing;
  bool accumulate = false;
  // Tokens go through in chunks of at most this many, which bounds the scratch memory.
  int max_len = 4096;
  Tiling tiling;
};

// One thread calls `plan`, and then any number call `run`. The output is whole once they have all
// returned, and the object can then serve another layer. Tilings must be resolved.
class Chunk {
 public:
  // After this, up to `tokens` allocate nothing. Returns the scratch that any routing fits in.
  ScratchSize reserve(const Layer& layer, const Tiling& tiling, int tokens, int top_k);
  // Takes tokens from `first` on, skipping ids out of range. Returns the scratch that they need.
  ScratchSize plan(const Layer& layer, const Call& call, int64_t first, int tokens);
  void run(int thread, Scratch scratch);
  // Takes the tokens from `input`, counted within the chunk, in place of the call's x.
  void run(int thread, Scratch scratch, Input input);

 private:
  class Worker;

  // Where things lie in the scratch.
  struct Layout {
    Layout() = default;
    Layout(const Layer& layer, const Tiling& tiling, const Extents& extents, int tokens);

    int k_block, token_blocks;
    // In floats. Each is an odd number of cache lines, to spread rows over the cache's sets.
    ptrdiff_t h_stride, y_stride;
    size_t product, expanded, work, y, panel, h;
    size_t prepared, panels, shared_h;
    ScratchSize size;
  };

  const Layer* layer_ = nullptr;
  Call call_;
  int64_t first_token_ = 0;
  int tokens_ = 0;
  Plan plan_;
  Layout layout_;
  std::vector<Counter> claimed_, strips_done_;
  Counter tokens_claimed_, tokens_done_;
};

}  // namespace moekit::cpu_moe
