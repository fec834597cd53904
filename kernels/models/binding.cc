// Takes addresses. _linear.py checks the tensors and keeps them alive.

#include <pybind11/pybind11.h>

#include <cstdint>

#include "kernels/models/linear.h"

PYBIND11_MODULE(_native, module) {
  module.attr("COLUMNS") = moekit::kLinearColumns;
  module.def(
      "linear",
      [](uintptr_t pool, uintptr_t x, uintptr_t weight, uintptr_t y, int64_t tokens, int64_t rows,
         int64_t columns) {
        moekit::Linear(*reinterpret_cast<moekit::ThreadPool*>(pool),
                       reinterpret_cast<const float*>(x), reinterpret_cast<const uint16_t*>(weight),
                       reinterpret_cast<float*>(y), tokens, rows, columns);
      },
      pybind11::call_guard<pybind11::gil_scoped_release>());
}
