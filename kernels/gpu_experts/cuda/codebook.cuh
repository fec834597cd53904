// The constants of formats/codebook.h on the GPU, and the lookup of nibbles in a table.
#pragma once

#include "kernels/formats/codebook_values.h"
#include "kernels/formats/layout.h"
#include "kernels/gpu_experts/cuda/instructions.cuh"

namespace moekit::gpu_experts {

struct alignas(16) Codebook {
  uint8_t tables[16][16];       // int4's levels.
  uint8_t negated[kSigns / 8];  // A bit for each of the rotation's signs, lowest first.

  // The 8 signs from `first`, a multiple of 8.
  __device__ uint32_t signs(int first) const { return negated[first % kSigns / 8]; }
  __device__ uint4 table(int index) const { return reinterpret_cast<const uint4*>(tables)[index]; }
};

static constexpr Codebook make_codebook() {
  Codebook book{};
  for (int i = 0; i < 256; ++i) book.tables[i / 16][i % 16] = kInt4Tables[i / 16][i % 16];
  const RotationSigns signs = make_signs();
  for (unsigned i = 0; i < kSigns; ++i) book.negated[i / 8] |= (signs.sign[i] < 0) << i % 8;
  return book;
}

static __device__ const Codebook kCodebook = make_codebook();

// The first warp starts to copy the codebook. Wait for the copies, and then for the block.
__device__ __forceinline__ void copy_codebook(Codebook& shared) {
  if (threadIdx.x >= sizeof(Codebook) / 16 || threadIdx.y > 0) return;
  ptx::copy_16(ptx::shared_address(&shared) + threadIdx.x * 16,
               reinterpret_cast<const uint4*>(&kCodebook) + threadIdx.x, true);
}

// The table's byte for each nibble of a word, lowest first. For a word of a line, that is the
// columns 0, 4, 1, 5 and then 2, 6, 3, 7.
//
// The table's bytes must be below 128. Then the half of it that a nibble does not name gives zero.
__device__ __forceinline__ uint2 look_up_7_bits(uint4 table, uint32_t nibbles) {
  const auto four = [&](uint32_t low, uint32_t high) {
    return permute(table.x, table.y, low) + permute(table.z, table.w, high);
  };
  const uint32_t flipped = nibbles ^ 0x88888888;
  // A dot product shifts on the multiplier's pipe, since the permutations fill the other one.
  const auto top = [](uint32_t word) { return __dp2a_lo(word, 0x100u, 0u); };
  return {four(nibbles, flipped), four(top(nibbles), top(flipped))};
}

// The same for a table of any bytes.
__device__ __forceinline__ uint2 look_up(uint4 table, uint32_t nibbles) {
  const auto four = [&](uint32_t selector, uint32_t is_high) {
    return (permute(table.x, table.y, selector) & ~is_high) |
           (permute(table.z, table.w, selector) & is_high);
  };
  // The shift makes each low nibble's top bit a byte's sign, as each high nibble's already is.
  const uint32_t low_bits = nibbles & 0x77777777, shifted = nibbles << 4;
  return {four(low_bits, permute(shifted, nibbles, 0xd9c8)),
          four(low_bits >> 16, permute(shifted, nibbles, 0xfbea))};
}

}  // namespace moekit::gpu_experts
