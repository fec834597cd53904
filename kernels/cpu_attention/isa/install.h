// The kernels of the ISA that this is compiled for.
#pragma once

#include "kernels/cpu_attention/isa/narrow.h"
#include "kernels/cpu_attention/isa/wide.h"

namespace moekit::cpu_attention {
namespace {

// A constant, so that no code of the ISA runs on loading.
template <int kRegisters>
constexpr Kernels kernels_with() {
  using Many = Wide<kRegisters>;
  return {kNarrowRows,
          {start_narrow, add_narrow, finish_narrow},
          {Many::start, Many::add, Many::finish},
          prefetch_block,
          merge,
          encode,
          decode};
}

}  // namespace
}  // namespace moekit::cpu_attention
