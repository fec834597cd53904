// Four lanes with no intrinsics: SSE2 on x86-64, NEON on aarch64.
#include "kernels/collectives/codec_kernel.h"

namespace moekit::collectives {
namespace {

struct Portable : Lanes<4> {
  using Half = Minifloat<Lanes<4>, 5, 10>;

  template <typename T>
  static MOEKIT_INLINE Ints widen(const uint8_t* from) {
    typedef T Narrow __attribute__((vector_size(4 * sizeof(T))));
    return __builtin_convertvector(load<Narrow>(from), Ints);
  }

  template <typename T>
  static MOEKIT_INLINE void narrow(uint8_t* to, Ints value) {
    typedef T Narrow __attribute__((vector_size(4 * sizeof(T))));
    store(to, __builtin_convertvector(value, Narrow));
  }

  static Ints load_int8(const uint8_t* from) { return widen<int8_t>(from); }
  static Ints load_uint16(const uint8_t* from) { return widen<uint16_t>(from); }
  static Floats load_float16(const uint8_t* from) { return Half::decode(load_uint16(from)); }

  static Floats load_e4m3(const uint8_t* from) {
    return Minifloat<Lanes<4>, 4, 3>::decode(widen<uint8_t>(from));
  }

  static Floats load_e5m2(const uint8_t* from) {
    return Minifloat<Lanes<4>, 5, 2>::decode(widen<uint8_t>(from));
  }

  static void store_uint8(uint8_t* to, Ints a, Ints b, Ints c, Ints d) {
    narrow<uint8_t>(to, a);
    narrow<uint8_t>(to + 4, b);
    narrow<uint8_t>(to + 8, c);
    narrow<uint8_t>(to + 12, d);
  }

  static void store_uint16(uint8_t* to, Ints a, Ints b) {
    narrow<uint16_t>(to, a);
    narrow<uint16_t>(to + 8, b);
  }

  static void store_float16(uint8_t* to, Floats value) {
    constexpr int32_t kHalfNan = 0x7e00;
    narrow<uint16_t>(to, value == value ? Half::encode<Half::kFirstSpecial>(value) : kHalfNan);
  }

  static int32_t maximum(Ints value) {
    const int32_t low = value[0] > value[1] ? value[0] : value[1];
    const int32_t high = value[2] > value[3] ? value[2] : value[3];
    return low > high ? low : high;
  }
};

}  // namespace

void run_portable(const Job& job, int64_t first, int64_t last) {
  run_with<Portable>(job, first, last);
}

}  // namespace moekit::collectives
