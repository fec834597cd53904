// Runs a layer.
#pragma once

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

// Safe from several threads. Throws std::invalid_argument before it writes anything, or
// std::bad_alloc.
void forward(const Layer& layer, const Call& call);

}  // namespace moekit::cpu_moe
