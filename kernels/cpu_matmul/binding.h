// How Python passes the sources of a packed matrix.
#pragma once

#include "kernels/base/cpu/binding.h"
#include "kernels/cpu_matmul/matrix.h"

namespace moekit::cpu_matmul {

// The address, the dtype and the row stride; the addresses of a Group4Matrix.
using FloatSource = std::tuple<uintptr_t, int, int64_t>;
using GroupSource = std::tuple<uintptr_t, uintptr_t, uintptr_t>;

inline FloatMatrix matrix_at(const FloatSource& source) {
  return {at(std::get<0>(source)), Dtype(std::get<1>(source)), std::get<2>(source)};
}

inline Group4Matrix matrix_at(const GroupSource& source) {
  const auto [codes, scales, extras] = source;
  return {at<uint8_t>(codes), at<uint16_t>(scales), at<uint16_t>(extras)};
}

}  // namespace moekit::cpu_matmul
