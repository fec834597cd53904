// Takes raw addresses: codec.py sizes the buffers and keeps them alive.
#include <pybind11/pybind11.h>
#include <sys/mman.h>

#include "kernels/collectives/codec.h"

namespace py = pybind11;

namespace moekit::collectives {
namespace {

template <typename T>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

void transcode(int isa, uintptr_t pool, int threads, int code, bool mx, int64_t rows, int64_t width,
               int64_t count, int64_t pitch, uintptr_t x, uintptr_t residual, uintptr_t source,
               int sources, int skip, int op, float factor, uintptr_t out, int dense,
               uintptr_t target) {
  const Job job = {Code(code),
                   mx,
                   rows,
                   width,
                   count,
                   pitch,
                   at<void>(x),
                   at<float>(residual),
                   at<uint8_t>(source),
                   sources,
                   skip,
                   Op(op),
                   factor,
                   at<void>(out),
                   Dense(dense),
                   at<uint8_t>(target)};
  run(job, isas().at(isa).kernel, at<ThreadPool>(pool), threads);
}

// Only advice: where it is refused, the pages stay small.
void use_huge_pages(uintptr_t address, uintptr_t bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t first = (address + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t last = (address + bytes) / kHugePage * kHugePage;
  if (first < last) madvise(at<void>(first), last - first, MADV_HUGEPAGE);
}

py::list isa_names() {
  py::list names;
  for (const Isa& isa : isas()) names.append(isa.name);
  return names;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.def("isas", &isa_names);
  module.def("use_huge_pages", &use_huge_pages);
  module.def("transcode", &transcode, py::call_guard<py::gil_scoped_release>());
}

}  // namespace moekit::collectives
