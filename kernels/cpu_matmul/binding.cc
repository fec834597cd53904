#include "kernels/cpu_matmul/binding.h"

#include "kernels/cpu_matmul/ceilings.h"
#include "kernels/cpu_matmul/feedback.h"
#include "kernels/cpu_matmul/linear.h"
#include "kernels/formats/codebook.h"

namespace moekit::cpu_matmul {
namespace {

using Addresses = std::vector<uintptr_t>;

void run_linear(Pool& pool, const Path& path, const Linear& linear, FloatSource source, int tokens,
                uintptr_t out) {
  const FloatMatrix x = matrix_at(source);
  const ScratchSize size = scratch_for(path, linear, tokens);
  Pool::Lease lease(pool);
  uint8_t* memory = lease.scratch(size.bytes(pool.threads()));
  lease.run_team([&](Team& team) {
    multiply(
        team, size.of_thread(memory, team.thread), path, {{linear, at(out), linear.rows, x.dtype}},
        [&](int token, float*) { return x.row(token); }, tokens);
  });
}

void bind_matrix(py::module_& m) {
  m.attr("MAX_SIDE") = kMaxDepth;
  m.def("packed_bytes", [](int format, int rows, int columns, int parts) {
    return MatrixSpec{Format(format), rows, columns, parts}.expert_bytes();
  });
  py::class_<Matrix, std::shared_ptr<Matrix>>(m, "Matrix")
      .def(py::init([](int format, int rows, int columns, const std::string& isa,
                       std::shared_ptr<Pool> pool) {
        return std::make_shared<Matrix>(MatrixSpec{Format(format), rows, columns}, find_path(isa),
                                        pool);
      }))
      .def("nbytes", &Matrix::nbytes)
      .def(
          "pack",
          [](Matrix& matrix, FloatSource source) {
            const FloatMatrix weights = matrix_at(source);
            return matrix.pack(0, &weights) < 0;
          },
          WithoutGil())
      .def(
          "unpack",
          [](const Matrix& matrix, int expert, const Addresses& parts) {
            float* const targets[] = {at<float>(parts.front()), at<float>(parts.back())};
            matrix.unpack(expert, targets);
          },
          WithoutGil())
      .def("set_bias",
           [](Matrix& matrix, const Addresses& parts) {
             const float* const sources[] = {at<float>(parts.front()), at<float>(parts.back())};
             matrix.set_bias(sources);
           })
      .def(
          "export_expert",
          [](const Matrix& matrix, int expert, uintptr_t target) {
            matrix.export_expert(expert, at<uint8_t>(target));
          },
          WithoutGil())
      .def(
          "import_expert",
          [](Matrix& matrix, int expert, uintptr_t source) {
            matrix.import_expert(expert, at<uint8_t>(source));
          },
          WithoutGil())
      .def(
          "multiply",
          [](const Matrix& matrix, FloatSource x, int tokens, uintptr_t out) {
            run_linear(*matrix.pool, matrix.path, {&matrix, {}, matrix.rows, matrix.columns}, x,
                       tokens, out);
          },
          WithoutGil())
      // Each node's range of strips and the address of their memory.
      .def("placement", [](const Matrix& matrix) {
        std::vector<std::tuple<int, int, uintptr_t>> rows;
        for (const Matrix::Slice& slice : matrix.slices()) {
          rows.emplace_back(slice.begin, slice.end, reinterpret_cast<uintptr_t>(slice.data));
        }
        return rows;
      });
  m.def(
      "multiply_plain",
      [](Pool& pool, const std::string& isa, FloatSource weights, int rows, int columns,
         FloatSource x, int tokens, uintptr_t out) {
        run_linear(pool, find_path(isa), {nullptr, matrix_at(weights), rows, columns}, x, tokens,
                   out);
      },
      WithoutGil());
}

void bind_feedback(py::module_& m) {
  m.attr("ROTATION_SIGNS") = std::vector<float>(kRotationSigns.sign, kRotationSigns.sign + kSigns);
  std::string tables;
  for (int i = 0; i < 16; ++i) tables.append(kInt4Levels.pair[i], kInt4Levels.pair[i] + 16);
  m.attr("INT4_TABLES") = py::bytes(tables);
  m.def(
      "round_with_feedback",
      [](Pool& pool, int rows, int depth, int first_column, uintptr_t values, uintptr_t carried,
         uintptr_t shares, uintptr_t steps, uintptr_t costs, uintptr_t strips) {
        round_with_feedback(pool,
                            {rows, depth, first_column, at<float>(values), at<float>(carried),
                             at<float>(shares), at<float>(steps), at<float>(costs)},
                            at<uint8_t>(strips));
      },
      WithoutGil());
}

}  // namespace

void bind(py::module_ m) {
  bind_matrix(m);
  bind_feedback(m);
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

}  // namespace moekit::cpu_matmul
