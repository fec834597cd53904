// Working memory, which an op's caller owns. Its content is stale when an op starts.
#pragma once

#include <algorithm>
#include <utility>

#include "kernels/base/cpu/integers.h"

namespace moekit {

// Hands out offsets into one allocation, each on a pair of cache lines of its own.
struct Offsets {
  size_t size = 0;
  size_t take(size_t bytes) { return std::exchange(size, size + round_up(bytes, 128)); }
};

// One thread's view: a part that only it uses, and a part that all threads of the job share.
struct Scratch {
  uint8_t *own, *shared;
};

struct ScratchSize {
  size_t own = 0, shared = 0;

  // Makes room for another op, which runs before or after.
  void cover(ScratchSize other) {
    *this = {std::max(own, other.own), std::max(shared, other.shared)};
  }
  size_t bytes(int threads) const { return round_up(shared, 4096) + round_up(own, 4096) * threads; }
  Scratch of_thread(uint8_t* memory, int thread) const { return {memory + bytes(thread), memory}; }
};

template <typename T = float>
T* at(uint8_t* memory, size_t offset) {
  return reinterpret_cast<T*>(memory + offset);
}

}  // namespace moekit
