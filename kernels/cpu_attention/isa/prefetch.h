// Spreads the prefetches for the next block evenly over the work on this one, so that memory never
// rests while a core computes.
#pragma once

#include "kernels/base/cpu/simd/vector.h"
#include "kernels/cpu_attention/tile.h"

namespace moekit::cpu_attention {
namespace {

class Prefetcher {
 public:
  // Is done after `steps` calls of step().
  MOEKIT_INLINE Prefetcher(const Problem& p, const Block& block, int steps) : block_(block) {
    const int size = size_of(p.cache_type);
    row_bytes_ = larger(p.key_dim * size, p.value_offset + p.value_dim * size);
    has_tail_ = p.tail_dim > 0;
    rows_ = padded(block.count);
    jump_ = rows_ / p.read_runs;
    const int64_t pieces = rows_ * divide_up(row_bytes_, kPiece);
    pace_ = divide_up(pieces * kOne, larger(steps, 1));
  }

  MOEKIT_INLINE void step() {
    for (due_ += pace_; due_ >= kOne && done_ < rows_; due_ -= kOne) {
      fetch(block_.keys[row_], offset_);
      if ((offset_ += kPiece) < row_bytes_) continue;
      if (has_tail_) fetch(block_.tails[row_], 0);
      offset_ = 0;
      ++done_;
      // Rows are taken from each of `read_runs` parts of the block in turn.
      if ((row_ += jump_) >= rows_) row_ -= rows_ - 1;
    }
  }

 private:
  static constexpr int kLine = 64, kPiece = 4 * kLine, kToL2 = 2;
  // One piece, in the fixed point of the pace.
  static constexpr int kOne = 256;

  static MOEKIT_INLINE void fetch(const uint8_t* row, int offset) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(row) + offset;
    MOEKIT_UNROLL
    for (int i = 0; i < kPiece; i += kLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(address + i), 0, kToL2);
    }
  }

  const Block& block_;
  int row_bytes_, rows_, jump_, pace_, due_ = 0, done_ = 0, row_ = 0, offset_ = 0;
  bool has_tail_;
};

void prefetch_block(const Problem& p, const Block& block) { Prefetcher(p, block, 1).step(); }

}  // namespace
}  // namespace moekit::cpu_attention
