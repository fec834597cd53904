// Memory that notices a stray access, and values to fill it with.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "kernels/formats/layout.h"

namespace moekit::testing {

using Values = std::vector<double>;

constexpr Dtype kDtypes[] = {Dtype::kFloat32, Dtype::kFloat16, Dtype::kBfloat16};

// Exactly `size` bytes of all ones, which is NaN in every float type. They end at a page that
// cannot be touched, and follow a sentinel that is checked at the end. Unlike ASan, this also sees
// assembly and tile loads.
class Guarded {
 public:
  explicit Guarded(size_t size);
  // Holds the values, rounded to `dtype`.
  Guarded(const Values& values, Dtype dtype);
  Guarded(const Guarded&) = delete;
  ~Guarded();

  template <typename T = uint8_t>
  T* data() const {
    return reinterpret_cast<T*>(data_);
  }
  std::vector<uint8_t> bytes() const { return {data_, data_ + size_}; }
  Values values(Dtype dtype) const;

 private:
  const size_t size_;
  uint8_t *mapping_, *data_;
};

// Seeded, and the same with every standard library.
class Random {
 public:
  explicit Random(uint32_t seed) : bits_(seed) {}

  int below(int limit) { return bits_() % limit; }
  template <typename T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }
  // Bell-shaped, with an RMS of `scale`.
  Values values(size_t count, double scale = 1);

 private:
  std::mt19937 bits_;
};

// The nearest value that `dtype` holds, ties to even.
double rounded(double value, Dtype dtype);
Values rounded(Values values, Dtype dtype);

}  // namespace moekit::testing
