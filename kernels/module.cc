// The one extension, moekit.kernels._native, with a submodule for each package's binding.cc.
#include "kernels/base/cpu/binding.h"

#define MOEKIT_PACKAGES(X) \
  X(base) X(cpu_matmul) X(cpu_attention) X(cpu_moe) X(decoder) X(collectives) X(sparse_kv)

#define MOEKIT_DECLARE(package) \
  namespace moekit::package {   \
  void bind(py::module_);       \
  }
MOEKIT_PACKAGES(MOEKIT_DECLARE)

#define MOEKIT_BIND(package) moekit::package::bind(m.def_submodule(#package));
PYBIND11_MODULE(_native, m) { MOEKIT_PACKAGES(MOEKIT_BIND) }
