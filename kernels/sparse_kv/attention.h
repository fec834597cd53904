// selected_attention on the CPU. It reads the rows in place, with cpu_attention's kernels.
#pragma once

#include "kernels/formats/dtype.h"
#include "kernels/sparse_kv/gather.h"

namespace moekit::sparse_kv {

// `q` is [batch * queries][heads][rank + rope] and `out` [batch * queries][heads][rank]. They have
// the cache's dtype.
void attend(Pool& pool, const InstructionSet& isa, const Selection& selection, const Cache& latent,
            const Cache& rope, Dtype dtype, int heads, float scale, const void* q, void* out);

}  // namespace moekit::sparse_kv
