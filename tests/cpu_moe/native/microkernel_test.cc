// Each entry of Microkernels alone, on buffers of exactly the sizes that microkernel.h promises.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/formats/codebook.h"
#include "tests/cpu_moe/native/paths.h"
#include "tests/cpu_moe/native/problem.h"
#include "tests/golden/compare.h"

namespace moekit::testing {
namespace {

constexpr Dtype kFloat = Dtype::kFloat32;

struct Strip {
  const Format format;
  const int columns, depth = depth_of(columns);
  const GroupCode code = group_code(format, Dtype::kBfloat16);
  const Guarded bytes{strip_bytes(format, depth)};

  Values row(int index) const {
    std::vector<float> weights(depth);
    find_path("scalar").of(format).unpack(bytes.data(), code, depth, index, weights.data());
    return {weights.begin(), weights.begin() + columns};
  }
};

int pack(const Path& path, const Strip& strip, const Values& weights, Dtype dtype) {
  const Guarded source(weights, dtype), work(pack_work_bytes(strip.depth));
  Row rows[kStripRows];
  for (int i = 0; i < kStripRows; ++i)
    rows[i] = {source.data() + i * strip.columns * size_of(dtype), dtype};
  return path.of(strip.format).pack(rows, strip.columns, work.data(), strip.bytes.data());
}

// Any bytes are valid lines, so these reach codes that packing seldom makes.
void fill(const Strip& strip, const std::function<int()>& next_byte) {
  uint8_t* data = strip.bytes.data();
  const size_t lines = lines_offset(strip.format, strip.depth);
  std::generate_n(data, strip_bytes(strip.format, strip.depth), next_byte);
  if (has_groups(strip.format)) {
    uint16_t* words = strip.bytes.data<uint16_t>();
    const size_t extras = extras_offset(strip.depth) / 2;
    for (size_t i = 0; i < lines / 2; ++i) words[i] = 0x3c00 + i % 97;
    // Offsets and zero points that centre the weights, more or less.
    for (size_t i = extras; i < lines / 2; ++i) {
      if (strip.format == Format::kGroup4Offset) words[i] += 0x8180;
      if (strip.format == Format::kGroup4Zero) words[i] = (5 + i % 5) << 8 | (5 + i % 7);
      if (strip.format == Format::kGroup4K && (i - extras) / kStripRows % 2) words[i] += 0x8c00;
    }
    for (size_t i = 0; strip.format == Format::kGroup4K && i < extras; ++i) {
      words[i] = (200 + i % 56) << 8 | (190 + i % 66);
    }
  } else if (strip.format != Format::kBf16) {
    for (int i = 0; i < kStripRows; ++i) strip.bytes.data<float>()[i] = 0.01f + 0.0001f * i;
  } else {
    for (int i = 0; i < kStripRows * strip.depth; ++i)
      (strip.bytes.data<uint16_t>()[i] &= 0x80ff) |= 0x3f00;
  }
}

// By stream if k_block is 0, else by gemm.
Values multiply(const Path& path, const Strip& strip, const Values& x, int tokens, int k_block,
                int read_runs = 4) {
  const FormatKernels& kernels = path.of(strip.format);
  const int blocks = kernels.token_blocks(strip.depth);
  const Guarded rows(Values(x.begin(), x.begin() + tokens * strip.columns), kFloat);
  const Guarded work(strip.depth * sizeof(float)),
      panel(blocks * panel_stride(tokens) + kPanelSlack);
  for (int token = 0; token < tokens; ++token) {
    kernels.prepare({rows.data<float>() + token * strip.columns, kFloat}, strip.columns,
                    work.data<float>(), panel.data() + token * kBlockBytes, panel_stride(tokens));
  }
  const Guarded out(round_up(tokens, kTokenStep) * kLineBytes);
  const Guarded expanded(kStripRows * k_block * kernels.value_bytes);
  Product product{};
  product.strip = strip.bytes.data();
  product.depth = strip.depth;
  product.format = strip.format;
  product.code = strip.code;
  product.panel = panel.data();
  product.tokens = tokens;
  product.out = out.data<float>();
  product.next = {strip.bytes.data(), strip_bytes(strip.format, strip.depth)};
  product.read_runs = read_runs;
  product.k_block = k_block;
  product.expanded = expanded.data();
  if (k_block && path.kernels.begin_gemm) path.kernels.begin_gemm();
  (k_block ? kernels.gemm : kernels.stream)(product);
  if (k_block && path.kernels.end_gemm) path.kernels.end_gemm();
  Values products = out.values(kFloat);
  products.resize(tokens * kStripRows);
  return products;
}

Values exact_products(const Strip& strip, const Values& x) {
  Values products(x.size() / strip.columns * kStripRows);
  for (int row = 0; row < kStripRows; ++row) {
    const Values weights = strip.row(row);
    for (size_t token = 0; token < x.size() / strip.columns; ++token) {
      products[token * kStripRows + row] =
          std::inner_product(weights.begin(), weights.end(), &x[token * strip.columns], 0.0);
    }
  }
  return products;
}

// Tokens that bf16 holds leave only float32's rounding. A byte's is about 1%, twice that in bad
// rows.
void check_products(const Path& path, const Strip& strip, const Values& x,
                    const std::vector<int>& token_counts, const std::vector<int>& k_blocks) {
  const bool is_float = strip.format == Format::kBf16;
  const Tolerance tolerance = is_float ? Tolerance{1e-5, 4e-5, 1} : Tolerance{0.03, 0.12, 1};
  const Values exact = exact_products(strip, x);
  const Values scalar = multiply(find_path("scalar"), strip, x, token_counts.back(), 0);
  for (const int tokens : token_counts) {
    auto head = [&](const Values& all) {
      return Values(all.begin(), all.begin() + tokens * kStripRows);
    };
    for (const int k_block : k_blocks) {
      const Values products = multiply(path, strip, x, tokens, k_block);
      for (const int runs : {1, 2}) {
        CHECK(tokens > 17 || same_bits(products, multiply(path, strip, x, tokens, k_block, runs)));
      }
      const std::string wrong = inaccuracy(products, head(exact), kStripRows, tolerance);
      CHECK(wrong.empty() && (is_float || same_bits(products, head(scalar))), strip.columns,
            " columns, ", tokens, " tokens, k_block ", k_block, ": ", wrong);
    }
  }
}

TEST_EACH_PATH_AND_FORMAT(products_at_every_tile_edge) {
  Random random(1);
  auto check = [&](int columns, const std::vector<int>& tokens, const std::vector<int>& k_blocks) {
    const Strip strip{format, columns};
    fill(strip, [&] { return random.below(256); });
    const Values x = rounded(random.values(tokens.back() * columns), Dtype::kBfloat16);
    check_products(path, strip, x, tokens, k_blocks);
  };
  // Every size of register tile, then both sides of one, two and three matrix tiles.
  check(128, {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 15, 16, 17, 31, 32, 33, 48, 49},
        {0, 64, 128});
  // One rotation window or two, of one pass or more; and a last block that is short, whole or
  // alone.
  for (const int columns : {32, 64, 96, 192, 320, 512, 768, 1088})
    check(columns, {1, 17}, {0, 128, 2048});
  check(4160, {2}, {0, 2048});
}

// Rotation turns a spike into values of one size, half of whose pairs are as large as can be.
TEST_EACH_PATH_AND_FORMAT(tokens_with_one_spike) {
  Random random(4);
  for (const int columns : {64, 192, 1088}) {
    const Strip strip{format, columns};
    fill(strip, [&] { return random.below(256); });
    const std::vector<int> spikes = {0, 1, 2, 63, columns / 2, columns - 1};
    Values x = random.values(spikes.size() * columns);
    for (size_t token = 0; token < spikes.size(); ++token) x[token * columns + spikes[token]] = 1e4;
    check_products(path, strip, rounded(x, Dtype::kBfloat16), {int(spikes.size())}, {0, 128});
  }
}

// On both sides of the number of large pairs that a token may list.
TEST_EACH_PATH(int8_tokens_with_large_pairs) {
  Random random(5);
  for (const int columns : {64, 448, 1088}) {
    // Unpacking a row gives the token that rotates into that row's bytes.
    const Strip rotated{Format::kInt8, columns}, strip{Format::kInt8, columns};
    fill(rotated, [&] { return kInt8Zero + random.below(9); });
    fill(strip, [&] { return random.among({0xff, 0xff, 0xff, 0x01}); });
    uint8_t* lines = rotated.bytes.data() + lines_offset(Format::kInt8, columns);
    const int most = most_spills(columns), counts[] = {1, most - 1, most, most + 1, columns / 2};
    Values x;
    for (int row = 0; row < int(std::size(counts)); ++row) {
      for (int i = 0; i < counts[row]; ++i) {
        const int pair = columns / 2 - 1 - i * (columns / 2 / counts[row]);
        std::memset(lines + pair / 2 * kLineBytes + row * 4 + pair % 2 * 2, i % 3 ? 0xff : 0x01, 2);
      }
      for (const double value : rotated.row(row)) x.push_back(value);
    }
    check_products(path, strip, x, {1, int(std::size(counts))}, {0, 128});
  }
}

// A token that points along a row of extreme weights makes every partial sum as large as can be.
TEST_EACH_PATH_AND_FORMAT(extreme_sums_do_not_overflow) {
  const auto highest_table =
      std::max_element(kInt4Levels.pair, kInt4Levels.pair + 256,
                       [](auto& a, auto& b) { return a[15] + a[31] < b[15] + b[31]; });
  // The tables of the groups have their ends at codes 0 and 1.
  for (const int byte : {0x01, 0xff, 0x00, 0x11}) {
    const Strip strip{format, 512};
    fill(strip, [&] { return byte; });
    if (format == Format::kInt4) {
      std::memset(strip.bytes.data() + kChoicesOffset, highest_table - kInt4Levels.pair,
                  strip.depth / 2);
    }
    Values x = strip.row(0);
    for (int i = 0; i < strip.columns; ++i) x.push_back(-x[i]);
    check_products(path, strip, rounded(x, Dtype::kBfloat16), {1, 2}, {0, 512});
  }
}

TEST_EACH_PATH(the_longest_row_does_not_overflow) {
  const Strip strip{Format::kInt8, kMaxDepth};
  std::memset(strip.bytes.data(), 0xff, strip_bytes(strip.format, strip.depth));
  std::fill_n(strip.bytes.data<float>(), kStripRows, 1.0f);
  // Rotated, every weight is 127, and the token is as large as int8 allows throughout.
  for (const int k_block : {0, 256}) {
    const Values products = multiply(path, strip, strip.row(0), 1, k_block);
    const std::string wrong = inaccuracy(products, Values(kStripRows, 127.0 * 127 * kMaxDepth),
                                         kStripRows, {0.01, 0.01, 1});
    CHECK(wrong.empty(), wrong);
  }
}

TEST_EACH_PATH(packing_gives_the_same_bytes_and_finds_bad_rows) {
  Random random(2);
  int turn = 0;
  for (const int columns : {1, 63, 64, 65, 200, 576}) {
    for (const Format format : {Format::kBf16, Format::kInt8, Format::kInt4}) {
      const Dtype dtype = kDtypes[(turn + turn / 3) % 3];
      ++turn;
      Values weights = random.values(kStripRows * columns);
      std::fill_n(weights.begin(), columns, 0);
      weights[columns] = 6e4;
      const Strip strip{format, columns}, scalar{format, columns};
      CHECK(pack(path, strip, weights, dtype) == -1 &&
            pack(find_path("scalar"), scalar, weights, dtype) == -1);
      CHECK(strip.bytes.bytes() == scalar.bytes.bytes(), columns, " columns, format ", int(format));
      CHECK(strip.row(0) == Values(columns, 0));

      const int bad = random.below(weights.size());
      weights[bad] = random.among({NAN, INFINITY, -INFINITY});
      CHECK(pack(path, strip, weights, dtype) == bad / columns, columns, " columns, format ",
            int(format));
    }
  }
}

TEST_EACH_PATH(activations_from_minus_100_to_100) {
  constexpr int kTokens = 250;
  Values products(kTokens * kStripRows);
  for (int i = 0; i < kTokens * kGateRows; ++i) {
    // Cubed, to lie densest near zero, where the curves bend.
    const int at = i / kGateRows * kStripRows + i % kGateRows;
    products[at] = static_cast<float>(100 * std::pow(2.0 * i / (kTokens * kGateRows - 1) - 1, 3));
    products[at + kGateRows] = i % 19 - 9.5;
  }
  const Guarded product(products, kFloat), h(kTokens * kGateRows * sizeof(float));
  static constexpr CustomSilu kCustom{1.5, 50, 9, 0.5, 4, 6};
  for (const Activation activation : {Activation::kSilu, Activation::kGelu, Activation::kGeluTanh,
                                      Activation::kGptOss, Activation::kCustomSilu}) {
    auto activate = [&](const Path& with) {
      with.kernels.activate(activation, kCustom, product.data<float>(), kTokens, nullptr,
                            h.data<float>(), kGateRows);
      return h.values(kFloat);
    };
    const Values values = activate(path);
    CHECK(same_bits(values, activate(find_path("scalar"))));
    for (int i = 0; i < kTokens * kGateRows; ++i) {
      const double* gate = &products[i / kGateRows * kStripRows + i % kGateRows];
      const double expected = activated(activation, kCustom, *gate, gate[kGateRows]);
      // A few roundings of float32, of the ungated product.
      const double limit = 1e-6 * std::abs(*gate) * (std::abs(gate[kGateRows]) + 1);
      CHECK(std::abs(values[i] - expected) <= limit, "activation ", int(activation), " of ", *gate,
            " is ", values[i]);
    }
  }
}

TEST_EACH_PATH(the_output_is_rounded_once_to_even) {
  // Ties, the ends of float16's range, and its subnormals.
  const Values hard = {1 + 0x1p-8, 1 + 0x3p-8, 1 + 0x1p-11, 1 + 0x3p-11, 65519, 65520,
                       -1e9,       0x1p-25,    0x3p-25,     0x1.ffcp-15, -0.0,  INFINITY};
  Random random(3);
  Values y = random.values(3 * kStripRows);
  std::copy(hard.begin(), hard.end(), y.begin());
  const Guarded sums(y, kFloat);
  for (const Dtype dtype : kDtypes) {
    for (const int columns : {1, 15, 31, 32, 33, 64, 95}) {
      for (const bool accumulate : {false, true}) {
        Values expected = rounded(random.values(columns), dtype);
        const Guarded out(expected, dtype);
        path.kernels.store(sums.data<float>(), kStripRows, columns, out.data(), dtype, accumulate);
        for (int i = 0; i < columns; ++i)
          expected[i] = static_cast<float>(accumulate ? expected[i] + y[i] : y[i]);
        CHECK(same_bits(out.values(dtype), rounded(expected, dtype)), "dtype ", int(dtype), ", ",
              columns, " columns");
      }
    }
  }
}

// A probe that skipped memory or work would raise the ceilings that benchmarks report.
TEST_EACH_PATH(probes_do_all_that_they_count) {
  constexpr int kWords = 3 * 1024;
  const Guarded memory(kWords * sizeof(uint32_t));
  uint32_t* words = memory.data<uint32_t>();
  for (uint32_t i = 0; i < kWords; ++i) words[i] = i * i * 2654435761u;
  for (int variant = 0; variant < kReadVariants; ++variant) {
    const uint32_t sum = path.kernels.read({memory.data(), kWords * sizeof(uint32_t)}, variant);
    CHECK(sum == std::accumulate(words, words + kWords, 0u), "variant ", variant);
  }
  if (path.kernels.begin_gemm) path.kernels.begin_gemm();
  for (const FormatKernels& kernels : path.kernels.formats) {
    CHECK(kernels.peak(16) > 0 && kernels.peak(32) == 2 * kernels.peak(16));
  }
  if (path.kernels.end_gemm) path.kernels.end_gemm();
}

}  // namespace
}  // namespace moekit::testing
