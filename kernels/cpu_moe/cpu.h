// What this CPU can do. Each `lacks_` function returns why not, or an empty string.
#pragma once

#include <cstdint>
#include <string>

namespace moekit::cpu_moe {

std::string lacks_avx2();
std::string lacks_avx_vnni();
std::string lacks_avx512();
std::string lacks_avx512_vnni();
std::string lacks_avx512_bf16();
// Also asks the kernel to let this process use the tiles.
std::string lacks_amx();
std::string lacks_neon_dotprod();

// One core's data caches.
struct Caches {
  // In bytes.
  int64_t l1, l2;
  // AMD's cores read fastest in one run, and Intel's from several pages at once.
  bool prefer_one_run;
};
const Caches& caches();

}  // namespace moekit::cpu_moe
