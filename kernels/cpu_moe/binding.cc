#include "kernels/cpu_matmul/binding.h"

#include <cstring>
#include <optional>

#include "kernels/base/torch/dlpack.h"
#include "kernels/cpu_moe/chunk.h"
#include "kernels/cpu_moe/server.h"

namespace moekit::cpu_moe {
namespace {

// x, out, dtype, tokens, top_k, ids, ids_are_64_bit, weights, weight_type, accumulate, max_len.
using Arguments =
    std::tuple<uintptr_t, uintptr_t, int, int64_t, int, uintptr_t, bool, uintptr_t, int, bool, int>;

Call make_call(const Arguments& arguments, const Tiling& tiling) {
  const auto [x, out, dtype, tokens, top_k, ids, wide, weights, weight_type, accumulate, max_len] =
      arguments;
  const Routing routing{tokens, top_k, at(ids), wide, at(weights), Dtype(weight_type)};
  return {at(x), at(out), Dtype(dtype), routing, accumulate, max_len, tiling};
}

// Runs Python's signal handlers, so that Ctrl-C need not wait for the rest of a long call.
void check_signals() {
  py::gil_scoped_acquire held;
  if (PyErr_CheckSignals()) throw py::error_already_set();
}

// A call that a CUDA stream can make: no GIL, and no exception to throw to.
struct HostCall {
  const std::shared_ptr<const Layer> layer;
  const Call call;
  std::mutex mutex{};
  std::exception_ptr error{};

  static void run(void* self) { static_cast<HostCall*>(self)->run(); }

  void run() noexcept {
    try {
      forward(*layer, call);
    } catch (...) {
      // All ones is NaN in every float type.
      std::memset(call.out, 0xff, call.routing.tokens * layer->spec.hidden * size_of(call.dtype));
      const std::lock_guard lock(mutex);
      error = std::current_exception();
    }
  }

