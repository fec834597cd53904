// What the packages' Python bindings share. They take raw addresses: the Python layer checks the
// tensors and keeps them alive.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace moekit {

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

template <typename T = void>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

}  // namespace moekit
