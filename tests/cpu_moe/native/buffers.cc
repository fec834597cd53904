#include "tests/cpu_moe/native/buffers.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "kernels/formats/read_float.h"

namespace moekit::testing {
namespace {

uint16_t to_float16(float value) {
  const uint32_t sign = bits_of_float(value) >> 16 & 0x8000;
  const uint32_t magnitude = bits_of_float(value) & 0x7fffffff;
  if (magnitude > 0x7f800000) return sign | 0x7e00;
  if (magnitude >= bits_of_float(65520.0f)) return sign | 0x7c00;
  // Beside 0.5, a float's last bit is worth 2^-24, a subnormal's step.
  if (magnitude < bits_of_float(0x1p-14f)) {
    return sign | (bits_of_float(float_from_bits(magnitude) + 0.5f) - bits_of_float(0.5f));
  }
  return sign | (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

constexpr size_t kSentinelBytes = 256;
constexpr uint8_t kSentinel = 0xa5;

size_t page_size() { return sysconf(_SC_PAGESIZE); }
size_t usable_bytes(size_t size) { return round_up(size + kSentinelBytes, page_size()); }

}  // namespace

Guarded::Guarded(size_t size) : size_(size) {
  const size_t usable = usable_bytes(size);
  void* mapping =
      mmap(nullptr, usable + page_size(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED || mprotect(mapping, usable, PROT_READ | PROT_WRITE))
    throw std::bad_alloc();
  mapping_ = static_cast<uint8_t*>(mapping);
  data_ = mapping_ + usable - size;
  std::memset(data_ - kSentinelBytes, kSentinel, kSentinelBytes);
  std::memset(data_, 0xff, size);
}

Guarded::Guarded(const Values& values, Dtype dtype) : Guarded(values.size() * size_of(dtype)) {
  for (size_t i = 0; i < values.size(); ++i) {
    const float value = rounded(values[i], dtype);
    if (dtype == Dtype::kFloat32) data<float>()[i] = value;
    if (dtype == Dtype::kFloat16) data<uint16_t>()[i] = to_float16(value);
    if (dtype == Dtype::kBfloat16) data<uint16_t>()[i] = bits_of_float(value) >> 16;
  }
}

Guarded::~Guarded() {
  if (std::count(data_ - kSentinelBytes, data_, kSentinel) != kSentinelBytes) {
    std::fprintf(stderr, "something wrote before the start of a buffer of %zu bytes\n", size_);
    std::abort();
  }
  munmap(mapping_, usable_bytes(size_) + page_size());
}

Values Guarded::values(Dtype dtype) const {
  Values values(size_ / size_of(dtype));
  for (size_t i = 0; i < values.size(); ++i) values[i] = read_float(data_, dtype, i);
  return values;
}

Values Random::values(size_t count, double scale) {
  // The sum of four bytes, which has mean 510 and this deviation.
  constexpr double kDeviation = 147.8;
  Values values(count);
  for (double& value : values) {
    const uint32_t word = bits_();
    const int sum = (word & 255) + (word >> 8 & 255) + (word >> 16 & 255) + (word >> 24);
    value = static_cast<float>((sum - 510) * (scale / kDeviation));
  }
  return values;
}

double rounded(double value, Dtype dtype) {
  if (dtype == Dtype::kFloat32 || value == 0 || !std::isfinite(value))
    return static_cast<float>(value);
  const bool is_half = dtype == Dtype::kFloat16;
  const int step = std::max(std::ilogb(value), is_half ? -14 : -126) - (is_half ? 10 : 7);
  const double nearest = std::ldexp(std::nearbyint(std::ldexp(value, -step)), step);
  return std::abs(nearest) < (is_half ? 0x1p16 : 0x1p128) ? nearest
                                                          : std::copysign(INFINITY, value);
}

Values rounded(Values values, Dtype dtype) {
  for (double& value : values) value = rounded(value, dtype);
  return values;
}

}  // namespace moekit::testing
