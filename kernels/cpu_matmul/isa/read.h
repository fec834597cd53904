// Reads memory as fast as possible. No one pattern is best on every CPU, so there are several.
#pragma once

#include "kernels/cpu_matmul/isa/lines.h"

namespace moekit::cpu_matmul {
namespace {

// Reads kStreams parts side by side, prefetching kDistance bytes ahead with kLocality.
template <int kStreams, int kDistance, int kLocality>
uint32_t read_parts(Span span) {
  const size_t part = span.bytes / kStreams;
  U32 sums[kStreams] = {};
  for (size_t offset = 0; offset < part; offset += kLineBytes) {
    MOEKIT_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
      const uint8_t* line = span.data + stream * part + offset;
      U32 sum{};
      MOEKIT_UNROLL
      for (int i = 0; i < kLineBytes; i += kVectorBytes) {
        if (kDistance && i % 64 == 0) __builtin_prefetch(line + i + kDistance, 0, kLocality);
        sum += load<U32>(line + i);
      }
      sums[stream] += sum;
    }
  }
  U32 total{};
  for (const U32& sum : sums) total += sum;
  return sum_lanes(total)[0];
}

inline uint32_t read_span(Span span, int variant) {
  constexpr uint32_t (*kPatterns[kReadVariants])(Span) = {
      read_parts<1, 0, 0>, read_parts<1, 4096, 2>, read_parts<4, 0, 0>, read_parts<4, 2048, 2>,
      read_parts<8, 512, 3>};
  return kPatterns[variant](span);
}

}  // namespace
}  // namespace moekit::cpu_matmul
