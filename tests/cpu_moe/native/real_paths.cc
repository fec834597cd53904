// The registry's paths, and its choice among them.
#include <cstdlib>
#include <fstream>
#include <map>

#include "tests/cpu_moe/native/paths.h"

namespace moekit::testing {

const std::vector<Path>& tested_paths() { return paths(); }

namespace {

std::string best_path_by_cpuinfo() {
  std::ifstream cpuinfo("/proc/cpuinfo");
  std::string flags;
  while (std::getline(cpuinfo, flags) && flags.find("flags") != 0 && flags.find("Features") != 0) {
  }
  const std::pair<std::string, std::string> best_first[] = {{"amx_int8", "amx"},
                                                            {"avx512_bf16", "avx512_bf16"},
                                                            {"avx512_vnni", "avx512_vnni"},
                                                            {"avx_vnni", "avx_vnni"},
                                                            {"avx2", "avx2"},
                                                            {"asimddp", "neon"}};
  for (const auto& [flag, path] : best_first) {
    if ((flags + " ").find(" " + flag + " ") != flags.npos) return path;
  }
  return "scalar";
}

TEST(the_best_path_is_chosen) {
  // Under qemu, /proc/cpuinfo describes the host.
  const std::map<std::string, std::string> emulated = {
      {"Nehalem", "scalar"}, {"Haswell", "avx2"}, {"cortex-a53", "scalar"}, {"max", "neon"}};
  const char* cpu = std::getenv("QEMU_CPU");
  if (paths().front().obstacle.find("refused") != std::string::npos)
    throw Skip(paths().front().obstacle);
  const std::string expected = cpu ? emulated.at(cpu) : best_path_by_cpuinfo();
  CHECK(find_path("").name == expected, find_path("").name, " instead of ", expected);
}

TEST(a_named_path_never_falls_back) {
  for (const Path& path : paths()) {
    if (path.obstacle.empty()) {
      CHECK(&find_path(path.name) == &path);
    } else {
      CHECK_THROWS(std::invalid_argument, path.obstacle, find_path(path.name));
    }
  }
  CHECK_THROWS(std::invalid_argument, "scalar", find_path("sse9"));
}

}  // namespace
}  // namespace moekit::testing
