// Quantising, dequantising and reducing, as one pass over memory.
//
// A packet holds `width` values, padded with zeros to whole blocks of 128:
//
//   | 128 codes | 128 codes | ... | 4 scale bytes | 4 scale bytes | ... | padding to `pitch` |
//
// A block's scale bytes are one float32, or in MX formats four e8m0 exponents.
#pragma once

#include <cstdint>

#include "kernels/formats/dtype.h"

namespace moekit {
class Pool;
struct InstructionSet;
}  // namespace moekit

namespace moekit::collectives {

constexpr int kBlock = 128;
constexpr int kMxGroup = 32;
constexpr int kScaleBytes = 4;

// wire_formats.py has the same numbers.
enum class Code { kInt8, kE4m3, kE5m2 };
enum class Op { kSum, kMax, kMin };

// For each of `rows` rows, either quantises the sum of `x`, `residual` (optional) and `sources`
// packets into `target`, or, if `target` is null, reduces the packets into `out`.
struct Job {
  Code code;
  bool mx;
  int64_t rows;
  int64_t width;
  int64_t count;  // Values in `x`, `residual` and `out`; the last rows may be short or empty.
  int64_t pitch;  // Bytes from one packet to the next.
  const void* x;
  float* residual;        // Receives what quantising lost.
  const uint8_t* source;  // Row r reads packets r to r + sources - 1.
  int sources;
  int skip;  // The source to leave out or, with no sources, the row. -1 for none.
  Op op;
  float factor;  // Multiplies what goes to `out`.
  void* out;
  Dtype dense;  // The type of `x` or `out`.
  uint8_t* target;
};

// Each does blocks [first, last) of the job, counted through all rows.
void run_portable(const Job& job, int64_t first, int64_t last);
void run_avx2(const Job& job, int64_t first, int64_t last);
void run_avx512(const Job& job, int64_t first, int64_t last);

struct Kernel {
  const char* name;
  void (*run)(const Job& job, int64_t first, int64_t last);
};
Kernel kernel_for(const InstructionSet& isa);

// Uses up to `threads` of the pool's threads. The pool may be null.
void run(const Job& job, const InstructionSet& isa, Pool* pool, int threads);

}  // namespace moekit::collectives
