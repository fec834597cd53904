#include "kernels/formats/codebook.h"

#include <algorithm>

#include "kernels/formats/layout.h"

namespace moekit {
namespace {

// From tools/train_int4_tables.py.
constexpr uint8_t kTables[16][16] = {
    {12, 16, 19, 22, 24, 27, 29, 31, 33, 36, 38, 41, 44, 47, 50, 54},
    {5, 12, 16, 19, 23, 26, 28, 31, 34, 36, 39, 42, 45, 49, 53, 63},
    {0, 7, 12, 16, 20, 23, 26, 28, 31, 33, 36, 39, 43, 46, 50, 57},
    {8, 14, 18, 21, 24, 26, 29, 31, 34, 36, 38, 41, 44, 47, 51, 55},
    {11, 15, 18, 21, 24, 27, 29, 32, 34, 36, 39, 42, 45, 48, 52, 57},
    {10, 14, 17, 20, 23, 26, 28, 30, 32, 35, 37, 40, 43, 46, 49, 54},
    {7, 14, 18, 21, 24, 27, 29, 32, 34, 37, 39, 42, 45, 49, 54, 60},
    {13, 17, 20, 23, 25, 28, 30, 32, 34, 36, 39, 41, 44, 47, 50, 55},
    {0, 10, 14, 18, 21, 24, 27, 30, 32, 35, 38, 41, 45, 49, 54, 63},
    {8, 13, 17, 21, 24, 27, 30, 33, 35, 37, 40, 43, 46, 50, 57, 63},
    {2, 9, 15, 19, 22, 25, 28, 30, 33, 35, 38, 41, 44, 48, 52, 60},
    {5, 13, 17, 20, 23, 26, 28, 31, 33, 36, 38, 41, 44, 47, 52, 57},
    {4, 10, 15, 19, 22, 25, 27, 30, 32, 34, 37, 40, 43, 46, 50, 55},
    {7, 12, 16, 19, 22, 25, 27, 30, 32, 34, 36, 39, 42, 45, 48, 52},
    {11, 16, 19, 22, 25, 28, 30, 33, 35, 37, 39, 41, 44, 47, 51, 59},
    {11, 15, 18, 21, 24, 26, 29, 31, 33, 35, 38, 40, 43, 46, 49, 52},
};

constexpr int level(int table, int code) { return kTables[table][code]; }

constexpr int fine_value(int table, int code) {
  return (level(table, code) - kInt4Zero) * kFineStepsPerLevel + kInt8Zero;
}

// A tie goes away from zero, so that neither sign is favoured.
constexpr int threshold(int table, int code) {
  if (code == 0) return 0;
  const int twice = fine_value(table, code - 1) + fine_value(table, code);
  return twice >= 2 * kInt8Zero ? (twice + 1) / 2 : twice / 2 + 1;
}

constexpr TablePairs make_pairs(int (*entry)(int table, int code)) {
  TablePairs pairs{};
  for (int choices = 0; choices < 256; ++choices) {
    for (int code = 0; code < 16; ++code) {
      pairs.pair[choices][code] = entry(choices % 16, code);
      pairs.pair[choices][16 + code] = entry(choices / 16, code);
    }
  }
  return pairs;
}

constexpr TableErrors make_errors() {
  TableErrors errors{};
  for (int table = 0; table < 16; ++table) {
    for (int value = 0, code = 0; value < 256; ++value) {
      if (code < 15 && value >= threshold(table, code + 1)) ++code;
      const int miss = value - fine_value(table, code);
      errors.error[value][table] = std::min(miss * miss, UINT16_MAX / 32);
    }
  }
  return errors;
}

// Without the signs, a constant row would become a single spike.
constexpr RotationSigns make_signs() {
  RotationSigns signs{};
  uint64_t state = 1;
  for (float& sign : signs.sign) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    sign = state >> 63 ? -1.0f : 1.0f;
  }
  return signs;
}

}  // namespace

constexpr RotationSigns kRotationSigns = make_signs();
constexpr TablePairs kInt4Levels = make_pairs(level);
constexpr TablePairs kInt4Thresholds = make_pairs(threshold);
constexpr TableErrors kInt4Errors = make_errors();

}  // namespace moekit
