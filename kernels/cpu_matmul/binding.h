// How Python passes the sources of a packed matrix.
#pragma once

#include "kernels/base/cpu/binding.h"
#include "kernels/cpu_matmul/matrix.h"

namespace moekit::cpu_matmul {

// The address, the dtype and the row stride; the addresses of the codes and of the scales.
using FloatSource = std::tuple<uintptr_t, int, int64_t>;
using GroupSource = std::pair<uintptr_t, uintptr_t>;

inline FloatMatrix matrix_at(const FloatSource& source) {
  return {at(std::get<0>(source)), Dtype(std::get<1>(source)), std::get<2>(source)};
}

inline Group4Matrix matrix_at(const GroupSource& source) {
  return {at<uint8_t>(source.first), at<uint16_t>(source.second)};
}

}  // namespace moekit::cpu_matmul
