// Vector types, and the primitives that each vector width defines.
//
// A kernel is written once on these, and compiled for each ISA by a file that first includes
// portable.h, neon.h, avx2.h or avx512.h. All that such a file holds is in an anonymous namespace
// and uses no inline function of the standard library, or the linker could hand AVX-512 code to a
// CPU without it.
//
// A float result has the same bits at every width unless it uses multiply_add or sums across lanes.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#define MOEKIT_INLINE inline __attribute__((always_inline))
#define MOEKIT_UNROLL _Pragma("GCC unroll 16")

namespace moekit {
namespace {

constexpr int kVectorBytes = MOEKIT_VECTOR_BYTES;
constexpr int kLanes = kVectorBytes / 4;

using F32 = float __attribute__((vector_size(kVectorBytes)));
using I32 = int32_t __attribute__((vector_size(kVectorBytes)));
using U32 = uint32_t __attribute__((vector_size(kVectorBytes)));
using I16 = int16_t __attribute__((vector_size(kVectorBytes)));
using U16 = uint16_t __attribute__((vector_size(kVectorBytes)));
using I8 = int8_t __attribute__((vector_size(kVectorBytes)));
using U8 = uint8_t __attribute__((vector_size(kVectorBytes)));

// One 16-bit value for each lane.
inline U32 load_widened(const void* source);
inline void store_low_halves(void* target, U32 values);
inline F32 load_float16(const void* source);
inline void store_float16(void* target, F32 values);
// The values of four vectors, each from -128 to 127, as bytes in order.
inline I8 narrow(I32 a, I32 b, I32 c, I32 d);
// Each 16 bytes of `indices`, all below 16, select from the same 16 bytes of `tables`.
inline U8 lookup(U8 tables, U8 indices);
inline F32 multiply_add(F32 a, F32 b, F32 sum);

template <typename T>
MOEKIT_INLINE T load(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <typename T>
MOEKIT_INLINE void store(void* target, T value) {
  std::memcpy(target, &value, sizeof value);
}

template <typename To, typename From>
MOEKIT_INLINE To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

MOEKIT_INLINE U32 broadcast_word(const void* source) { return U32{} + load<uint32_t>(source); }

MOEKIT_INLINE F32 splat(float value) { return (F32)broadcast_word(&value); }

template <typename T>
MOEKIT_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <typename T>
MOEKIT_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <int kDistance, typename Vector, size_t... kLane>
MOEKIT_INLINE Vector swap_lanes(Vector v, std::index_sequence<kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(v, v, (kLane ^ kDistance)...);
#else
  return __builtin_shuffle(v, U32{(kLane ^ kDistance)...});
#endif
}

// Lane i gets lane i ^ kDistance.
template <int kDistance, typename Vector>
MOEKIT_INLINE Vector swap_lanes(Vector v) {
  return swap_lanes<kDistance>(v, std::make_index_sequence<kLanes>());
}

// Lane i gets the sum of all lanes that equal i modulo kPeriod.
template <int kPeriod = 1, typename Integers>
MOEKIT_INLINE Integers sum_lanes(Integers v) {
  if constexpr (kPeriod >= kLanes) {
    return v;
  } else {
    return sum_lanes<2 * kPeriod>(v + swap_lanes<kPeriod>(v));
  }
}

template <int kDistance = 1>
MOEKIT_INLINE int32_t largest_lane(I32 v) {
  if constexpr (kDistance >= kLanes) {
    return v[0];
  } else {
    return largest_lane<2 * kDistance>(larger(v, swap_lanes<kDistance>(v)));
  }
}

MOEKIT_INLINE I16 even_bytes(U32 words) { return (I16)((U16)words << 8) >> 8; }
MOEKIT_INLINE I16 odd_bytes(U32 words) { return (I16)words >> 8; }

// As integers these order like the magnitudes, with infinity and NaN on top.
MOEKIT_INLINE I32 magnitude_bits(F32 v) { return (I32)v & INT32_MAX; }

constexpr int32_t kInfinityBits = 0x7f800000;

// Adding this leaves a small float's nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

MOEKIT_INLINE I32 round_to_int(F32 v) { return (I32)((U32)(v + kRounder) - (U32)splat(kRounder)); }

MOEKIT_INLINE F32 to_float(I32 v) { return __builtin_convertvector(v, F32); }

}  // namespace
}  // namespace moekit
