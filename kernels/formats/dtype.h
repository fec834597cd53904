// dtypes.def as C++.
#pragma once

namespace moekit {

enum class Dtype {
#define DTYPE(id, ...) id,
#include "kernels/formats/dtypes.def"
#undef DTYPE
};

static constexpr int size_of(Dtype dtype) {
#define DTYPE(id, name, bytes) \
  if (dtype == Dtype::id) return bytes;
#include "kernels/formats/dtypes.def"
#undef DTYPE
  return 0;
}

}  // namespace moekit
