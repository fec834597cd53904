#include "kernels/decoder/step.h"

#include <cstring>

#include "kernels/decoder/blocks.h"
#include "kernels/decoder/rows.h"

namespace moekit::decoder {
namespace {

// Calls `visit(index, batch)` for each block, and then with the number of blocks for the head.
// Once no attention is left, only the tokens that the head takes matter: `select` moves them up.
template <typename Select, typename Visit>
void walk(const Decoder& decoder, const Step& step, Batch batch, Select select, Visit visit) {
  size_t caches = 0;
  for (size_t index = 0; index <= decoder.blocks.size(); ++index) {
    if (decoder.head.rows && caches == step.caches.size() && batch.tokens.count > step.outputs) {
      if (step.outputs == 0) return;
      select();
      batch.tokens.count = step.outputs;
    }
    if (index < decoder.blocks.size() &&
        !std::holds_alternative<FeedForward>(decoder.blocks[index].op)) {
      batch.cache = step.caches[caches++];
    }
    visit(index, batch);
  }
}

}  // namespace

bool run(Pool& pool, const Path& path, const Decoder& decoder, const Step& step) {
  // It keeps its memory, so that a step allocates only if it is larger than those before.
  thread_local Shared kept;
  Shared& shared = kept;
  shared.has_overflowed = false;
  const Batch first{path,     shared,   decoder.hidden,     step.x,  step.y, step.tokens,
                    step.cos, step.sin, step.angles_stride, nullptr, {}};
  const std::vector<Block>& blocks = decoder.blocks;

  ScratchSize size = scratch_for(path, decoder.head, step.outputs);
  walk(
      decoder, step, first, [] {},
      [&](size_t index, const Batch& batch) {
        if (index == blocks.size()) return;
        std::visit([&](const auto& op) { size.cover(scratch_for(op, batch, pool.threads())); },
                   blocks[index].op);
      });

  Pool::Lease lease(pool);
  uint8_t* memory = lease.scratch(size.bytes(pool.threads()));
  lease.run_team([&](Team& team) {
    const Scratch scratch = size.of_thread(memory, team.thread);
    auto select = [&] {
      team.barrier([&] {
        for (int64_t i = 0; i < step.outputs; ++i) {
          std::memmove(step.y + i * decoder.hidden, first.token(step.output_tokens[i]),
                       decoder.hidden * sizeof(float));
        }
      });
    };
    walk(decoder, step, first, select, [&](size_t index, Batch& batch) {
      if (index == blocks.size()) {
        auto input = [&](int token, float* buffer) {
          return normalized(decoder.final_norm, batch.token(token), buffer);
        };
        return multiply(
            team, scratch, path,
            {{decoder.head, step.logits, decoder.head.rows, Dtype::kFloat32, decoder.logit_scale}},
            input, step.outputs);
      }
      batch.next_weights = index + 1 == blocks.size()
                               ? cpu_matmul::first_weights(team, {&decoder.head})
                               : std::visit([&](const auto& op) { return first_weights(team, op); },
                                            blocks[index + 1].op);
      std::visit([&](const auto& op) { run(team, scratch, blocks[index], op, batch); },
                 blocks[index].op);
    });
  });
  return !shared.has_overflowed;
}

}  // namespace moekit::decoder
