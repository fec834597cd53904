// The paths beyond AVX2, compiled against x86_model.h.
#include "kernels/base/cpu/isa.h"
#include "tests/cpu_moe/native/dot_model.h"
#include "tests/cpu_moe/native/paths.h"
#include "tests/cpu_moe/native/problem.h"

namespace moekit::cpu_matmul {

// The build renames each file's installer.
void modelled_amx(Microkernels&);
void modelled_avx512_bf16(Microkernels&);
void modelled_avx512_vnni(Microkernels&);
void modelled_avx_vnni(Microkernels&);

}  // namespace moekit::cpu_matmul

namespace moekit::testing {
namespace {

Path modelled(const char* name, std::initializer_list<void (*)(Microkernels&)> installers) {
  Path path{{name, Simd::kAvx2, ""}, {}};
  for (const Path& real : paths()) {
    if (real.name == "avx2") path.obstacle = real.obstacle;
  }
  if (path.obstacle.empty()) {
    for (auto install : installers) install(path.kernels);
  }
  return path;
}

}  // namespace

const std::vector<Path>& tested_paths() {
  static const std::vector<Path> all = {
      modelled("amx", {modelled_avx512_vnni, modelled_avx512_bf16, modelled_amx}),
      modelled("avx512_bf16", {modelled_avx512_vnni, modelled_avx512_bf16}),
      modelled("avx512_vnni", {modelled_avx512_vnni}),
      modelled("avx_vnni", {modelled_avx_vnni}),
  };
  return all;
}

namespace {

TEST(every_path_beyond_avx2_is_modelled) {
  for (size_t i = 0; paths()[i].name != "avx2"; ++i) {
    CHECK(i < tested_paths().size() && tested_paths()[i].name == paths()[i].name, paths()[i].name);
  }
}

TEST_EACH_PATH(tiles_are_released_after_a_call) {
  const Problem problem = random_problem(Format::kInt8, {40, 1, 1, 64, 64}, 0);
  run(*build(problem, path, std::make_shared<Pool>(1)), problem);
  CHECK(!model::tiles_in_use());
}

}  // namespace
}  // namespace moekit::testing
