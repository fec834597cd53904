// The product of each slot's record with its expert's matrix, for any number of tokens.
//
// A tile is some slots of one expert. A warp decodes a step of its strip once, for all of them.

#include "kernels/gpu_experts/cuda/tiled_narrow.cuh"
#include "kernels/gpu_experts/cuda/tiled_wide.cuh"

namespace moekit::gpu_experts {

void TiledCall::run(int device, cudaStream_t stream) const {
  const Gate gate{activation, {scale, gate_limit, up_limit, up_offset, gate_cap, up_cap}};
  const Tiled p{*this, Strips(matrix), gate};
  with_format(matrix.format, [&](auto tag) {
    using F = decltype(tag);
    if (is_wide) return wide::launch<F>(p, stream);
    if constexpr (!std::is_same_v<F, Fp8ByFp8>) return narrow::launch<F>(p, device, stream);
    throw std::runtime_error("e4m3 tokens need wide tiles");
  });
}

MOEKIT_EXPORT_EXPANDED(tiled, TiledCall, MOEKIT_MATRIX_FIELDS(matrix), records, expert_ids, table,
                       output, activation, is_first, is_wide, id_bytes, slots, slots_per_record,
                       experts, ready, scale, gate_limit, up_limit, up_offset, gate_cap, up_cap)

}  // namespace moekit::gpu_experts
