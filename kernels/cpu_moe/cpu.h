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
  // The number of places that one token's weights are best read from at once: 1, 2 or 4. Above 1,
  // several tokens' weights are prefetched from four.
  int read_runs;
};
const Caches& caches();

}  // namespace moekit::cpu_moe
