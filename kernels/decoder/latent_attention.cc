// DeepSeek's multi-head latent attention. The cache holds each token's latent and its rotary key.
// kv_b, which would expand those into every head's key and value, is applied to the queries and to
// the results instead.
#include "kernels/decoder/blocks.h"
#include "kernels/decoder/rows.h"

namespace moekit::decoder {
namespace {

struct Layout : Activations {
  Layout(const LatentAttention& op, int tokens)
      : heads(op.softmax.heads),
        rank(op.kv_norm.size),
        value_size(op.o.columns / heads),
        // The part of a key that is not rotated.
        plain_size(op.kv_b.rows / heads - value_size),
        q_size(plain_size + op.rotary.size),
        q_a(floats(tokens, op.q_a.rows)),
        q(op.q_b.rows ? floats(tokens, op.q_b.rows) : q_a),
        kv(floats(tokens, op.kv_a.rows)),
        queries(floats(tokens, heads * op.kv_a.rows)),
        latents(floats(tokens, heads * rank)),
        attended(floats(tokens, op.o.columns)) {}

  // A head's rows of kv_b: the key's, transposed, and the value's.
  Linear to_latent(const LatentAttention& op, int head) const {
    return {nullptr, rows_from(op, head * (plain_size + value_size)), rank, plain_size, {}, true};
  }
  Linear from_latent(const LatentAttention& op, int head) const {
    return {nullptr, rows_from(op, head * (plain_size + value_size) + plain_size), value_size,
            rank};
  }
  static FloatMatrix rows_from(const LatentAttention& op, int row) {
    return {op.kv_b.plain.row(row).data, op.kv_b.plain.dtype, op.kv_b.plain.stride};
  }

  ScratchSize head_scratch(const LatentAttention& op, const Batch& batch) const {
    ScratchSize size = cpu_matmul::scratch_for(batch.path, to_latent(op, 0), batch.tokens.count);
    size.cover(cpu_matmul::scratch_for(batch.path, from_latent(op, 0), batch.tokens.count));
    return size;
  }

  const int heads, rank, value_size, plain_size, q_size;
  const size_t q_a, q, kv, queries, latents, attended;
};

// A head's product is small, so one thread does it, as a team of its own.
void multiply_alone(Scratch scratch, const Batch& batch, const Projection& projection,
                    FloatMatrix x) {
  Counter counters[Team::counters_for(1)];
  Team alone(counters, 0, 1);
  multiply(
      alone, scratch, batch.path, {projection}, [&](int token, float*) { return x.row(token); },
      batch.tokens.count);
}

}  // namespace

ScratchSize scratch_for(const LatentAttention& op, const Batch& batch, int threads) {
  const Layout layout(op, batch.tokens.count);
  ScratchSize size = cpu_attention::scratch_for(op.softmax, *batch.cache, batch.tokens, threads);
  for (const Linear* linear : {&op.q_a, &op.q_b, &op.kv_a, &op.o})
    size.cover(scratch_for(batch.path, *linear, batch.tokens.count));
  size.cover({std::max(op.kv_a.rows * sizeof(float), layout.head_scratch(op, batch).bytes(1)), 0});
  return layout.with(size);
}

void run(Team& team, Scratch memory, const Block& block, const LatentAttention& op,
         const Batch& batch) {
  constexpr Dtype kFloat = Dtype::kFloat32;
  const int tokens = batch.tokens.count, key_size = op.kv_a.rows;
  const Layout layout(op, tokens);
  const int heads = layout.heads, rank = layout.rank;
  const Scratch scratch = layout.rest(memory),
                own = layout.head_scratch(op, batch).of_thread(scratch.own, 0);
  float *q_a = at(memory.shared, layout.q_a), *q = at(memory.shared, layout.q),
        *kv = at(memory.shared, layout.kv);
  float *queries = at(memory.shared, layout.queries), *latents = at(memory.shared, layout.latents);
  float* attended = at(memory.shared, layout.attended);

  multiply(
      team, scratch, batch.path, {{op.q_a, q_a}, {op.kv_a, kv}},
      [&](int token, float* buffer) { return normalized(block.norm, batch.token(token), buffer); },
      tokens);
  prefetch_when_idle(team, cpu_matmul::first_weights(team, {&op.q_b}));
  team.barrier();
  multiply(
      team, scratch, batch.path, {{op.q_b, q}},
      [&](int64_t token, float* buffer) {
        return normalized(op.q_norm, q_a + token * op.q_a.rows, buffer);
      },
      tokens);
  team.barrier();

  team.for_each(tokens, [&](int64_t token) {
    const float *cos = batch.cos + token * batch.angles_stride,
                *sin = batch.sin + token * batch.angles_stride;
    float* key = at(scratch.own, 0);
    normalized(op.kv_norm, kv + token * key_size, key);
    rotate(op.rotary, cos, sin, kv + token * key_size + rank, key + rank);
    if (!batch.cache->store(batch.tokens.sequences[token], 0, batch.tokens.positions[token], key,
                            nullptr)) {
      batch.shared.has_overflowed = true;
    }
    for (int64_t i = token * heads; i < (token + 1) * heads; ++i) {
      rotate(op.rotary, cos, sin, q + i * layout.q_size + layout.plain_size,
             queries + i * key_size + rank);
    }
  });
  team.for_each(heads, [&](int head) {
    multiply_alone(own, batch,
                   {layout.to_latent(op, head), queries + head * key_size, heads * key_size},
                   {q + head * layout.q_size, kFloat, heads * layout.q_size});
  });
  cpu_attention::attend(team, scratch, batch.path, op.softmax, *batch.cache, batch.tokens, queries,
                        latents);
  prefetch_when_idle(team, cpu_matmul::first_weights(team, {&op.o}));
  team.for_each(heads, [&](int head) {
    multiply_alone(
        own, batch,
        {layout.from_latent(op, head), attended + head * layout.value_size, op.o.columns},
        {latents + head * rank, kFloat, heads * rank});
  });

  multiply(
      team, scratch, batch.path, {{op.o, batch.y, batch.hidden, kFloat, block.multiplier, true}},
      [&](int64_t token, float*) { return Row{attended + token * op.o.columns, kFloat}; }, tokens);
  prefetch_when_idle(team, batch.next_weights);
  team.barrier();
}

}  // namespace moekit::decoder
