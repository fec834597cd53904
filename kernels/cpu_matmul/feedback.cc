#include "kernels/cpu_matmul/feedback.h"

#include <algorithm>
#include <cstring>

#include "kernels/formats/codebook.h"
#include "kernels/formats/layout.h"

namespace moekit::cpu_matmul {
namespace {

// A group shares a table. One vector holds a column of it.
constexpr int kGroupRows = 4, kGroupColumns = 8, kGroups = kStripRows / kGroupRows;
constexpr int kTables = 16;

using Floats = float __attribute__((vector_size(16), aligned(4), may_alias));
using Ints = int32_t __attribute__((vector_size(16)));
using Errors = uint16_t __attribute__((vector_size(16), may_alias));

// Midpoints between levels fall on half steps, so the half step that a value lies in decides it.
struct Nearest {
  static constexpr int kHalfSteps = 512;
  uint8_t code[kTables][kHalfSteps];
  float value[kTables][16];

  Nearest() {
    for (int table = 0; table < kTables; ++table) {
      float* levels = value[table];
      for (int i = 0; i < 16; ++i) {
        levels[i] = (kInt4Levels.pair[table][i] - kInt4Zero) * kFineStepsPerLevel;
      }
      for (int half = 0, i = 0; half < kHalfSteps; ++half) {
        if (i < 15 && half - 2 * kInt8Zero >= levels[i] + levels[i + 1]) ++i;
        code[table][half] = i;
      }
    }
  }
};

// The half steps from the lowest fine value. NaN gives 0, so no input can index outside a table.
Ints half_steps(Floats values) {
  Floats halves = 2 * (values + float{kInt8Zero});
  halves = halves > 0 ? halves : 0;
  halves = halves < Nearest::kHalfSteps - 2 ? halves : Nearest::kHalfSteps - 2;
  return __builtin_convertvector(halves, Ints);
}

// The table with the least squared error over a group, whose rows have these costs.
int choose_table(const Floats (*columns)[kGroups], int group, const float* costs) {
  Errors errors[kGroupRows][2] = {};
  for (int k = 0; k < kGroupColumns; ++k) {
    const Ints fine = (half_steps(columns[k][group]) + 1) >> 1;
#pragma GCC unroll 4
    for (int row = 0; row < kGroupRows; ++row) {
      const Errors* by_table = reinterpret_cast<const Errors*>(kInt4Errors.error[fine[row]]);
      errors[row][0] += by_table[0];
      errors[row][1] += by_table[1];
    }
  }
  uint16_t by_row[kGroupRows][kTables];
  std::memcpy(by_row, errors, sizeof by_row);
  float totals[kTables] = {};
  for (int row = 0; row < kGroupRows; ++row) {
    for (int table = 0; table < kTables; ++table) totals[table] += costs[row] * by_row[row][table];
  }
  return std::min_element(totals, totals + kTables) - totals;
}

void round_strip(const FeedbackBlock& block, const Nearest& nearest, int first_row,
                 uint8_t* strip) {
  for (int row = 0; row < kStripRows; ++row) {
    const float scale = block.steps[first_row + row] * kFineStepsPerLevel;
    std::memcpy(strip + row * sizeof scale, &scale, sizeof scale);
  }
  auto place = [&](int column) { return int64_t{column} * block.rows + first_row; };
  Floats errors[kDepthStep][kGroups];
  auto add_errors = [&](int begin, int end, int column, Floats* target) {
    Floats sums[kGroups];
    std::memcpy(sums, target, sizeof sums);
    for (int j = begin; j < end; ++j) {
      const float share = block.shares[j * kDepthStep + column];
#pragma GCC unroll 8
      for (int group = 0; group < kGroups; ++group) sums[group] += share * errors[j][group];
    }
    std::memcpy(target, sums, sizeof sums);
  };

  for (int first = 0; first < kDepthStep; first += kGroupColumns) {
    Floats targets[kGroupColumns][kGroups];
    for (int k = 0; k < kGroupColumns; ++k) {
      std::memcpy(errors[first + k], block.values + place(first + k), sizeof errors[0]);
      std::memcpy(targets[k], block.carried + place(first + k), sizeof targets[0]);
      for (int group = 0; group < kGroups; ++group) targets[k][group] += errors[first + k][group];
      add_errors(0, first, first + k, targets[k]);
    }

    // The choice sees the feedback of all earlier columns, but not the little within the group.
    const int line_index = (block.first_column + first) / kGroupColumns;
    int tables[kGroups];
    for (int group = 0; group < kGroups; ++group) {
      tables[group] = choose_table(targets, group, block.costs + first_row + group * kGroupRows);
    }
    for (int pair = 0; pair < kGroups / 2; ++pair) {
      strip[kChoicesOffset + line_index * kGroups / 2 + pair] =
          tables[2 * pair] | tables[2 * pair + 1] << 4;
    }

    uint8_t line[kLineBytes] = {};
    for (int k = 0; k < kGroupColumns; ++k) {
      add_errors(first, first + k, first + k, targets[k]);
      for (int group = 0; group < kGroups; ++group) {
        const Ints halves = half_steps(targets[k][group]);
        Floats rounded{};
#pragma GCC unroll 4
        for (int row = 0; row < kGroupRows; ++row) {
          const int code = nearest.code[tables[group]][halves[row]];
          rounded[row] = nearest.value[tables[group]][code];
          line[(group * kGroupRows + row) * 4 + k % 4] |= code << (k & 4);
        }
        errors[first + k][group] -= rounded;
      }
      std::memcpy(block.values + place(first + k), errors[first + k], sizeof errors[0]);
    }
    std::memcpy(strip + lines_offset(Format::kInt4, block.depth) + line_index * kLineBytes, line,
                kLineBytes);
  }
}

}  // namespace

void round_with_feedback(Pool& pool, const FeedbackBlock& block, uint8_t* strips) {
  static const Nearest nearest;
  const size_t bytes = strip_bytes(Format::kInt4, block.depth);
  Pool::Lease(pool).for_each(block.rows / kStripRows, [&](int64_t index, int) {
    round_strip(block, nearest, index * kStripRows, strips + index * bytes);
  });
}

}  // namespace moekit::cpu_matmul
