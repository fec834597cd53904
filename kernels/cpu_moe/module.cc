// The Python binding. It takes raw addresses: the Python layer checks tensors and keeps them alive.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>
#include <mutex>
#include <tuple>
#include <utility>

#include "kernels/cpu_moe/ceilings.h"
#include "kernels/cpu_moe/cpu.h"
#include "kernels/cpu_moe/direct_call.h"
#include "kernels/cpu_moe/forward.h"

namespace moekit::cpu_moe {
namespace {

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

template <typename T = void>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

// x, out, dtype, tokens, top_k, ids, ids_are_64_bit, weights, weight_type, accumulate, max_len.
using Arguments =
    std::tuple<uintptr_t, uintptr_t, int, int64_t, int, uintptr_t, bool, uintptr_t, int, bool, int>;

Call make_call(const Arguments& arguments, const Tiling& tiling) {
  const auto [x, out, dtype, tokens, top_k, ids, wide, weights, weight_type, accumulate, max_len] =
      arguments;
  const Routing routing{tokens, top_k, at(ids), wide, at(weights), Dtype(weight_type)};
  return {at(x), at(out), Dtype(dtype), routing, accumulate, max_len, tiling};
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

// Returns a function of (x, ids, weights, out, accumulate) that runs the layer and returns true, or
// does nothing and returns false.
py::cpp_function direct_call(std::shared_ptr<const Layer> layer, py::handle tensor_type,
                             int max_len, const Tiling& tiling) {
  return [=, reader = TensorReader(tensor_type.ptr())](
             py::handle x, py::handle ids, py::handle weights, py::handle out, bool accumulate) {
    Call call{nullptr, nullptr, {}, {}, accumulate, max_len, tiling};
    if (!reader.bind(call, layer->spec.hidden, x.ptr(), ids.ptr(), weights.ptr(), out.ptr())) {
      return false;
    }
    py::gil_scoped_release released;
    forward(*layer, call);
    return true;
  };
}

void bind_machine(py::module_& m) {
  m.def("paths", [] {
    std::vector<std::pair<std::string, std::string>> rows;
    for (const Path& path : paths()) rows.emplace_back(path.name, path.obstacle);
    return rows;
  });
  m.def("has_avx512", [] { return lacks_avx512().empty(); });

  py::class_<Pool, std::shared_ptr<Pool>>(m, "Pool")
      .def(py::init([](const std::vector<std::pair<int, std::vector<int>>>& placements,
                       const std::vector<int>& nodes) {
        std::vector<Seat> seats;
        for (const auto& [node, cpus] : placements) seats.push_back({node, cpus});
        return std::make_shared<Pool>(seats, nodes);
      }))
      .def("address",
           [](Pool& pool) { return reinterpret_cast<uintptr_t>(static_cast<ThreadPool*>(&pool)); })
      .def("scratch_bytes", &Pool::scratch_bytes, WithoutGil());

  py::class_<ReadProbe>(m, "ReadProbe")
      .def(py::init([](std::shared_ptr<Pool> pool, size_t bytes) {
        py::gil_scoped_release released;
        return std::make_unique<ReadProbe>(pool, bytes);
      }))
      .def("read", &ReadProbe::read, WithoutGil())
      .def("bytes", &ReadProbe::bytes);
  m.attr("READ_VARIANTS") = kReadVariants;
  m.def(
      "peak_ops",
      [](Pool& pool, const std::string& isa, int format) {
        return peak_ops(pool, find_path(isa), Format(format));
      },
      WithoutGil());
}

std::shared_ptr<Layer> make_layer(int format, int experts, int hidden, int intermediate,
                                  int activation, const std::array<int, 16>& table, int scale_type,
                                  const std::string& isa, std::shared_ptr<Pool> pool,
                                  uintptr_t gate_up, uintptr_t down) {
  LayerSpec spec{Format(format), experts, hidden, intermediate, Activation(activation), {}};
  for (int i = 0; i < 16; ++i) spec.code.levels[i] = table[i] + kGroup4Zero;
  spec.code.scale_type = Dtype(scale_type);
  return std::make_shared<Layer>(spec, find_path(isa), pool, at<uint8_t>(gate_up),
                                 at<uint8_t>(down));
}

void pack_floats(Layer& layer, int expert,
                 const std::array<std::tuple<uintptr_t, int, int64_t>, 3>& sources) {
  auto matrix = [&](int i) {
    const auto [data, dtype, stride] = sources[i];
    return FloatMatrix{at(data), Dtype(dtype), stride};
  };
  layer.pack(expert, matrix(0), matrix(1), matrix(2));
}

void pack_groups(Layer& layer, int expert,
                 const std::array<std::pair<uintptr_t, uintptr_t>, 3>& sources) {
  auto matrix = [&](int i) {
    return Group4Matrix{at<uint8_t>(sources[i].first), at<uint16_t>(sources[i].second)};
  };
  layer.pack(expert, matrix(0), matrix(1), matrix(2));
}

// Each node's range of gate and up strips and the address of their memory, for tests.
auto placement(const Layer& layer) {
  std::vector<std::tuple<int, int, uintptr_t>> rows;
  for (const Matrix::Slice& slice : layer.gate_up.slices()) {
    rows.emplace_back(slice.begin, slice.end, reinterpret_cast<uintptr_t>(slice.data));
  }
  return rows;
}

void bind_layer(py::module_& m) {
  m.attr("MAX_SIDE") = kMaxDepth;
  m.def("expert_bytes", [](int format, int hidden, int intermediate) {
    return std::pair(gate_up_bytes(Format(format), hidden, intermediate),
                     down_bytes(Format(format), hidden, intermediate));
  });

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
      .def("nbytes", &Layer::nbytes)
      .def("placement", &placement)
      .def("direct_call", &direct_call)
      .def("resolve", [](const Layer& layer, Tiling tiling) { return resolve(tiling, layer); })
      .def("pack_floats", &pack_floats, WithoutGil())
      .def("pack_groups", &pack_groups, WithoutGil())
      .def("set_biases",
           [](Layer& layer, uintptr_t gate, uintptr_t up, uintptr_t down) {
             layer.set_biases(at<float>(gate), at<float>(up), at<float>(down));
           })
      .def(
          "unpack",
          [](const Layer& layer, int expert, uintptr_t gate, uintptr_t up, uintptr_t down) {
            layer.unpack(expert, at<float>(gate), at<float>(up), at<float>(down));
          },
          WithoutGil())
      .def(
          "export_expert",
          [](const Layer& layer, int expert, uintptr_t gate_up, uintptr_t down) {
            layer.export_expert(expert, at<uint8_t>(gate_up), at<uint8_t>(down));
          },
          WithoutGil())
      .def(
          "import_expert",
          [](Layer& layer, int expert, uintptr_t gate_up, uintptr_t down) {
            layer.import_expert(expert, at<uint8_t>(gate_up), at<uint8_t>(down));
          },
          WithoutGil())
      .def(
          "forward",
          [](const Layer& layer, const Arguments& arguments, const Tiling& tiling) {
            forward(layer, make_call(arguments, tiling));
          },
          WithoutGil());
}

}  // namespace

PYBIND11_MODULE(_native, m) {
  bind_machine(m);
  bind_layer(m);
}

}  // namespace moekit::cpu_moe
