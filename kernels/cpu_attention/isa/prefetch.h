// Spreads the prefetches for the next block evenly over the work on this one, so that memory never
// rests while a core computes.
#pragma once

#include "kernels/base/cpu/simd/vector.h"
#include "kernels/cpu_attention/tile.h"

namespace moekit::cpu_attention {
namespace {

constexpr int kLine = 64, kToL1 = 3, kToL2 = 2;
// Zen 3 reads fastest into L1. The servers with AVX-512 keep more misses in flight from L2.
constexpr int kLocality = kLanes == 16 ? kToL2 : kToL1;

class Prefetcher {
 public:
  // Is done after `steps` calls of step(). The block is read as `read_runs` parts at once.
  MOEKIT_INLINE Prefetcher(const Problem& p, const Block& block, int steps) {
    if (block.count == 0) return;
    const uint32_t turns = divide_up(block.stretch, kWays * kLine);
    burst_ = (turns + steps - 1) / steps;
    const uint64_t distance = uint64_t{turns} * kLine * kWays / p.read_runs;
    near_ = p.read_runs == 4 ? distance : kLine;
    far_ = p.read_runs == 2 ? distance : 2 * near_;
    pace_ = (distance << kFractionBits) / larger<uint64_t>(uint64_t{burst_} * steps, 1);
    position_ = reinterpret_cast<uintptr_t>(block.keys[0]) << kFractionBits;
  }

  MOEKIT_INLINE void step() {
    for (uint32_t i = 0; i < burst_; ++i, position_ += pace_) {
      MOEKIT_UNROLL
      for (int way = 0; way < kWays; ++way) {
        const uintptr_t address = (position_ >> kFractionBits) + way % 2 * near_ + way / 2 * far_;
        __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kLocality);
      }
    }
  }

 private:
  static constexpr int kWays = 4;
  // Fixed point: an uneven pace repeats a line, which costs less than a mispredicted branch.
  static constexpr int kFractionBits = 6;

  uintptr_t position_ = 0, pace_ = 0;
  // The offsets of a turn's second and third line.
  uintptr_t near_ = 0, far_ = 0;
  uint32_t burst_ = 0;
};

MOEKIT_INLINE void prefetch_row(const uint8_t* row, int bytes) {
  for (int i = 0; i < bytes; i += kLine) __builtin_prefetch(row + i, 0, kLocality);
}

void prefetch_block(const Problem& p, const Block& block) { Prefetcher(p, block, 1).step(); }

}  // namespace
}  // namespace moekit::cpu_attention
