// A dense layer on a few tokens, whose time is that of reading the weights.
#pragma once

#include <cstdint>

#include "kernels/cpu_moe/parallel.h"

namespace moekit {

// `columns` must be a multiple of this.
inline constexpr int64_t kLinearColumns = 16;

// y [tokens, rows] = x [tokens, columns] * transpose(bf16 weight [rows, columns]), in float32.
// The bits do not depend on the thread count or on the other tokens.
void Linear(ThreadPool& pool, const float* x, const uint16_t* weight, float* y, int64_t tokens,
            int64_t rows, int64_t columns);

}  // namespace moekit
