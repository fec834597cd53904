// What this CPU can do. Every op takes its code path from this one list.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace moekit {

// The headers in simd/.
enum class Simd { kPortable, kNeon, kAvx2, kAvx512 };

struct InstructionSet {
  std::string name;
  Simd simd;
  // Why this machine cannot run it; empty if it can.
  std::string obstacle;
};

// Best first.
const std::vector<InstructionSet>& instruction_sets();

// The one of this name, or for an empty name the best. Throws std::invalid_argument if it is
// unknown or cannot run: an ISA asked for by name never falls back.
const InstructionSet& find_isa(const std::string& name);

// Skylake has AVX-512 but, lacking VNNI, runs the AVX2 path.
bool has_avx512();

// One core's data caches.
struct Caches {
  // In bytes.
  int64_t l1, l2;
  // The number of places that one token's weights are best read from at once: 1, 2 or 4. Above 1,
  // several tokens' weights are prefetched from four.
  int read_runs;
};
const Caches& caches();

}  // namespace moekit
