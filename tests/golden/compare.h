// The rule of golden/compare.py for C++ tests, on finite references.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "tests/tools/check.h"

namespace moekit::testing {

struct Tolerance {
  double row, element, floor;
};

inline double rms(const double* values, size_t count) {
  double squares = 0;
  for (size_t i = 0; i < count; ++i) squares += values[i] * values[i];
  return std::sqrt(squares / count);
}

// Describes the first row or element that is out of tolerance. Empty if there is none.
inline std::string inaccuracy(const std::vector<double>& actual,
                              const std::vector<double>& reference, size_t width,
                              Tolerance tolerance) {
  if (actual.size() != reference.size()) return "the sizes differ";
  const double least = tolerance.floor * rms(reference.data(), reference.size());
  std::vector<double> errors(width);
  for (size_t first = 0; first < actual.size(); first += width) {
    const double size = std::max(rms(&reference[first], width), least);
    for (size_t i = first; i < first + width; ++i) {
      const double error = errors[i - first] = std::abs(actual[i] - reference[i]);
      if (error <= tolerance.element * (std::abs(reference[i]) + size)) continue;
      return text("at [", first / width, ", ", i - first, "]: got ", actual[i], ", expected ",
                  reference[i]);
    }
    const double error = rms(errors.data(), width);
    if (error > tolerance.row * size)
      return text("row ", first / width, " has error ", error / size);
  }
  return "";
}

}  // namespace moekit::testing
