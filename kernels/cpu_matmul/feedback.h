// The inner loop of calibrated int4 packing: it rounds columns in order, and adds each rounding's
// error to the columns that follow. _feedback.py explains the method.
#pragma once

#include <cstdint>

#include "kernels/base/cpu/pool.h"

namespace moekit::cpu_matmul {

// kDepthStep columns of a rotated matrix, in fine steps (codebook.h). `rows` is a multiple of 32.
struct FeedbackBlock {
  int rows, depth, first_column;
  // [column][row]: the weights, which become their errors, and what earlier blocks add to them.
  float* values;
  const float* carried;
  // [j][k]: the share of column j's error that column k takes, for j < k.
  const float* shares;
  // [row]: the size of a fine step.
  const float* steps;
  // [row]: what an error of one fine step costs, beside the rows that share the row's tables.
  const float* costs;
};

// Writes the block's codes and table choices, and the rows' scales, into int4 strips.
void round_with_feedback(Pool& pool, const FeedbackBlock& block, uint8_t* strips);

}  // namespace moekit::cpu_matmul
