// A dense layer, as an op inside a job that its caller started.
#pragma once

#include "kernels/base/cpu/scratch.h"
#include "kernels/cpu_matmul/matrix.h"

namespace moekit::cpu_matmul {

// The weights are `packed` or, if that is null, contiguous bf16 rows that are read in place. Their
// columns must then be a multiple of kDotColumns.
struct Linear {
  const Path* path;
  const Matrix* packed;
  const uint16_t* plain;
  int rows, columns;
};

ScratchSize scratch_for(const Linear& linear, int tokens);

// out[tokens][rows] = x times the transposed weights. The whole team calls this, and it ends with a
// barrier. It takes no lock and allocates nothing. A token's bits do not depend on the threads.
void multiply(Team& team, Scratch scratch, const Linear& linear, FloatMatrix x, int tokens,
              void* out, Dtype dtype);

}  // namespace moekit::cpu_matmul
