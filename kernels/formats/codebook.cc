#include "kernels/formats/codebook.h"

#include <algorithm>

#include "kernels/formats/codebook_values.h"
#include "kernels/formats/layout.h"

namespace moekit {
namespace {

constexpr int level(int table, int code) { return kInt4Tables[table][code]; }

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

}  // namespace

constexpr RotationSigns kRotationSigns = make_signs();
constexpr TablePairs kInt4Levels = make_pairs(level);
constexpr TablePairs kInt4Thresholds = make_pairs(threshold);
constexpr TableErrors kInt4Errors = make_errors();

}  // namespace moekit
