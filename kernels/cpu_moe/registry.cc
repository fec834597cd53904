#include "kernels/cpu_moe/registry.h"

#include <stdexcept>

#include "kernels/cpu_moe/cpu.h"

namespace moekit::cpu_moe {
namespace {

#if defined(__x86_64__)
#define MOEKIT_ON_X86(...) {__VA_ARGS__}
#else
#define MOEKIT_ON_X86(...) \
  {                        \
  }
#endif

#if defined(__aarch64__)
#define MOEKIT_ON_ARM(...) {__VA_ARGS__}
#else
#define MOEKIT_ON_ARM(...) \
  {                        \
  }
#endif

Path make_path(const char* name, const std::string& obstacle,
               std::initializer_list<void (*)(Microkernels&)> installers) {
  Path path{name, obstacle, {}};
  if (obstacle.empty()) {
    for (auto install : installers) install(path.kernels);
  }
  return path;
}

}  // namespace

const std::vector<Path>& paths() {
  // Never destroyed, since a worker may outlive main().
  static const auto& all = *new std::vector<Path>{
      make_path("amx", lacks_amx(),
                MOEKIT_ON_X86(install_avx512_vnni, install_avx512_bf16, install_amx)),
      make_path("avx512_bf16", lacks_avx512_bf16(),
                MOEKIT_ON_X86(install_avx512_vnni, install_avx512_bf16)),
      make_path("avx512_vnni", lacks_avx512_vnni(), MOEKIT_ON_X86(install_avx512_vnni)),
      make_path("avx_vnni", lacks_avx_vnni(), MOEKIT_ON_X86(install_avx2, install_avx_vnni)),
      make_path("avx2", lacks_avx2(), MOEKIT_ON_X86(install_avx2)),
      make_path("neon", lacks_neon_dotprod(), MOEKIT_ON_ARM(install_neon)),
      make_path("scalar", "", {install_scalar}),
  };
  return all;
}

const Path& find_path(const std::string& name) {
  std::string names;
  for (const Path& path : paths()) {
    if (path.obstacle.empty() && (name.empty() || path.name == name)) return path;
    if (path.name == name) {
      throw std::invalid_argument("isa '" + name + "' cannot run here: " + path.obstacle);
    }
    names += (names.empty() ? "" : ", ") + path.name;
  }
  throw std::invalid_argument("isa must be one of " + names + ", got '" + name + "'");
}

}  // namespace moekit::cpu_moe
