#include "kernels/cpu_matmul/binding.h"

#include "kernels/decoder/step.h"

namespace moekit::decoder {
namespace {

using cpu_attention::Attention;
using cpu_attention::Cache;

// Python lists a struct's fields in order. description.py has checked them.
void bind_description(py::module_& m) {
  py::class_<Row>(m, "Row").def(
      py::init([](uintptr_t data, int dtype) { return Row{at(data), Dtype(dtype)}; }));
  py::class_<Linear>(m, "Linear")
      .def(py::init([](const Matrix* packed, Row plain, int rows, int columns, Row bias) {
        return Linear{packed, {plain.data, plain.dtype, columns}, rows, columns, bias};
      }));
  py::class_<Norm>(m, "Norm").def(py::init<Row, int, float, float>());
  py::class_<Rotary>(m, "Rotary").def(py::init<int, bool>());
  py::class_<Attention>(m, "Softmax", py::module_local())
      .def(py::init([](int heads, float scale, int window, Row sinks) {
        return Attention{heads, scale, window, sinks.data, sinks.dtype};
      }));
  py::class_<GroupedAttention>(m, "GroupedAttention")
      .def(py::init<Linear, Linear, Linear, Linear, Norm, Norm, float, bool, Rotary, Attention>());
  py::class_<LatentAttention>(m, "LatentAttention")
      .def(py::init<Linear, Linear, Linear, Linear, Linear, Norm, Norm, Rotary, Attention>());
  py::class_<Router>(m, "Router").def(py::init<Linear, int, bool, bool, Row, int, int, float>());
  py::class_<FeedForward>(m, "FeedForward")
      .def(py::init([](Router router, const cpu_moe::Layer* experts, cpu_moe::Tiling tiling,
                       Linear gate, Linear up, Linear down, Linear shared_gate, int activation) {
        return FeedForward{router,
                           experts,
                           experts ? resolve(tiling, *experts) : tiling,
                           gate,
                           up,
                           down,
                           shared_gate,
                           Activation(activation)};
      }));
  using Op = std::variant<const GroupedAttention*, const LatentAttention*, const FeedForward*>;
  py::class_<Block>(m, "Block").def(py::init([](Norm norm, Op op, float multiplier) {
    return std::visit([&](auto* chosen) { return Block{norm, *chosen, multiplier}; }, op);
  }));
}

// A number that changes when one of the dicts or classes is written to, or when another of the
// objects changes its class. There is none if CPython does not count writes.
std::optional<uint64_t> fingerprint([[maybe_unused]] const py::list& objects) {
#if PY_VERSION_HEX < 0x030d0000
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  uint64_t sum = 0;
  for (const py::handle handle : objects) {
    PyObject* object = handle.ptr();
    if (PyType_Check(object)) object = reinterpret_cast<PyTypeObject*>(object)->tp_dict;
    if (!object) continue;
    sum = 3 * sum + (PyDict_Check(object) ? reinterpret_cast<PyDictObject*>(object)->ma_version_tag
                                          : reinterpret_cast<uintptr_t>(Py_TYPE(object)));
  }
  return sum;
#else
  return std::nullopt;
#endif
}

}  // namespace

void bind(py::module_ m) {
  bind_description(m);
  m.def("fingerprint", &fingerprint);
  py::class_<Decoder>(m, "Decoder")
      .def(py::init<int, std::vector<Block>, Norm, Linear, float>())
      .def(
          "run",
          [](const Decoder& decoder, Pool& pool, const std::string& isa, uintptr_t x, uintptr_t y,
             int tokens, uintptr_t sequences, uintptr_t positions, uintptr_t mask,
             int64_t mask_stride, uintptr_t cos, uintptr_t sin, int64_t angles_stride,
             std::vector<Cache*> caches, uintptr_t output_tokens, int outputs, uintptr_t logits) {
            const cpu_attention::Queries queries{tokens, at<int32_t>(sequences),
                                                 at<int32_t>(positions), at<uint8_t>(mask),
                                                 mask_stride};
            return run(
                pool, find_path(isa), decoder,
                {at<float>(x), at<float>(y), queries, at<float>(cos), at<float>(sin), angles_stride,
                 std::move(caches), at<int32_t>(output_tokens), outputs, at<float>(logits)});
          },
          WithoutGil());
}

}  // namespace moekit::decoder
