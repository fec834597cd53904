// bf16 weights, widened as they are read, times float32 tokens.
#pragma once

#include "kernels/cpu_matmul/isa/multiply.h"
#include "kernels/cpu_matmul/isa/pack.h"
#include "kernels/formats/read_float.h"

namespace moekit::cpu_matmul {
namespace {

struct WidenedBf16Lines : PairedLines {
  explicit WidenedBf16Lines(const Product& p) : PairedLines{lines_of<Format::kBf16>(p)} {}
  MOEKIT_INLINE void decode(int offset, U8& first, U8& second) const {
    const U32 pairs = load<U32>(lines + offset);
    first = (U8)(pairs << 16);
    second = (U8)(pairs & 0xffff0000);
  }
};

inline int pack_bf16(const Row* rows, int columns, void* work, uint8_t* strip) {
  // From here on a float rounds to infinity.
  constexpr float kOverflow = 0x1.ffp127f;
  const int depth = depth_of(columns);
  uint8_t* panel = pack_panel(work, depth);
  for (int row = 0; row < kStripRows; ++row) {
    const float largest =
        convert_row<Dtype::kBfloat16>(rows[row], columns, panel + row * kBlockBytes, kPackStride);
    if (!(largest < kOverflow)) return row;
  }
  panel_to_lines(panel, depth * 2 / kBlockBytes, 0, strip);
  return -1;
}

inline void unpack_bf16(const uint8_t* strip, const GroupCode&, int depth, int row, float* out) {
  for (int k = 0; k < depth; ++k) {
    out[k] = read_float(strip + k / 2 * kLineBytes + row * 4, Dtype::kBfloat16, k % 2);
  }
}

template <typename Isa>
void install_format(FormatKernels& kernels, FormatTag<Format::kBf16>) {
  install_products<FloatSums, WidenedBf16Lines, Isa::kDecodingTokens, Isa::kTokens>(kernels);
  install_float_tokens<Dtype::kFloat32>(kernels);
  kernels.pack = pack_bf16;
  kernels.unpack = unpack_bf16;
}

}  // namespace
}  // namespace moekit::cpu_matmul
