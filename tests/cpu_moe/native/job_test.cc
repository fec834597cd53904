// Ops inside a job that their caller started: the same bits, in the caller's scratch, and no
// allocation.
#include <cstdlib>

#include "kernels/cpu_matmul/linear.h"
#include "tests/cpu_moe/native/problem.h"
#include "tests/tools/check.h"

std::atomic<int64_t> allocations{0};

void* operator new(size_t bytes) {
  ++allocations;
  return std::malloc(bytes);
}
void* operator new(size_t bytes, std::align_val_t alignment) {
  ++allocations;
  return std::aligned_alloc(size_t(alignment), moekit::round_up(bytes, size_t(alignment)));
}
void operator delete(void* data) noexcept { std::free(data); }
void operator delete(void* data, size_t) noexcept { std::free(data); }
void operator delete(void* data, size_t, std::align_val_t) noexcept { std::free(data); }

namespace moekit::testing {
namespace {

using namespace cpu_moe;

void check_one_job(Format format, int threads, int tokens, bool has_one_expert) {
  constexpr int kHidden = 96, kRows = 70, kTopK = 3;
  Problem p = random_problem(format, {tokens, 5, kTopK, kHidden, 64}, tokens);
  p.dtype = Dtype::kFloat32;
  p.accumulate_into.clear();
  if (has_one_expert) {
    p.ids.assign(p.ids.size(), 2);
    p.routing_weights.assign(p.ids.size(), 0.5);
  }
  const auto pool = std::make_shared<Pool>(threads);
  const auto layer = build(p, find_path(""), pool);
  Matrix matrix({Format::kInt8, kRows, kHidden}, find_path(""), pool);
  const Guarded weights(Random(1).values(kRows * kHidden), p.dtype);
  const FloatMatrix source{weights.data(), p.dtype, kHidden};
  matrix.pack(0, &source);
  const Linear linear{&matrix, {}, kRows, kHidden};

  const Guarded x(p.x, p.dtype), routing(p.routing_weights, p.dtype), y(p.x.size() * sizeof(float));
  const Guarded together(tokens * kRows * sizeof(float)), alone(tokens * kRows * sizeof(float));
  Call call{x.data(),
            y.data(),
            p.dtype,
            {tokens, kTopK, p.ids.data(), true, routing.data()},
            false,
            tokens,
            resolve({}, *layer)};
  Chunk chunk;
  ScratchSize size = chunk.reserve(*layer, call.tiling, tokens, kTopK);
  size.cover(scratch_for(matrix.path, linear, tokens));
  const Guarded memory(size.bytes(threads));
  ScratchSize needed;
  auto input = [&](int token, float*) {
    return FloatMatrix{y.data(), p.dtype, kHidden}.row(token);
  };

  const int64_t before = allocations;
  Pool::Lease(*pool).run_team([&](Team& team) {
    const Scratch scratch = size.of_thread(memory.data(), team.thread);
    for (int round = 0; round < 2; ++round) {
      team.barrier([&] { needed = chunk.plan(*layer, call, 0, tokens); });
      chunk.run(team.thread, scratch);
      team.barrier();
      multiply(team, scratch, matrix.path, {{linear, together.data()}}, input, tokens);
    }
  });
  const int64_t made = allocations - before;
  CHECK(made == 0, made, " allocations");
  CHECK(needed.own <= size.own && needed.shared <= size.shared);
  CHECK(same_bits(y.values(p.dtype), run(*layer, p)));
  Pool one(1);
  Pool::Lease(one).run_team([&](Team& team) {
    multiply(team, size.of_thread(memory.data(), 0), matrix.path, {{linear, alone.data()}}, input,
             tokens);
  });
  CHECK(same_bits(together.values(p.dtype), alone.values(p.dtype)));
}

TEST(experts_and_a_dense_layer_share_a_job) {
  for (int format = 0; format < kFormats; ++format) {
    for (const int tokens : {1, 7, 300}) {
      check_one_job(Format(format), 2, tokens, false);
      check_one_job(Format(format), 5, tokens, true);
    }
  }
}

}  // namespace
}  // namespace moekit::testing