  void check() {
    const std::lock_guard lock(mutex);
    if (error) std::rethrow_exception(std::exchange(error, nullptr));
  }
};

std::optional<Dtype> float_type(const TensorView& view) {
  if (view.code == TensorView::kFloat && view.bits == 32) return Dtype::kFloat32;
  if (view.code == TensorView::kFloat && view.bits == 16) return Dtype::kFloat16;
  if (view.code == TensorView::kBfloat && view.bits == 16) return Dtype::kBfloat16;
  return std::nullopt;
}

// Only plain, valid calls are recognised. All others go through _call.py, which names the fault.
bool read_call(const TensorReader& reader, Call& call, int hidden, PyObject* x_object,
               PyObject* ids_object, PyObject* weights_object, PyObject* out_object) {
  TensorView x, ids, weights, out;
  if (!reader.read(x_object, x) || !reader.read(ids_object, ids) ||
      !reader.read(weights_object, weights) || !reader.read(out_object, out)) {
    return false;
  }
  const int64_t top_k = ids.shape[ids.axes - 1];
  if (!float_type(x) || float_type(out) != float_type(x) || !float_type(weights) ||
      ids.code != TensorView::kInt || (ids.bits != 32 && ids.bits != 64) ||
      x.shape[x.axes - 1] != hidden || !out.has_shape_of(x) || !ids.has_shape_of(x, 1) ||
      !weights.has_shape_of(ids) || top_k > INT32_MAX) {
    return false;
  }
  call.x = x.data + x.byte_offset;
  call.out = out.data + out.byte_offset;
  call.dtype = *float_type(x);
  call.routing = {x.plain_size() / hidden,
                  int(top_k),
                  ids.data + ids.byte_offset,
                  ids.bits == 64,
                  weights.data + weights.byte_offset,
                  *float_type(weights)};
  return true;
}

// Returns a function of (x, ids, weights, out, accumulate) that runs the layer and returns true, or
// does nothing and returns false.
py::cpp_function direct_call(std::shared_ptr<const Layer> layer, py::handle tensor_type,
                             int max_len, const Tiling& tiling) {
  return [=, reader = TensorReader(tensor_type.ptr())](
             py::handle x, py::handle ids, py::handle weights, py::handle out, bool accumulate) {
    Call call{nullptr, nullptr, {}, {}, accumulate, max_len, tiling};
    if (!read_call(reader, call, layer->spec.hidden, x.ptr(), ids.ptr(), weights.ptr(),
                   out.ptr())) {
      return false;
    }
    py::gil_scoped_release released;
    forward(*layer, call, check_signals);
    return true;
  };
}

// The format, the table and the scales' type.
using Encoding = std::tuple<int, std::array<int, 16>, int>;

std::pair<Format, GroupCode> read_encoding(const Encoding& encoding) {
  const auto& [format, table, scale_type] = encoding;
  GroupCode code{{}, Dtype(scale_type)};
  for (int i = 0; i < 16; ++i) code.levels[i] = table[i] + level_zero(Format(format));
  return {Format(format), code};
}

// An activation's code, and the fields of its CustomSilu.
using Form = std::pair<int, std::array<float, sizeof(CustomSilu) / sizeof(float)>>;

std::shared_ptr<Layer> make_layer(const std::array<Encoding, 2>& encodings, int experts, int hidden,
                                  int intermediate, const Form& form, const std::string& isa,
                                  std::shared_ptr<Pool> pool, uintptr_t gate_up, uintptr_t down) {
  LayerSpec spec{{}, experts, hidden, intermediate, Activation(form.first)};
  std::memcpy(&spec.custom, form.second.data(), sizeof spec.custom);
  std::tie(spec.format, spec.code) = read_encoding(encodings[0]);
  std::tie(spec.down_format, spec.down_code) = read_encoding(encodings[1]);
  return std::make_shared<Layer>(spec, find_path(isa), pool, at<uint8_t>(gate_up),
                                 at<uint8_t>(down));
}

// Both kinds of source are three integers, so each matrix's format says which it is.
void pack(Layer& layer, int expert, const py::sequence& sources) {
  auto with_kind = [](const Matrix& matrix, auto use) {
    matrix.kernels.pack ? use(FloatSource{}) : use(GroupSource{});
  };
  with_kind(layer.gate_up, [&](auto inward) {
    with_kind(layer.down, [&](auto outward) {
      using In = decltype(inward);
      const auto [gate, up, down] = sources.cast<std::tuple<In, In, decltype(outward)>>();
      py::gil_scoped_release released;
      layer.pack(expert, matrix_at(gate), matrix_at(up), matrix_at(down));
    });
  });
}

void bind_server(py::module_& m) {
  py::class_<ServedLayer>(m, "ServedLayer").def(py::init<std::shared_ptr<Layer>, int, Tiling>());
  py::class_<Mailbox>(m, "Mailbox")
      .def(py::init([](uintptr_t header, uintptr_t x, uintptr_t out, int64_t token_bytes,
                       uintptr_t ids, uintptr_t weights, int64_t choices) {
        return Mailbox{at<Mailbox::Header>(header), at(x),  at(out), token_bytes, at<int32_t>(ids),
                       at<float>(weights),          choices};
      }));
  py::class_<Server>(m, "Server")
      // The last argument owns the memory, and outlives the thread.
      .def(py::init([](std::vector<ServedLayer> layers, std::vector<Mailbox> boxes, py::object) {
             return std::make_unique<Server>(layers, boxes);
           }),
           py::keep_alive<1, 4>())
      .def("wake", &Server::wake)
      .def("check", &Server::check)
      .def("busy_seconds", &Server::busy_seconds);
}

}  // namespace

void bind(py::module_ m) {
  bind_server(m);
  m.def("make_layer", &make_layer, WithoutGil());

  py::class_<Tiling>(m, "Tiling")
      .def(py::init<int, int, int, int, int, int, int>())
      .def_readonly("m_block", &Tiling::m_block)
      .def_readonly("k_block", &Tiling::k_block)
      .def_readonly("prefill_min_tokens", &Tiling::prefill_min_tokens);

  py::class_<HostCall>(m, "HostCall")
      .def(py::init([](std::shared_ptr<Layer> layer, const Arguments& arguments, Tiling tiling) {
        return new HostCall{layer, make_call(arguments, tiling)};
      }))
      .def_static("function",
                  [] { return reinterpret_cast<uintptr_t>((void (*)(void*))HostCall::run); })
      .def("argument", [](HostCall& call) { return reinterpret_cast<uintptr_t>(&call); })
      .def("check", &HostCall::check);

  py::class_<Layer, std::shared_ptr<Layer>>(m, "Layer")
      .def("isa", [](const Layer& layer) { return layer.path.name; })
      .def_readonly("gate_up", &Layer::gate_up)
      .def_readonly("down", &Layer::down)
      .def("direct_call", &direct_call)
      .def("resolve", [](const Layer& layer, Tiling tiling) { return resolve(tiling, layer); })
      .def("pack", &pack)
      .def(
          "forward",
          [](const Layer& layer, const Arguments& arguments, const Tiling& tiling,
             bool interruptible) {
            forward(layer, make_call(arguments, tiling), interruptible ? check_signals : nullptr);
          },
          WithoutGil());
}

}  // namespace moekit::cpu_moe
