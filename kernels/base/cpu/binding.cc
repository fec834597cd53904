#include "kernels/base/cpu/binding.h"

#include "kernels/base/cpu/isa.h"
#include "kernels/base/cpu/pool.h"

namespace moekit::base {

void bind(py::module_ m) {
  py::class_<InstructionSet>(m, "InstructionSet")
      .def_readonly("name", &InstructionSet::name)
      .def_readonly("obstacle", &InstructionSet::obstacle);
  m.def("instruction_sets", &instruction_sets, py::return_value_policy::reference);
  m.def("find_isa", &find_isa, py::return_value_policy::reference);
  m.def("has_avx512", &has_avx512);

  py::class_<Pool, std::shared_ptr<Pool>>(m, "Pool")
      .def(py::init([](const std::vector<std::pair<int, std::vector<int>>>& threads,
                       const std::vector<int>& nodes) {
        std::vector<Placement> placements;
        for (const auto& [node, cpus] : threads) placements.push_back({node, cpus});
        return std::make_shared<Pool>(placements, nodes);
      }))
      .def("address", [](Pool& pool) { return reinterpret_cast<uintptr_t>(&pool); })
      .def("scratch_bytes", &Pool::scratch_bytes, WithoutGil());
}

}  // namespace moekit::base
