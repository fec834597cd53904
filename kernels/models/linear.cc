#include "kernels/models/linear.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace moekit {
namespace {

constexpr int kLanes = kLinearColumns / 2;
constexpr int kTileRows = 4;
constexpr int64_t kTaskBytes = 128 << 10;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

struct Problem {
  const float* x;  // Each 16 columns hold the 8 even ones, then the 8 odd ones.
  const uint16_t* weight;
  float* y;
  int64_t tokens, rows, columns;
};

// A word holds two bf16 values, which a shift and a mask turn into floats.
template <int kRows, int kTokens>
[[gnu::always_inline]] inline void Tile(const Problem& p, int64_t row, int64_t token) {
  const uint16_t* weight = p.weight + row * p.columns;
  const float* x = p.x + token * p.columns;
  const uintptr_t next_tile = reinterpret_cast<uintptr_t>(weight + kRows * p.columns);
  Floats sums[kRows][kTokens] = {};
  for (int64_t column = 0; column < p.columns; column += kLinearColumns) {
    // Rows are too short for the hardware's prefetcher, so the next tile is requested in order.
    for (int line = 0; line < kRows * 2 * kLinearColumns; line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(next_tile + kRows * 2 * column + line));
    }
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      Words pairs;
      std::memcpy(&pairs, weight + r * p.columns + column, sizeof pairs);
      const Floats even = reinterpret_cast<Floats>(pairs << 16);
      const Floats odd = reinterpret_cast<Floats>(pairs & 0xffff0000u);
#pragma GCC unroll 2
      for (int t = 0; t < kTokens; ++t) {
        Floats x_even, x_odd;
        std::memcpy(&x_even, x + t * p.columns + column, sizeof x_even);
        std::memcpy(&x_odd, x + t * p.columns + column + kLanes, sizeof x_odd);
        sums[r][t] += even * x_even + odd * x_odd;
      }
    }
  }
  for (int r = 0; r < kRows; ++r) {
    for (int t = 0; t < kTokens; ++t) {
      const Floats s = sums[r][t];
      p.y[(token + t) * p.rows + row + r] =
          ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
    }
  }
}

template <int kRows>
[[gnu::always_inline]] inline void AllTokens(const Problem& p, int64_t row) {
  int64_t token = 0;
  for (; token + 2 <= p.tokens; token += 2) Tile<kRows, 2>(p, row, token);
  if (token < p.tokens) Tile<kRows, 1>(p, row, token);
}

[[gnu::always_inline]] inline void Rows(const Problem& p, int64_t row, int64_t end) {
  for (; row + kTileRows <= end; row += kTileRows) AllTokens<kTileRows>(p, row);
  for (; row < end; ++row) AllTokens<1>(p, row);
}

using RowsFunction = void (*)(const Problem&, int64_t, int64_t);

void PortableRows(const Problem& p, int64_t row, int64_t end) { Rows(p, row, end); }

#if defined(__x86_64__)
// AVX2 already keeps up with memory.
[[gnu::target("avx2")]] void Avx2Rows(const Problem& p, int64_t row, int64_t end) {
  Rows(p, row, end);
}

RowsFunction BestRows() { return __builtin_cpu_supports("avx2") ? Avx2Rows : PortableRows; }
#else
RowsFunction BestRows() { return PortableRows; }
#endif

}  // namespace

void Linear(ThreadPool& pool, const float* x, const uint16_t* weight, float* y, int64_t tokens,
            int64_t rows, int64_t columns) {
  static const RowsFunction function = BestRows();
  std::vector<float> split(tokens * columns);
  for (int64_t start = 0; start < tokens * columns; start += kLinearColumns) {
    for (int lane = 0; lane < kLanes; ++lane) {
      split[start + lane] = x[start + 2 * lane];
      split[start + kLanes + lane] = x[start + 2 * lane + 1];
    }
  }
  const Problem problem{split.data(), weight, y, tokens, rows, columns};
  const int64_t step = kTileRows * std::max<int64_t>(kTaskBytes / (2 * columns * kTileRows), 1);
  pool.for_each((rows + step - 1) / step, [&](int64_t task, int) {
    function(problem, task * step, std::min(task * step + step, rows));
  });
}

}  // namespace moekit
