// Four lanes with no intrinsics: SSE2 on x86-64, NEON on aarch64.
#include "kernels/base/cpu/simd/portable.h"
// The width comes first.
#include "kernels/collectives/codec_kernel.h"

namespace moekit::collectives {
namespace {

struct Portable {
  template <typename T>
  static MOEKIT_INLINE I32 widen(const uint8_t* from) {
    typedef T Narrow __attribute__((vector_size(4 * sizeof(T))));
    return __builtin_convertvector(load<Narrow>(from), I32);
  }

  template <typename T>
  static MOEKIT_INLINE void narrow(uint8_t* to, I32 value) {
    typedef T Narrow __attribute__((vector_size(4 * sizeof(T))));
    store(to, __builtin_convertvector(value, Narrow));
  }

  static I32 load_int8(const uint8_t* from) { return widen<int8_t>(from); }

  static F32 load_e4m3(const uint8_t* from) {
    return Minifloat<4, 3>::decode(widen<uint8_t>(from));
  }

  static F32 load_e5m2(const uint8_t* from) {
    return Minifloat<5, 2>::decode(widen<uint8_t>(from));
  }

  static void store_uint8(uint8_t* to, I32 a, I32 b, I32 c, I32 d) {
    narrow<uint8_t>(to, a);
    narrow<uint8_t>(to + 4, b);
    narrow<uint8_t>(to + 8, c);
    narrow<uint8_t>(to + 12, d);
  }

  static void store_uint16(uint8_t* to, I32 a, I32 b) {
    narrow<uint16_t>(to, a);
    narrow<uint16_t>(to + 8, b);
  }
};

}  // namespace

void run_portable(const Job& job, int64_t first, int64_t last) {
  run_with<Portable>(job, first, last);
}

}  // namespace moekit::collectives
