// The constants of the int8 and int4 formats. Stored weights depend on every one of them.
//
// Weights and activations are both rotated along the reduced axis, which leaves their product
// unchanged and spreads outliers, so that one scale serves a whole row. A padded row is cut into
// runs, each the largest power of two that fits, at most kMaxRotation. Element i of a run is
// multiplied by kRotationSigns[i], and the run by the orthonormal Hadamard matrix.
#pragma once

#include <cstdint>

namespace moekit::cpu_moe {

constexpr int kMaxRotation = 512;

struct RotationSigns {
  alignas(64) float sign[kMaxRotation];
};
extern const RotationSigns kRotationSigns;

// The length of the next run, when `remaining` elements are left.
static constexpr int rotation_length(int remaining) {
  int length = kMaxRotation;
  while (length > remaining) length /= 2;
  return length;
}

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

}  // namespace moekit::cpu_moe
