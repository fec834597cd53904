#include "kernels/base/cpu/isa.h"

#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <cerrno>
#include <cstring>
#include <stdexcept>

namespace moekit {
namespace {

std::string first_reason(std::initializer_list<std::string> reasons) {
  for (const std::string& reason : reasons) {
    if (!reason.empty()) return reason;
  }
  return "";
}

int64_t cache_size(int name, int64_t fallback) {
  const long size = sysconf(name);
  return size > 0 ? size : fallback;
}

// Measured on Emerald Rapids, Zen 3 and Zen 5.
int best_read_runs() {
#if defined(__x86_64__)
  constexpr unsigned kZen5Family = 26;
  unsigned version = 0, unused;
  __get_cpuid(1, &version, &unused, &unused, &unused);
  const unsigned family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
  return __builtin_cpu_is("intel") ? 4 : family < kZen5Family ? 2 : 1;
#else
  return 1;
#endif
}

// The builtin also checks that the operating system saves the feature's registers.
#if defined(__x86_64__)
#define MOEKIT_LACKS(feature) (__builtin_cpu_supports(feature) ? "" : "this CPU lacks " feature)
#else
#define MOEKIT_LACKS(feature) "this is not an x86 CPU"
#endif

std::string lacks_avx2() {
  return first_reason({MOEKIT_LACKS("avx2"), MOEKIT_LACKS("fma"), MOEKIT_LACKS("f16c")});
}

std::string lacks_avx_vnni() { return first_reason({lacks_avx2(), MOEKIT_LACKS("avxvnni")}); }

std::string lacks_avx512() {
  return first_reason({lacks_avx2(), MOEKIT_LACKS("avx512f"), MOEKIT_LACKS("avx512bw"),
                       MOEKIT_LACKS("avx512vl"), MOEKIT_LACKS("avx512dq")});
}

std::string lacks_avx512_vnni() {
  return first_reason({lacks_avx512(), MOEKIT_LACKS("avx512vnni")});
}

std::string lacks_avx512_bf16() {
  return first_reason({lacks_avx512_vnni(), MOEKIT_LACKS("avx512bf16")});
}

// Also asks the kernel to let this process use the tiles.
std::string lacks_amx() {
  const std::string reason = first_reason({MOEKIT_LACKS("amx-tile"), MOEKIT_LACKS("amx-int8"),
                                           MOEKIT_LACKS("amx-bf16"), lacks_avx512_bf16()});
#if defined(__x86_64__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  if (reason.empty() && syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0) {
    return std::string("the kernel refused permission to use AMX: ") + std::strerror(errno);
  }
#endif
  return reason;
}

std::string lacks_neon_dotprod() {
#if defined(__aarch64__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? "" : "this CPU lacks dotprod";
#else
  return "this is not an Arm CPU";
#endif
}

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  // Never destroyed, since a worker may outlive main().
  static const auto& all = *new std::vector<InstructionSet>{
      {"amx", Simd::kAvx512, lacks_amx()},
      {"avx512_bf16", Simd::kAvx512, lacks_avx512_bf16()},
      {"avx512_vnni", Simd::kAvx512, lacks_avx512_vnni()},
      {"avx_vnni", Simd::kAvx2, lacks_avx_vnni()},
      {"avx2", Simd::kAvx2, lacks_avx2()},
      {"neon", Simd::kNeon, lacks_neon_dotprod()},
      {"scalar", Simd::kPortable, ""},
  };
  return all;
}

const InstructionSet& find_isa(const std::string& name) {
  for (const InstructionSet& isa : instruction_sets()) {
    if (isa.obstacle.empty() && (name.empty() || isa.name == name)) return isa;
    if (isa.name == name) {
      throw std::invalid_argument("isa '" + name + "' cannot run here: " + isa.obstacle);
    }
  }
  std::string names;
  for (const InstructionSet& isa : instruction_sets()) names += ", " + isa.name;
  throw std::invalid_argument("isa or MOEKIT_ISA must be one of " + names.substr(2) + ", got '" +
                              name + "'");
}

bool has_avx512() { return lacks_avx512().empty(); }

const Caches& caches() {
  static const Caches sizes = {cache_size(_SC_LEVEL1_DCACHE_SIZE, 32 << 10),
                               cache_size(_SC_LEVEL2_CACHE_SIZE, 1 << 20), best_read_runs()};
  return sizes;
}

}  // namespace moekit
