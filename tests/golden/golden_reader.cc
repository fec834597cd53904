#include "tests/golden/golden_reader.h"

#include <cmath>
#include <cstring>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <utility>

namespace moekit::testing {
namespace {

using Fields = std::map<std::string, std::string>;

std::string read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot open " + path);
  std::ostringstream text;
  text << file.rdbuf();
  return text.str();
}

char next_char(std::istream& in) {
  char c;
  if (!(in >> c)) throw std::runtime_error("manifest.json ends early");
  return c;
}

bool skip_if(std::istream& in, char wanted) {
  if (next_char(in) == wanted) return true;
  in.unget();
  return false;
}

void skip(std::istream& in, char wanted) {
  if (!skip_if(in, wanted)) throw std::runtime_error(std::string("manifest.json lacks ") + wanted);
}

// A string, number or literal as text. Names hold no escapes, so none is decoded.
std::string read_scalar(std::istream& in) {
  std::string text;
  if (skip_if(in, '"')) {
    std::getline(in, text, '"');
  } else {
    while (in.peek() != EOF && !std::strchr(",]} \n", in.peek())) text += next_char(in);
  }
  return text;
}

// Flattens one JSON value: {"a": [7]} becomes "/a/0" -> "7".
void read_value(std::istream& in, const std::string& path, Fields& fields) {
  const bool is_object = skip_if(in, '{');
  if (!is_object && !skip_if(in, '[')) {
    fields[path] = read_scalar(in);
    return;
  }
  for (int index = 0; !skip_if(in, is_object ? '}' : ']'); ++index) {
    if (index > 0) skip(in, ',');
    const std::string key = is_object ? read_scalar(in) : std::to_string(index);
    if (is_object) skip(in, ':');
    read_value(in, path + "/" + key, fields);
  }
}

size_t element_size(const std::string& dtype) {
  if (dtype == "bool") return 1;
  // The first number in a name is the width: "int32", "bfloat16", "float8_e4m3fn".
  return std::stoul(dtype.substr(dtype.find_first_of("0123456789"))) / 8;
}

float from_bfloat16(uint16_t bits) {
  const uint32_t widened = uint32_t{bits} << 16;
  float value;
  std::memcpy(&value, &widened, sizeof(value));
  return value;
}

float from_float16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float magnitude = std::ldexp(static_cast<float>(fraction + 1024), exponent - 25);
  if (exponent == 0) magnitude = std::ldexp(static_cast<float>(fraction), -24);
  if (exponent == 31) magnitude = fraction ? NAN : INFINITY;
  return bits >> 15 ? -magnitude : magnitude;
}

template <typename To, typename From>
std::vector<To> decode(const std::vector<uint8_t>& bytes, To (*widen)(From)) {
  std::vector<To> values(bytes.size() / sizeof(From));
  for (size_t i = 0; i < values.size(); ++i) {
    From value;
    std::memcpy(&value, &bytes[i * sizeof(From)], sizeof(From));
    values[i] = widen(value);
  }
  return values;
}

template <typename To, typename From>
To cast(From value) {
  return value;
}

}  // namespace

Golden::Golden(std::string folder) : folder_(std::move(folder)) {
  std::istringstream manifest(read_file(folder_ + "/manifest.json"));
  read_value(manifest, "", fields_);
  if (field("format_version") != "1") {
    throw std::runtime_error(folder_ + " has unknown format version " + field("format_version"));
  }
}

const std::string& Golden::field(const std::string& path) const {
  const auto found = fields_.find("/" + path);
  if (found == fields_.end()) throw std::runtime_error(folder_ + " has no " + path);
  return found->second;
}

bool Golden::has(const std::string& tensor) const {
  return fields_.count("/tensors/" + tensor + "/dtype") > 0;
}

const std::string& Golden::dtype(const std::string& tensor) const {
  return field("tensors/" + tensor + "/dtype");
}

std::vector<int64_t> Golden::shape(const std::string& tensor) const {
  if (!has(tensor)) throw std::runtime_error(folder_ + " has no tensor " + tensor);
  std::vector<int64_t> sizes;
  for (;;) {
    const auto size = fields_.find("/tensors/" + tensor + "/shape/" + std::to_string(sizes.size()));
    if (size == fields_.end()) return sizes;
    sizes.push_back(std::stoll(size->second));
  }
}

std::vector<uint8_t> Golden::bytes(const std::string& tensor) const {
  size_t size = element_size(dtype(tensor));
  for (const int64_t axis : shape(tensor)) size *= static_cast<size_t>(axis);
  const std::string path = folder_ + "/" + tensor + ".bin";
  const std::string content = read_file(path);
  if (content.size() != size) throw std::runtime_error(path + " has the wrong size");
  return {content.begin(), content.end()};
}

std::vector<float> Golden::floats(const std::string& tensor) const {
  if (dtype(tensor) == "float32") return decode(bytes(tensor), cast<float, float>);
  if (dtype(tensor) == "float16") return decode(bytes(tensor), from_float16);
  if (dtype(tensor) == "bfloat16") return decode(bytes(tensor), from_bfloat16);
  throw std::runtime_error(tensor + " is " + dtype(tensor) + ", not a float of 16 or 32 bits");
}

std::vector<int64_t> Golden::integers(const std::string& tensor) const {
  if (dtype(tensor) == "int64") return decode(bytes(tensor), cast<int64_t, int64_t>);
  if (dtype(tensor) == "int32") return decode(bytes(tensor), cast<int64_t, int32_t>);
  throw std::runtime_error(tensor + " is " + dtype(tensor) + ", not int32 or int64");
}

}  // namespace moekit::testing
