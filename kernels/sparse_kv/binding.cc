#include "kernels/base/cpu/binding.h"

#include "kernels/sparse_kv/attention.h"

namespace moekit::sparse_kv {
namespace {

void gather_at(Pool& pool, const InstructionSet& isa, uintptr_t selection, uintptr_t latent,
               int64_t latent_stride, int64_t rank, uintptr_t rope, int64_t rope_stride,
               int64_t rope_width, uintptr_t k, uintptr_t v, uintptr_t lengths,
               uintptr_t positions) {
  gather(pool, isa, *at<Selection>(selection), {at<uint16_t>(latent), latent_stride, rank},
         {at<uint16_t>(rope), rope_stride, rope_width},
         {at<uint16_t>(k), at<uint16_t>(v), at<int32_t>(lengths), at<int32_t>(positions)});
}

void attend_at(Pool& pool, const InstructionSet& isa, uintptr_t selection, uintptr_t latent,
               int64_t latent_stride, int64_t rank, uintptr_t rope, int64_t rope_stride,
               int64_t rope_width, int dtype, int heads, float scale, uintptr_t q, uintptr_t out) {
  attend(pool, isa, *at<Selection>(selection), {at<uint16_t>(latent), latent_stride, rank},
         {at<uint16_t>(rope), rope_stride, rope_width}, Dtype(dtype), heads, scale, at(q), at(out));
}

}  // namespace

void bind(py::module_ m) {
  m.def("gather", &gather_at, WithoutGil());
  m.def("attend", &attend_at, WithoutGil());
}

}  // namespace moekit::sparse_kv
