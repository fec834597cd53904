// Runs a layer as jobs of its pool.
#pragma once

#include "kernels/cpu_moe/chunk.h"

namespace moekit::cpu_moe {

// Safe from several threads. Throws std::invalid_argument before it writes anything, or
// std::bad_alloc.
void forward(const Layer& layer, Call call);

}  // namespace moekit::cpu_moe
