// The whole layer on every path: against the goldens, the reference, and the scalar path's bits.
#include <cstring>
#include <filesystem>
#include <map>

#include "tests/cpu_moe/native/paths.h"
#include "tests/cpu_moe/native/problem.h"
#include "tests/golden/compare.h"

namespace moekit::testing {
namespace {

// A problem with the scalar path's answers, which are worked out once for all paths.
struct Solved {
  std::string name;
  Problem problem;
  std::vector<uint8_t> packed;
  Values scalar, expected, golden;
};

Solved solve(std::string name, Problem problem, Values golden = {}) {
  const auto layer = build(problem, find_path("scalar"), std::make_shared<Pool>(1));
  const Values scalar = run(*layer, problem), expected = reference(problem, unpacked(*layer));
  return {name, problem, exported(*layer), scalar, expected, golden};
}

// Scratch has stale content, which no result may depend on.
void spoil_scratch(Pool& pool) {
  constexpr size_t kBytes = 1 << 20;
  std::memset(Pool::Lease(pool).scratch(kBytes), 0xff, kBytes);
}

Values check_run(const Layer& layer, const Solved& solved, const Call& call,
                 const std::string& how) {
  spoil_scratch(*layer.pool);
  const Values y = run(layer, solved.problem, call);
  const std::string wrong = inaccuracy(solved.problem, y, solved.expected);
  CHECK(wrong.empty(), solved.name, how, ": ", wrong);
  CHECK(layer.spec.format == Format::kBf16 || same_bits(y, solved.scalar), solved.name, how);
  return y;
}

Values check(const Solved& solved, const Path& path, std::shared_ptr<Pool> pool) {
  spoil_scratch(*pool);
  const auto layer = build(solved.problem, path, pool);
  CHECK(exported(*layer) == solved.packed, solved.name);
  return check_run(*layer, solved, {}, "");
}

std::vector<std::string> golden_names() {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator("golden/expert_layer/data")) {
    names.push_back(entry.path().filename());
  }
  CHECK(!names.empty());
  return names;
}

TEST(goldens_vouch_for_the_reference) {
  for (const std::string& name : golden_names()) {
    Values y;
    const Problem problem = golden_problem(Format::kBf16, name, y);
    const std::string wrong = inaccuracy(y, reference(problem, problem.experts),
                                         problem.spec.hidden, {0x1p-24, 0x1p-24, 0.01});
    CHECK(wrong.empty(), name, ": ", wrong);
  }
}

void check_goldens(const Path& path, Format format) {
  static std::map<Format, std::vector<Solved>> all;
  if (all[format].empty()) {
    for (const std::string& name : golden_names()) {
      Values y;
      const Problem problem = golden_problem(format, name, y);
      all[format].push_back(solve(name, problem, y));
    }
  }
  const auto pool = std::make_shared<Pool>(2);
  for (const Solved& solved : all[format]) {
    const std::string wrong =
        inaccuracy(solved.problem, check(solved, path, pool), solved.golden, true);
    CHECK(wrong.empty(), solved.name, ": ", wrong);
  }
}

// The goldens hold floats, which the group formats do not take.
TEST_EACH_PATH(goldens_bf16) { check_goldens(path, Format::kBf16); }
TEST_EACH_PATH(goldens_int8) { check_goldens(path, Format::kInt8); }
TEST_EACH_PATH(goldens_int4) { check_goldens(path, Format::kInt4); }

// Files store these bytes, and one written on x86 must mean the same on Arm. To change them is to
// make a new format version.
TEST_EACH_PATH_AND_FORMAT(packed_bytes_never_change) {
  constexpr uint64_t kDigests[kFormats] = {
      0xa19f6fbbe54b7e7e, 0xd2f0bfb9035fdb35, 0xc32f20aff553e84f, 0x8077aa1c86968b81,
      0xeaa8603379dd52f5, 0x354719f5e2cc1413, 0x9396ffca1d0c20af, 0x0ecf73395ec0518f};
  const Problem problem = random_problem(format, {0, 1, 1, 700, 40}, 6);
  uint64_t digest = 0xcbf29ce484222325;  // FNV-1a
  for (const uint8_t byte : exported(*build(problem, path, std::make_shared<Pool>(1)))) {
    digest = (digest ^ byte) * 0x100000001b3;
  }
  CHECK(digest == kDigests[int(format)], "0x", std::hex, digest);
}

// Sides below, at, above and at a multiple of 16 gate rows, 32 down rows and 64 columns.
TEST_EACH_PATH_AND_FORMAT(sides_at_every_edge) {
  static std::map<Format, std::vector<Solved>> all;
  if (all[format].empty()) {
    for (const int side : {1, 15, 16, 17, 31, 32, 33, 63, 64, 65, 96, 129}) {
      all[format].push_back(
          solve(text("H=", side), random_problem(format, {13, 2, 2, side, 64}, side)));
      all[format].push_back(
          solve(text("I=", side), random_problem(format, {13, 2, 2, 64, side}, ~side)));
    }
    all[format].push_back(solve("no tokens", random_problem(format, {0, 2, 2, 64, 64}, 0)));
  }
  const auto pool = std::make_shared<Pool>(1);
  for (const Solved& solved : all[format]) check(solved, path, pool);
}

TEST_EACH_PATH_AND_FORMAT(any_tiling_threads_and_nodes) {
  static std::map<Format, Solved> all;
  if (!all.count(format)) all[format] = solve("", random_problem(format, {35, 3, 2, 130, 150}, 1));
  const Solved& solved = all[format];
  const std::shared_ptr<Pool> pools[] = {
      std::make_shared<Pool>(1), std::make_shared<Pool>(3),
      std::make_shared<Pool>(std::vector<Placement>{{0, {}}, {1, {}}, {1, {}}},
                             std::vector<int>{kAnyNode, kAnyNode})};
  std::vector<std::unique_ptr<Layer>> layers;
  for (const auto& pool : pools) layers.push_back(build(solved.problem, path, pool));

  Random random(2);
  for (int round = 0; round < 6; ++round) {
    Call call;
    call.max_len = random.among({1, 16, 34, 35, 4096});
    call.tiling.m_block = random.among({0, 1, 7, 16, 17});
    call.tiling.k_block = random.among({0, 64, 128, 4096});
    call.tiling.prefill_min_tokens = random.among({0, 1, 1000});
    for (int* columns : {&call.tiling.n_block_up_gate, &call.tiling.n_block_down,
                         &call.tiling.n_block_up_gate_prefill, &call.tiling.n_block_down_prefill}) {
      *columns = random.among({0, 32, 64, 1024});
    }
    // Even bf16 keeps its bits when only the threads change.
    const Values alone = check_run(*layers[0], solved, call, text("round ", round));
    const Values together = check_run(*layers[1 + round % 2], solved, call, text("round ", round));
    CHECK(same_bits(alone, together), "round ", round);
  }
}

TEST_EACH_PATH_AND_FORMAT(a_nan_token_spoils_only_its_own_row) {
  Problem problem = random_problem(format, {19, 1, 1, 64, 64}, 3);
  const auto layer = build(problem, path, std::make_shared<Pool>(1));
  const Values clean = run(*layer, problem);
  problem.x[7 * 64 + 5] = NAN;
  const Values y = run(*layer, problem);
  for (size_t i = 0; i < y.size(); ++i) CHECK(i / 64 == 7 ? std::isnan(y[i]) : y[i] == clean[i], i);
}

TEST(bad_input_is_refused) {
  const auto pool = std::make_shared<Pool>(2);
  const Problem good = random_problem(Format::kInt8, {4, 2, 2, 64, 64}, 4);
  const auto layer = build(good, find_path(""), pool);
  const Values before = run(*layer, good);
  for (const int id : {-2, 3}) {
    Problem bad = good;
    bad.ids.back() = id;
    CHECK_THROWS(std::invalid_argument, "expert_ids", run(*layer, bad));
  }
  Problem bad = good;
  bad.experts[1].up.back() = INFINITY;
  CHECK_THROWS(std::invalid_argument, "up of expert 1", build(bad, find_path(""), pool));
  bad.spec.hidden = kMaxDepth + 1;
  CHECK_THROWS(std::invalid_argument, "sides", build(bad, find_path(""), pool));
  CHECK(same_bits(run(*layer, good), before));
}

}  // namespace
}  // namespace moekit::testing
