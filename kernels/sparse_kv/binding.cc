// Takes addresses. Python has checked the tensors behind them, and keeps them alive.
#include <pybind11/pybind11.h>

#include <cstdint>

#include "kernels/sparse_kv/gather.h"

namespace moekit::sparse_kv {
namespace {

template <typename T>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

void gather_at(uintptr_t pool, uintptr_t selection, uintptr_t latent, int64_t latent_stride,
               int64_t rank, uintptr_t rope, int64_t rope_stride, int64_t rope_width, uintptr_t k,
               uintptr_t v, uintptr_t lengths, uintptr_t positions) {
  gather(*at<ThreadPool>(pool), *at<Selection>(selection),
         {at<uint16_t>(latent), latent_stride, rank}, {at<uint16_t>(rope), rope_stride, rope_width},
         {at<uint16_t>(k), at<uint16_t>(v), at<int32_t>(lengths), at<int32_t>(positions)});
}

}  // namespace
}  // namespace moekit::sparse_kv

PYBIND11_MODULE(_native, module) {
  module.def("gather", &moekit::sparse_kv::gather_at,
             pybind11::call_guard<pybind11::gil_scoped_release>());
}
