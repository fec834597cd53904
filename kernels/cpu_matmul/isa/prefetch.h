// Prefetchers spread their requests evenly over the work on a strip, so that memory never rests
// while a core computes. A tile calls step() once a turn of its loop, and substep() for every two
// words, counting up to kSubsteps and round again.
#pragma once

#include "kernels/cpu_matmul/isa/lines.h"

namespace moekit::cpu_matmul {
namespace {

constexpr int kCacheLine = 64, kToL1 = 3, kToL2 = 2, kReadOnce = 0;
constexpr int kSubsteps = 4, kRoundWords = 2 * kSubsteps;

template <int kLocality>
MOEKIT_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kLocality);
}

// Brings the whole next strip into the L2 cache.
class Prefetcher {
 public:
  static constexpr bool kJumps = false;

  // Takes at most `steps` calls of step().
  Prefetcher(const Product& p, int64_t steps)
      : position_(reinterpret_cast<uintptr_t>(p.next.data) << kFractionBits) {
    const int64_t part = round_up(p.next.bytes, kWays * kCacheLine) / kWays;
    const int64_t ways_in_a_row = p.read_runs == 1 ? kWays : 1;
    gap_ = p.read_runs == 1 ? kCacheLine : part;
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

// For a strip that is read once: stays a little ahead of the reads, on into the next strip, and
// fills the L1 cache. The strip is read as kRuns equal parts, a turn from each. kLines must cover a
// part's bytes for each round of substeps.
template <int kLines, int kRuns>
class Follower {
 public:
  static constexpr bool kJumps = kRuns > 1;

  // `head` is what precedes the lines, and is read alongside them.
  Follower(const Product& p, int words, size_t head, size_t bytes)
      : strip_(reinterpret_cast<uintptr_t>(p.strip)),
        next_(reinterpret_cast<uintptr_t>(p.next.data ? p.next.data : p.strip)),
        part_(bytes / kRuns),
        next_part_(p.next.bytes / kRuns),
        pace_(divide_up(part_, words / kRoundWords)),
        position_(smaller(head + kLead, part_) - pace_),
        part_words_(words / kRuns) {}

  MOEKIT_INLINE void step() {}
  MOEKIT_INLINE void substep(int index) {
    if (index == 0) {
      position_ += pace_;
      const bool is_here = position_ + pace_ / 2 < part_;
      address_ = position_ + (is_here ? strip_ : next_ - part_);
      gap_ = is_here ? part_ : next_part_;
    }
    const int end = (index + 1) * kLines / kSubsteps;
    MOEKIT_UNROLL
    for (int i = index * kLines / kSubsteps; i < end; ++i) {
      MOEKIT_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        prefetch<kLocality>(address_ + run * gap_ + i * kCacheLine);
      }
    }
  }

  // The words from the end of one turn to the start of the next.
  MOEKIT_INLINE int jump(int turn_words) {
    return ++turns_ % kRuns ? part_words_ - turn_words : (1 - kRuns) * part_words_;
  }

 private:
  // The CPUs that read two runs at once gain if the weights do not push all else out of their L3.
  static constexpr int kLocality = kRuns == 2 ? kReadOnce : kToL1;
  static constexpr size_t kLead = kRuns == 1 ? 8192 : 640;

  uintptr_t strip_, next_, part_, next_part_, pace_, position_, address_ = 0, gap_ = 0;
  int part_words_;
  unsigned turns_ = 0;
};

}  // namespace
}  // namespace moekit::cpu_matmul
