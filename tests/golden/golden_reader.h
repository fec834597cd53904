// Reads a golden case (manifest.json and its .bin files) in a C++ test. Every fault throws
// std::runtime_error.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace moekit::testing {

class Golden {
 public:
  explicit Golden(std::string folder);

  bool has(const std::string& tensor) const;
  std::vector<int64_t> shape(const std::string& tensor) const;
  const std::string& dtype(const std::string& tensor) const;

  // The file as it is.
  std::vector<uint8_t> bytes(const std::string& tensor) const;
  // A float32, float16 or bfloat16 tensor, widened.
  std::vector<float> floats(const std::string& tensor) const;
  // An int32 or int64 tensor, widened.
  std::vector<int64_t> integers(const std::string& tensor) const;

  // A value of the manifest by its path, such as "params/activation", without quotes.
  const std::string& field(const std::string& path) const;

 private:
  std::string folder_;
  std::map<std::string, std::string> fields_;
};

}  // namespace moekit::testing
