// Spreads the prefetch of the next strip evenly over the work on this one, so that memory never
// rests while a core computes.
#pragma once

#include "kernels/cpu_moe/isa/vector.h"

namespace moekit::cpu_moe {
namespace {

#ifndef PF_STREAMS
#define PF_STREAMS 4
#endif
#ifndef PF_HINT
#define PF_HINT 2
#endif

class Prefetcher {
 public:
  // Covers `span` in `steps` calls of step().
  Prefetcher(Span span, int64_t steps)
      : position_(reinterpret_cast<uintptr_t>(span.data) << kFractionBits),
        part_(round_up(span.bytes, kStreams * kCacheLine) / kStreams),
        burst_(divide_up(part_, steps * kCacheLine)),
        pace_(burst_ ? divide_up(part_ << kFractionBits, steps * burst_) : 0) {}

  MOEKIT_INLINE void step() {
    for (int i = burst_; i > 0; --i, position_ += pace_) {
      const uintptr_t address = position_ >> kFractionBits;
      MOEKIT_UNROLL
      for (int stream = 0; stream < kStreams; ++stream) {
        __builtin_prefetch(reinterpret_cast<const void*>(address + stream * part_), 0, PF_HINT);
      }
    }
  }

 private:
  // Hardware prefetchers follow each page on its own, so several at once keep more in flight.
  static constexpr int kStreams = PF_STREAMS;
  static constexpr int kCacheLine = 64;
  // Fixed point: a slow pace repeats a line, which costs less than a mispredicted branch.
  static constexpr int kFractionBits = 6;

  uintptr_t position_;
  int64_t part_;
  int burst_;
  int64_t pace_;
};

}  // namespace
}  // namespace moekit::cpu_moe
