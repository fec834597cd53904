// Routed experts, a dense MLP, or both.
#include "kernels/decoder/blocks.h"
#include "kernels/decoder/rows.h"

namespace moekit::decoder {
namespace {

// Up to this many tokens are routed by one thread, which costs less than a barrier.
constexpr int kSerialTokens = 4;

struct Layout : Activations {
  Layout(const FeedForward& op, int tokens)
      : gate(floats(tokens, op.gate.rows)),
        up(floats(tokens, op.up.rows)),
        shared_gate(floats(tokens, op.shared_gate.rows)),
        logits(floats(tokens, op.router.logits.rows)),
        ids(floats(tokens, op.router.top_k)),
        weights(floats(tokens, op.router.top_k)) {}

  const size_t gate, up, shared_gate, logits, ids, weights;
};

}  // namespace

ScratchSize scratch_for(const FeedForward& op, const Batch& batch, int) {
  const int tokens = batch.tokens.count;
  ScratchSize size{(2 * op.router.logits.rows + op.router.groups) * sizeof(float), 0};
  for (const Linear* linear : {&op.gate, &op.up, &op.down, &op.shared_gate, &op.router.logits}) {
    size.cover(scratch_for(batch.path, *linear, tokens));
  }
  if (op.experts)
    size.cover(batch.shared.chunk.reserve(*op.experts, op.tiling, tokens, op.router.top_k));
  return Layout(op, tokens).with(size);
}

void run(Team& team, Scratch memory, const Block& block, const FeedForward& op,
         const Batch& batch) {
  const int tokens = batch.tokens.count, top_k = op.router.top_k;
  const Layout layout(op, tokens);
  const Scratch scratch = layout.rest(memory);
  float *gate = at(memory.shared, layout.gate), *up = at(memory.shared, layout.up);
  float *shared_gate = at(memory.shared, layout.shared_gate),
        *logits = at(memory.shared, layout.logits);
  float* weights = at(memory.shared, layout.weights);
  int32_t* ids = at<int32_t>(memory.shared, layout.ids);
  auto input = [&](int token, float* buffer) {
    return normalized(block.norm, batch.token(token), buffer);
  };

  multiply(
      team, scratch, batch.path,
      {{op.gate, gate}, {op.up, up}, {op.shared_gate, shared_gate}, {op.router.logits, logits}},
      input, tokens);
  team.prefetch_when_idle(nullptr, 0);
  if (op.experts) {
    auto route_token = [&](int64_t token) {
      route(op.router, logits + token * op.router.logits.rows, block.multiplier, at(scratch.own, 0),
            ids + token * top_k, weights + token * top_k);
    };
    if (tokens > kSerialTokens) {
      team.barrier();
      for (int64_t token; (token = team.claim(tokens)) >= 0;) route_token(token);
    }
    team.barrier([&] {
      for (int token = 0; tokens <= kSerialTokens && token < tokens; ++token) route_token(token);
      const cpu_moe::Routing routing{tokens, top_k, ids, false, weights};
      batch.shared.chunk.plan(*op.experts,
                              {nullptr, batch.y, Dtype::kFloat32, routing, true, tokens, op.tiling},
                              0, tokens);
    });
    // It reads every token before it writes any, so y may be x.
    batch.shared.chunk.run(team.thread, scratch, input);
  }
  if (op.down.rows) {
    prefetch_when_idle(team, cpu_matmul::first_weights(team, {&op.down}));
    team.barrier();
    auto activated = [&](int64_t token, float* buffer) {
      float factor = 1;
      if (op.shared_gate.rows) gate_by_sigmoid(shared_gate + token, nullptr, 1, &factor);
      activate(op.activation, gate + token * op.gate.rows, up + token * op.up.rows, factor,
               op.up.rows, buffer);
      return Row{buffer, Dtype::kFloat32};
    };
    multiply(team, scratch, batch.path,
             {{op.down, batch.y, batch.hidden, Dtype::kFloat32, block.multiplier, true}}, activated,
             tokens);
  }
  prefetch_when_idle(team, batch.next_weights);
  team.barrier();
}

}  // namespace moekit::decoder
