// Each kind of block, as an op inside the step's job.
#pragma once

#include "kernels/decoder/description.h"

namespace moekit::decoder {

// What the threads of a step share.
struct Shared {
  cpu_moe::Chunk chunk;
  std::atomic<bool> has_overflowed{false};
};

// What a block works on. It adds its result to `y`, which may be `x`; both are [tokens][hidden].
struct Batch {
  const Path& path;
  Shared& shared;
  int hidden;
  const float* x;
  float* y;
  // For attention only: each token's place, its [rotary size / 2] angles, and the block's cache.
  cpu_attention::Queries tokens;
  const float *cos, *sin;
  int64_t angles_stride;
  cpu_attention::Cache* cache;
  // What the thread reads first after this block.
  Span next_weights;

  const float* token(int index) const { return x + int64_t{index} * hidden; }
};

// A block keeps its activations at the start of the shared scratch, and gives its ops the rest.
struct Activations : Offsets {
  size_t floats(int tokens, int64_t width) { return take(tokens * width * sizeof(float)); }
  Scratch rest(Scratch scratch) const { return {scratch.own, scratch.shared + size}; }
  ScratchSize with(ScratchSize ops) const { return {ops.own, ops.shared + size}; }
};

inline void prefetch_when_idle(Team& team, Span weights) {
  // More would push the start out of a small L2 cache, and gains nothing with a large one.
  team.prefetch_when_idle(weights.data, std::min<size_t>(weights.bytes, 256 << 10));
}

// `scratch_for` also makes room for what `run` would otherwise allocate. `run` ends with a barrier.
ScratchSize scratch_for(const GroupedAttention&, const Batch&, int threads);
ScratchSize scratch_for(const LatentAttention&, const Batch&, int threads);
ScratchSize scratch_for(const FeedForward&, const Batch&, int threads);
void run(Team&, Scratch, const Block&, const GroupedAttention&, const Batch&);
void run(Team&, Scratch, const Block&, const LatentAttention&, const Batch&);
void run(Team&, Scratch, const Block&, const FeedForward&, const Batch&);

inline Span first_weights(const Team& team, const GroupedAttention& op) {
  return cpu_matmul::first_weights(team, {&op.q, &op.k, &op.v});
}
inline Span first_weights(const Team& team, const LatentAttention& op) {
  return cpu_matmul::first_weights(team, {&op.q_a, &op.kv_a});
}
inline Span first_weights(const Team& team, const FeedForward& op) {
  return op.gate.rows ? cpu_matmul::first_weights(team, {&op.gate, &op.up})
                      : cpu_matmul::first_weights(team, {&op.router.logits});
}

}  // namespace moekit::decoder
