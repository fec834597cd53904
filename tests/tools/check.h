// A small C++ test runner. It needs no library, so the same tests cross-compile and run under qemu
// and the sanitizers. Arguments, or Bazel's --test_filter, select tests by part of their name.
#pragma once

#include <functional>
#include <sstream>
#include <stdexcept>
#include <string>

namespace moekit::testing {

struct Failure : std::runtime_error {
  using runtime_error::runtime_error;
};

// Thrown by a test that cannot run here; the report shows the reason.
struct Skip : std::runtime_error {
  using runtime_error::runtime_error;
};

bool add_test(std::string name, std::function<void()> body);

template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

// The message of the `Error` that `call` throws, or "nothing was thrown".
template <typename Error, typename Call>
std::string thrown(Call&& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "nothing was thrown";
}

}  // namespace moekit::testing

#define TEST(name)                                                           \
  static void name();                                                        \
  static const bool name##_added = ::moekit::testing::add_test(#name, name); \
  static void name()

// Any further arguments are printed on failure.
#define CHECK(condition, ...)                                              \
  ((condition) ? void()                                                    \
               : throw ::moekit::testing::Failure(::moekit::testing::text( \
                     __FILE__ ":", __LINE__, ": not ", #condition, "  ", ##__VA_ARGS__)))

// `statement` must throw an `Error` whose message holds `words`.
#define CHECK_THROWS(Error, words, statement)                                           \
  do {                                                                                  \
    const std::string message = ::moekit::testing::thrown<Error>([&] { statement; });   \
    CHECK(message.find(words) != std::string::npos, "expected ", words, ": ", message); \
  } while (false)
