#include "kernels/cpu_matmul/registry.h"

#include <map>

namespace moekit::cpu_matmul {
namespace {

std::vector<Path> make_paths() {
  const std::map<std::string, std::vector<void (*)(Microkernels&)>> installers = {
#if defined(__x86_64__)
      {"amx", {install_avx512_vnni, install_avx512_bf16, install_amx}},
      {"avx512_bf16", {install_avx512_vnni, install_avx512_bf16}},
      {"avx512_vnni", {install_avx512_vnni}},
      {"avx_vnni", {install_avx_vnni}},
      {"avx2", {install_avx2}},
#elif defined(__aarch64__)
      {"neon", {install_neon}},
#endif
      {"scalar", {install_scalar}},
  };
  std::vector<Path> all;
  for (const InstructionSet& isa : instruction_sets()) {
    all.push_back({isa, {}});
    if (!isa.obstacle.empty()) continue;
    for (auto install : installers.at(isa.name)) install(all.back().kernels);
  }
  return all;
}

}  // namespace

const std::vector<Path>& paths() {
  // Never destroyed, since a worker may outlive main().
  static const auto& all = *new std::vector<Path>(make_paths());
  return all;
}

const Path& find_path(const std::string& name) {
  return paths()[&find_isa(name) - instruction_sets().data()];
}

}  // namespace moekit::cpu_matmul
