// AVX-512 BF16: the VNNI path, with bf16 weights multiplied as they are stored.
#include "kernels/base/cpu/simd/avx512.h"
// The width comes first.
#include "kernels/cpu_matmul/isa/multiply.h"
#include "kernels/cpu_matmul/isa/quantize.h"

namespace moekit::cpu_matmul {
namespace {

struct Bf16Sums : FloatSums {
  static constexpr int kValueBytes = 2;

  static MOEKIT_INLINE F32 add(F32 sum, U8 line, U32 word) {
    return (F32)_mm512_dpbf16_ps((__m512)sum, (__m512bh)line, (__m512bh)word);
  }
};

}  // namespace

void install_avx512_bf16(Microkernels& kernels) {
  FormatKernels& bf16 = kernels_for(kernels, Format::kBf16);
  install_products<Bf16Sums, StoredLines<Format::kBf16>, 8, 8>(bf16);
  install_float_tokens<Dtype::kBfloat16>(bf16);
}

}  // namespace moekit::cpu_matmul
