#include "kernels/base/cpu/binding.h"

#include <sys/mman.h>

#include "kernels/base/cpu/isa.h"
#include "kernels/base/cpu/pool.h"
#include "kernels/collectives/codec.h"

namespace moekit::collectives {
namespace {

void transcode(const InstructionSet& isa, Pool* pool, int threads, int code, bool mx, int64_t rows,
               int64_t width, int64_t count, int64_t pitch, uintptr_t x, uintptr_t residual,
               uintptr_t source, int sources, int skip, int op, float factor, uintptr_t out,
               int dense, uintptr_t target) {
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
                   Dtype(dense),
                   at<uint8_t>(target)};
  run(job, isa, pool, threads);
}

// Only advice: where it is refused, the pages stay small.
void use_huge_pages(uintptr_t address, uintptr_t bytes) {
  const uintptr_t first = (address + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t last = (address + bytes) / kHugePage * kHugePage;
  if (first < last) madvise(at<void>(first), last - first, MADV_HUGEPAGE);
}

}  // namespace

void bind(py::module_ m) {
  m.def("kernel_name", [](const InstructionSet& isa) { return kernel_for(isa).name; });
  m.def("use_huge_pages", &use_huge_pages);
  m.def("transcode", &transcode, WithoutGil());
}

}  // namespace moekit::collectives
