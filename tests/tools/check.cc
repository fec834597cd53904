#include "tests/tools/check.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <vector>

namespace moekit::testing {
namespace {

// JUnit's names for what can become of a test. A pass has no element.
constexpr char kPassed[] = "passed", kFailed[] = "failure", kSkipped[] = "skipped";

struct Outcome {
  std::string kind, message;
};

std::map<std::string, std::function<void()>>& tests() {
  static std::map<std::string, std::function<void()>> all;
  return all;
}

Outcome run(const std::function<void()>& body) {
  try {
    body();
    return {kPassed, ""};
  } catch (const Skip& skip) {
    return {kSkipped, skip.what()};
  } catch (const std::exception& error) {
    return {kFailed, error.what()};
  }
}

std::string escaped(const std::string& raw) {
  std::string out;
  for (const char c : raw) out += c == '<' || c == '&' || c == '"' ? text("&#", +c, ";") : text(c);
  return out;
}

int run_selected(const std::vector<std::string>& filters) {
  std::map<std::string, int> counts;
  std::string report;
  for (const auto& test : tests()) {
    const std::string& name = test.first;
    const auto names_it = [&](const std::string& part) { return name.find(part) != name.npos; };
    if (!filters.empty() && std::none_of(filters.begin(), filters.end(), names_it)) continue;

    // The name comes first, so that a crash is seen to be this test's.
    std::printf("%s: ", name.c_str());
    std::fflush(stdout);
    const auto start = std::chrono::steady_clock::now();
    const Outcome outcome = run(test.second);
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    std::printf("%s (%.2f s) %s\n", outcome.kind.c_str(), took.count(), outcome.message.c_str());

    ++counts[outcome.kind];
    report += text("<testcase name=\"", escaped(name), "\" time=\"", took.count(), "\">");
    if (outcome.kind != kPassed) {
      report += text("<", outcome.kind, " message=\"", escaped(outcome.message), "\"/>");
    }
    report += "</testcase>\n";
  }
  if (const char* path = std::getenv("XML_OUTPUT_FILE")) {
    std::ofstream(path) << "<testsuites><testsuite>\n" << report << "</testsuite></testsuites>\n";
  }
  std::printf("%d passed, %d failed, %d skipped\n", counts[kPassed], counts[kFailed],
              counts[kSkipped]);
  // A run in which nothing passed proved nothing.
  return counts[kFailed] > 0 || counts[kPassed] == 0;
}

}  // namespace

bool add_test(std::string name, std::function<void()> body) {
  if (!tests().emplace(name, std::move(body)).second) throw Failure("two tests are named " + name);
  return true;
}

}  // namespace moekit::testing

int main(int argc, char** argv) {
  if (const char* filter = std::getenv("TESTBRIDGE_TEST_ONLY")) {
    return moekit::testing::run_selected({filter});
  }
  return moekit::testing::run_selected({argv + 1, argv + argc});
}
