// The portable path: no intrinsics, so it runs on any little-endian CPU.
#define MOEKIT_PORTABLE

#include "kernels/base/cpu/simd/portable.h"
// The width comes first.
#include "kernels/cpu_matmul/isa/install.h"

namespace moekit::cpu_matmul {
namespace {

struct Scalar {
  // Tokens in a tile: of plain lines, of int8 lines, and of lines decoded in registers.
  static constexpr int kTokens = 2, kInt8Tokens = 2, kDecodingTokens = 2;
  // Whether dot() takes line bytes above 127 as unsigned.
  static constexpr bool kUnsignedWeights = true;
  // Whether dot() needs the first two products, and the last two, to sum within 16 bits.
  static constexpr bool kShortPairs = true;
  // Whether there are dot_pairs() and add_pairs(), which keep two 16-bit sums in each lane.
  static constexpr bool kPairSums = false;

  // Adds to each lane the products of its four bytes of `line` and four signed bytes of `word`.
  static MOEKIT_INLINE U32 dot(U32 sum, U8 line, U32 word) {
    const U32 pairs =
        (U32)(((U16)line & 255) * (U16)even_bytes(word) + ((U16)line >> 8) * (U16)odd_bytes(word));
    return sum + (U32)((I32)(pairs << 16) >> 16) + (U32)((I32)pairs >> 16);
  }
};

}  // namespace

void install_scalar(Microkernels& kernels) { install_all<Scalar>(kernels); }

}  // namespace moekit::cpu_matmul
