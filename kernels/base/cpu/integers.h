// Rounding of sizes. Static, because files built for different ISAs must not share a copy.
#pragma once

#include <cstdint>

namespace moekit {

static constexpr int64_t divide_up(int64_t value, int64_t step) {
  return (value + step - 1) / step;
}

static constexpr int64_t round_up(int64_t value, int64_t step) {
  return divide_up(value, step) * step;
}

}  // namespace moekit
