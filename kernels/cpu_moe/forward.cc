#include <string>

#include "kernels/cpu_moe/chunk.h"

namespace moekit::cpu_moe {
namespace {

void check_ids(const Routing& routing, int experts) {
  for (int64_t i = 0; i < routing.tokens * routing.top_k; ++i) {
    const int64_t id = routing.id(i);
    if (id < -1 || id > experts) {
      throw std::invalid_argument("expert_ids must be from -1 to " + std::to_string(experts) +
                                  ", but token " + std::to_string(i / routing.top_k) + " has " +
                                  std::to_string(id));
    }
  }
}

void check_overlap(const Layer& layer, const Call& call) {
  const Routing& routing = call.routing;
  const size_t out_bytes = routing.tokens * layer.spec.hidden * size_of(call.dtype);
  const size_t count = routing.tokens * routing.top_k;
  auto overlaps = [&](const void* data, size_t bytes) {
    const auto begin = reinterpret_cast<uintptr_t>(data),
               out = reinterpret_cast<uintptr_t>(call.out);
    return bytes && begin < out + out_bytes && out < begin + bytes;
  };
  if ((call.x != call.out && overlaps(call.x, out_bytes)) ||
      overlaps(routing.ids, count * (routing.ids_are_64_bit ? 8 : 4)) ||
      overlaps(routing.weights, count * size_of(routing.weight_type))) {
    throw std::invalid_argument("out overlaps an input, which it may only do by being x itself");
  }
}

}  // namespace

void forward(const Layer& layer, Call call, void (*between_chunks)()) {
  if (call.max_len < 1) throw std::invalid_argument("max_len must be positive");
  check_ids(call.routing, layer.spec.experts);
  check_overlap(layer, call);
  call.tiling = resolve(call.tiling, layer);
  // It keeps its memory, so that a call allocates only if it is larger than those before.
  thread_local Chunk kept;
  Chunk& chunk = kept;
  // Even chunks, so that none has too few tokens to keep the cores busy.
  const int64_t tokens = call.routing.tokens;
  for (int64_t first = 0, chunks = divide_up(tokens, call.max_len); chunks > 0; --chunks) {
    if (first && between_chunks) between_chunks();
    const int count = divide_up(tokens - first, chunks);
    const ScratchSize size = chunk.plan(layer, call, first, count);
    Pool::Lease lease(*layer.pool);
    uint8_t* memory = lease.scratch(size.bytes(layer.pool->threads()));
    lease.run([&](int thread) { chunk.run(thread, size.of_thread(memory, thread)); });
    first += count;
  }
}

}  // namespace moekit::cpu_moe
