// The constants of the int8 and int4 formats. Stored weights depend on every one of them.
//
// Weights and activations are both rotated along the reduced axis, which leaves their product
// unchanged and spreads outliers, so that one scale serves a whole row. A padded row is a series of
// steps of 64. With H the orthonormal Hadamard transform and s[i] = kRotationSigns[i % kSigns]:
//
//   1. Element i is multiplied by s[i], and H mixes the 64 elements of each step.
//   2. In a window of the first 2^n steps, as many as fit, step j is multiplied by s[j], and H
//      mixes the steps.
//   3. If steps remain, the same is done to a window of the last 2^n, with j counted from its
//      start.
#pragma once

#include <cstdint>

namespace moekit {

constexpr unsigned kSigns = 512;

struct RotationSigns {
  alignas(64) float sign[kSigns];
};
extern const RotationSigns kRotationSigns;

static constexpr int window_steps(int steps) { return 1 << (31 - __builtin_clz(steps)); }

// Undoes the rotation of a padded row, and scales it. It shares no code with the kernels, so that
// it can be their check.
void unrotate(float* values, int depth, float scale);

// int4 first rounds a row to int8 "fine steps", then codes those with a table.
constexpr int kFineStepsPerSigma = 30;
constexpr int kFineStepsPerLevel = 3;

// For each byte of choices, the two 16-entry tables that it names, side by side.
struct TablePairs {
  alignas(64) uint8_t pair[256][32];
};
// Levels are 6-bit, so that AVX2 can sum 32 products in 16 bits.
extern const TablePairs kInt4Levels;
// Entry i is the lowest fine value, plus kInt8Zero, that is nearest to level i.
extern const TablePairs kInt4Thresholds;

// The squared error of each fine value, plus kInt8Zero, under each table. 32 sum within 16 bits.
struct TableErrors {
  alignas(64) uint16_t error[256][16];
};
extern const TableErrors kInt4Errors;

}  // namespace moekit
