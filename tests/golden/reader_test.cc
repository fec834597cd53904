#include <cmath>
#include <filesystem>
#include <fstream>

#include "tests/golden/compare.h"
#include "tests/golden/golden_reader.h"
#include "tests/tools/check.h"

namespace moekit::testing {
namespace {

constexpr char kRagged[] = "golden/expert_layer/data/ragged";

// A case with one tensor, `t`, of two elements.
Golden write_case(const std::string& dtype, const std::string& bytes, int version = 1) {
  const char* scratch = std::getenv("TEST_TMPDIR");
  const std::string folder = scratch ? scratch : std::filesystem::temp_directory_path().string();
  std::ofstream(folder + "/manifest.json")
      << R"({"format_version": )" << version << R"(, "tensors": {"t": {"dtype": ")" << dtype
      << R"(", "shape": [2]}}})";
  std::ofstream(folder + "/t.bin", std::ios::binary) << bytes;
  return Golden(folder);
}

TEST(a_generated_case_is_read) {
  const Golden golden(kRagged);
  CHECK(golden.field("params/activation") == "silu");
  CHECK(golden.shape("gate") == std::vector<int64_t>({3, 97, 203}));
  CHECK(golden.dtype("x") == "float16" && golden.floats("x").size() == 19 * 203);
  CHECK(!golden.has("up_bias"));
  for (const int64_t id : golden.integers("expert_ids")) CHECK(0 <= id && id < 3, id);
}

TEST(narrow_types_are_widened) {
  using namespace std::string_literals;
  const std::vector<float> halves{-1.5f, std::ldexp(1.0f, -24)}, bfloats{1.5f, -INFINITY};
  CHECK(write_case("float16", "\x00\xbe\x01\x00"s).floats("t") == halves);
  CHECK(write_case("bfloat16", "\xc0\x3f\x80\xff"s).floats("t") == bfloats);
  const std::vector<int64_t> integers{-1, 256};
  CHECK(write_case("int32", "\xff\xff\xff\xff\x00\x01\x00\x00"s).integers("t") == integers);
}

// The example of test_compare.py: a row error of 0.1, and an element error of 0.1.
TEST(results_are_judged_as_in_python) {
  const std::vector<double> reference{3, -3, 1, 7}, actual{3.3, -2.7, 1.6, 7};
  CHECK(inaccuracy(actual, reference, 2, {0.101, 0.101, 0.01}).empty());
  CHECK(inaccuracy(actual, reference, 2, {0.099, 0.101, 0.01}).find("row 0") == 0);
  CHECK(inaccuracy(actual, reference, 2, {0.101, 0.099, 0.01}).find("at [1, 0]") == 0);
  CHECK(!inaccuracy({3, -3, 1, NAN}, reference, 2, {0.9, 0.9, 1}).empty());
}

TEST(damage_is_named) {
  CHECK_THROWS(std::runtime_error, "wrong size", write_case("float16", "abc").floats("t"));
  CHECK_THROWS(std::runtime_error, "version 2", write_case("float16", "abcd", 2));
  CHECK_THROWS(std::runtime_error, "not int32", Golden(kRagged).integers("x"));
  CHECK_THROWS(std::runtime_error, "cannot open", Golden("absent"));
}

}  // namespace
}  // namespace moekit::testing
