// Attention whose query heads share key and value heads.
#include "kernels/decoder/blocks.h"
#include "kernels/decoder/rows.h"

namespace moekit::decoder {
namespace {

struct Layout : Activations {
  Layout(const GroupedAttention& op, int tokens)
      : q(floats(tokens, op.q.rows)),
        k(floats(tokens, op.k.rows)),
        v(floats(tokens, op.v.rows)),
        queries(floats(tokens, op.o.columns)),
        attended(floats(tokens, op.o.columns)) {}

  const size_t q, k, v, queries, attended;
};

void clip(float limit, int count, float* values) {
  for (int i = 0; limit > 0 && i < count; ++i) values[i] = std::clamp(values[i], -limit, limit);
}

// Normalises, clips and rotates a token's heads from `begin` to `end`, which lie `stride` apart in
// `x`. Gives each to `use` once it is in `place(head)`. A norm covers either one head or all.
template <typename Place, typename Use>
void position_heads(const GroupedAttention& op, const Batch& batch, int token, const Norm& norm,
                    const float* x, int stride, int begin, int end, float* work, Place place,
                    Use use) {
  const int size = batch.cache->key_dim;
  const bool covers_all = norm.size > size;
  const float common = covers_all ? inverse_rms(norm, x) : 1;
  const int64_t angles = token * batch.angles_stride;
  for (int head = begin; head < end; ++head) {
    const float* values = x + head * stride;
    apply_norm(norm, covers_all ? common : inverse_rms(norm, values), covers_all ? head * size : 0,
               size, values, work);
    clip(op.clip, size, work);
    float* out = place(head);
    rotate(op.rotary, batch.cos + angles, batch.sin + angles, work, out);
    std::copy(work + op.rotary.size, work + size, out + op.rotary.size);
    use(head);
  }
}

}  // namespace

ScratchSize scratch_for(const GroupedAttention& op, const Batch& batch, int threads) {
  ScratchSize size = cpu_attention::scratch_for(op.softmax, *batch.cache, batch.tokens, threads);
  for (const Linear* linear : {&op.q, &op.k, &op.v, &op.o})
    size.cover(scratch_for(batch.path, *linear, batch.tokens.count));
  size.cover({2 * batch.cache->key_dim * sizeof(float), 0});
  return Layout(op, batch.tokens.count).with(size);
}

void run(Team& team, Scratch memory, const Block& block, const GroupedAttention& op,
         const Batch& batch) {
  const int tokens = batch.tokens.count, heads = op.softmax.heads;
  const int kv_heads = batch.cache->kv_heads, size = batch.cache->key_dim, group = heads / kv_heads;
  // A gated head's query is followed by its gate.
  const int q_stride = op.q.rows / heads;
  const Layout layout(op, tokens);
  const Scratch scratch = layout.rest(memory);
  float *q = at(memory.shared, layout.q), *k = at(memory.shared, layout.k),
        *v = at(memory.shared, layout.v);
  float *queries = at(memory.shared, layout.queries),
        *attended = at(memory.shared, layout.attended);

  multiply(
      team, scratch, batch.path, {{op.q, q}, {op.k, k}, {op.v, v}},
      [&](int token, float* buffer) { return normalized(block.norm, batch.token(token), buffer); },
      tokens);
  prefetch_when_idle(team, cpu_matmul::first_weights(team, {&op.o}));
  team.barrier();

  const int parts = tokens < team.size ? kv_heads : 1;
  team.for_each(int64_t{tokens} * parts, [&](int64_t task) {
    const int64_t token = task / parts;
    const int begin = task % parts, end = begin + kv_heads / parts;
    float *work = at(scratch.own, 0), *key = work + size;
    position_heads(
        op, batch, token, op.q_norm, q + token * op.q.rows, q_stride, begin * group, end * group,
        work, [&](int head) { return queries + (token * heads + head) * size; }, [](int) {});
    position_heads(
        op, batch, token, op.k_norm, k + token * op.k.rows, size, begin, end, work,
        [&](int) { return key; },
        [&](int head) {
          float* value = v + token * op.v.rows + head * size;
          clip(op.clip, size, value);
          if (!batch.cache->store(batch.tokens.sequences[token], head,
                                  batch.tokens.positions[token], key, value)) {
            batch.shared.has_overflowed = true;
          }
        });
  });
  cpu_attention::attend(team, scratch, batch.path, op.softmax, *batch.cache, batch.tokens, queries,
                        attended);

  auto output_of = [&](int64_t token, float* buffer) {
    const float* values = attended + token * op.o.columns;
    for (int head = 0; op.is_gated && head < heads; ++head) {
      gate_by_sigmoid(q + token * op.q.rows + head * q_stride + size, values + head * size, size,
                      buffer + head * size);
    }
    return Row{op.is_gated ? buffer : values, Dtype::kFloat32};
  };
  multiply(team, scratch, batch.path,
           {{op.o, batch.y, batch.hidden, Dtype::kFloat32, block.multiplier, true}}, output_of,
           tokens);
  prefetch_when_idle(team, batch.next_weights);
  team.barrier();
}

}  // namespace moekit::decoder
