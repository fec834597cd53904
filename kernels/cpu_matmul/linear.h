// Dense layers, as an op inside a job that its caller started.
#pragma once

#include <initializer_list>

#include "kernels/base/cpu/scratch.h"
#include "kernels/cpu_matmul/matrix.h"

namespace moekit::cpu_matmul {

// The weights are `packed` or, if that is null, floats that are read in place and multiplied in
// float32: [rows][columns] or, if transposed, [columns][rows].
struct Linear {
  const Matrix* packed = nullptr;
  FloatMatrix plain{};
  int rows = 0, columns = 0;
  Row bias{};
  bool is_transposed = false;
};

// out[token][row] = or += scale * (the product + the bias). One whose layer has no rows is skipped.
struct Projection {
  const Linear& linear;
  void* out;
  int64_t stride = linear.rows;
  Dtype dtype = Dtype::kFloat32;
  float scale = 1;
  bool accumulates = false;
};

// Gives a token's input, which it may work out in `buffer`. Several threads may ask for one token.
using Input = FunctionRef<Row(int token, float* buffer)>;

ScratchSize scratch_for(const Path& path, const Linear& linear, int tokens);

// Runs projections of one input. The whole team calls this, and must then pass a barrier. It takes
// no lock and allocates nothing. A token's bits do not depend on the threads.
void multiply(Team& team, Scratch scratch, const Path& path,
              std::initializer_list<Projection> projections, Input input, int tokens);

// The weights that this thread will read first when it multiplies by these layers.
Span first_weights(const Team& team, std::initializer_list<const Linear*> layers);

}  // namespace moekit::cpu_matmul
