// select_kv on the CPU. Elements are copied as bits, so one routine serves fp16 and bf16.
#pragma once

#include <cstdint>

#include "kernels/base/cpu/isa.h"
#include "kernels/base/cpu/pool.h"
#include "kernels/sparse_kv/selection.h"

namespace moekit::sparse_kv {

struct Cache {
  const uint16_t* data;
  int64_t row_stride;
  int64_t width;  // Of one head.
};

// All contiguous. `positions` may be null.
struct Gathered {
  uint16_t* k;
  uint16_t* v;
  int32_t* lengths;
  int32_t* positions;
};

void gather(Pool& pool, const InstructionSet& isa, const Selection& selection, const Cache& latent,
            const Cache& rope, const Gathered& out);

}  // namespace moekit::sparse_kv
