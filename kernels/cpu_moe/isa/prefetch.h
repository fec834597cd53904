// Prefetchers spread their requests evenly over the work on a strip, so that memory never rests
// while a core computes. A tile calls step() once a turn of its loop, and substep() for every two
// words, counting up to kSubsteps and round again.
#pragma once

#include "kernels/cpu_moe/isa/vector.h"

namespace moekit::cpu_moe {
namespace {

constexpr int kCacheLine = 64, kToL1 = 3, kToL2 = 2;
constexpr int kSubsteps = 4;

template <int kLocality>
MOEKIT_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kLocality);
}

// Brings the whole next strip into the L2 cache.
class Prefetcher {
 public:
  // Takes at most `steps` calls of step().
  Prefetcher(const Product& p, int64_t steps)
      : position_(reinterpret_cast<uintptr_t>(p.next.data) << kFractionBits) {
    const int64_t part = round_up(p.next.bytes, kWays * kCacheLine) / kWays;
    const int64_t ways_in_a_row = p.prefetch_in_order ? kWays : 1;
    gap_ = p.prefetch_in_order ? kCacheLine : part;
    steps = smaller(steps, part / kCacheLine);
    burst_ = steps ? divide_up(part, steps * kCacheLine) : 0;
    pace_ = steps ? divide_up(part << kFractionBits, steps * burst_) * ways_in_a_row : 0;
    end_ = position_ + (part * ways_in_a_row << kFractionBits);
  }

  MOEKIT_INLINE void step() {
    if (position_ >= end_) return;
    for (int i = burst_; i > 0; --i, position_ += pace_) {
      MOEKIT_UNROLL
      for (int way = 0; way < kWays; ++way) {
        prefetch<kToL2>((position_ >> kFractionBits) + way * gap_);
      }
    }
  }
  MOEKIT_INLINE void substep(int) {}

 private:
  static constexpr int kWays = 4;
  // Fixed point: an uneven pace repeats a line, which costs less than a mispredicted branch.
  static constexpr int kFractionBits = 6;

  uintptr_t position_, end_;
  int64_t burst_, gap_, pace_;
};

// For a strip that is read once, in order: stays a little ahead of the reads, on into the next
// strip, and fills the L1 cache. kLines must cover the strip's bytes for each round of substeps.
template <int kLines>
class Follower {
 public:
  // `head` is what precedes the lines, and is read alongside them.
  Follower(const Product& p, int64_t rounds, size_t head, size_t bytes)
      : pace_(divide_up(bytes, rounds)),
        position_(reinterpret_cast<uintptr_t>(p.strip) + smaller(head + kLead, bytes) - pace_),
        end_(reinterpret_cast<uintptr_t>(p.strip) + bytes),
        to_next_(reinterpret_cast<uintptr_t>(p.next.data ? p.next.data : p.strip) - end_) {}

  MOEKIT_INLINE void step() {}
  MOEKIT_INLINE void substep(int index) {
    if (index == 0) {
      position_ += pace_;
      address_ = position_ + pace_ / 2 < end_ ? position_ : position_ + to_next_;
    }
    const int end = (index + 1) * kLines / kSubsteps;
    MOEKIT_UNROLL
    for (int i = index * kLines / kSubsteps; i < end; ++i) {
      prefetch<kToL1>(address_ + i * kCacheLine);
    }
  }

 private:
  static constexpr size_t kLead = 8192;

  uintptr_t pace_, position_, end_, to_next_, address_ = 0;
};

}  // namespace
}  // namespace moekit::cpu_moe
