// Runs one test body on every code path, as a test of its own for each.
#pragma once

#include "kernels/cpu_moe/layer.h"
#include "tests/tools/check.h"

namespace moekit::testing {

using namespace cpu_matmul;
using namespace cpu_moe;

// Defined by real_paths.cc or modelled_paths.cc, whichever the test links.
const std::vector<Path>& tested_paths();

inline bool add_path_tests(const std::string& name, std::function<void(const Path&)> body) {
  for (const Path& path : tested_paths()) {
    add_test(name + "/" + path.name, [body, &path] {
      if (!path.obstacle.empty()) throw Skip(path.obstacle);
      body(path);
    });
  }
  return true;
}

inline bool add_format_tests(const std::string& name, void (*body)(const Path&, Format)) {
  for (int i = 0; i < kFormats; ++i) {
    add_path_tests(name + "/" + kFormatRows[i].name,
                   [=](const Path& path) { body(path, Format(i)); });
  }
  return true;
}

}  // namespace moekit::testing

#define TEST_EACH_PATH(name)                             \
  void name(const Path& path);                           \
  const bool name##_added = add_path_tests(#name, name); \
  void name(const Path& path)

#define TEST_EACH_PATH_AND_FORMAT(name)                    \
  void name(const Path& path, Format format);              \
  const bool name##_added = add_format_tests(#name, name); \
  void name(const Path& path, Format format)
