// Attention inside a job, for the sanitizers and for emulated CPUs.
#include "kernels/cpu_attention/attention.h"

#include <cmath>
#include <cstring>
#include <random>

#include "kernels/base/cpu/pool.h"
#include "tests/tools/check.h"

namespace moekit::cpu_attention {
namespace {

using Floats = std::vector<float>;

struct Shape {
  int group, key_dim, value_dim;
  bool is_latent;
  Dtype dtype;
  int length, tokens, window;
};

constexpr int kBatch = 2, kKvHeads = 2, kMaskedEvery = 7;
constexpr Shape kShapes[] = {
    {1, 80, 80, false, Dtype::kFloat16, 70, 2, 0},
    {2, 64, 64, false, Dtype::kBfloat16, 400, 1, 0},
    {3, 21, 9, false, Dtype::kFloat32, 1, 1, 0},
    {7, 40, 48, false, Dtype::kFloat16, 130, 1, 100},
    {20, 72, 40, true, Dtype::kFloat16, 700, 1, 0},
    {3, 21, 9, false, Dtype::kBfloat16, 150, 140, 30},
    {11, 16, 16, false, Dtype::kFloat32, 75, 75, 0},
};

Floats draw(std::mt19937& rng, size_t count) {
  Floats values(count);
  for (float& value : values) value = rng() % 4096 / 1024.0f - 2;
  return values;
}

// One head's result in double precision, from what the cache holds.
std::vector<double> reference(const Cache& cache, const Attention& op, int sequence, int position,
                              int head, const float* q) {
  Floats key(cache.key_dim), value(cache.value_dim);
  std::vector<double> out(cache.value_dim);
  double sum = std::exp(double{static_cast<const float*>(op.sinks)[head]});
  for (int p = op.window ? std::max(position + 1 - op.window, 0) : 0; p <= position; ++p) {
    if (p % kMaskedEvery == 1) continue;
    cache.load(sequence, head / (op.heads / kKvHeads), p, key.data(), value.data());
    double logit = 0;
    for (int i = 0; i < cache.key_dim; ++i) logit += double{q[i]} * key[i];
    const double weight = std::exp(logit * op.scale);
    sum += weight;
    for (int i = 0; i < cache.value_dim; ++i) out[i] += weight * value[i];
  }
  for (double& entry : out) entry /= sum;
  return out;
}

void check(const InstructionSet& isa, const Shape& s) {
  std::mt19937 rng(s.length);
  Cache cache(kBatch, kKvHeads, s.key_dim, s.value_dim, s.is_latent, s.dtype, isa);
  cache.resize(s.length);
  std::vector<int32_t> sequences, positions;
  std::vector<uint8_t> mask;
  for (int sequence = 0; sequence < kBatch; ++sequence) {
    for (int p = 0; p < s.length; ++p) {
      mask.push_back(p % kMaskedEvery != 1);
      if (p >= s.length - s.tokens) sequences.push_back(sequence), positions.push_back(p);
    }
  }
  const int heads = s.group * kKvHeads, count = positions.size(), width = s.key_dim + s.value_dim;
  const Floats sinks = draw(rng, heads), q = draw(rng, count * heads * s.key_dim);
  const Floats rows = draw(rng, mask.size() * kKvHeads * width), unseen(width, NAN);
  const Attention op{heads, 0.2f, s.window, sinks.data()};
  const Queries queries{count, sequences.data(), positions.data(), mask.data(), s.length};

  Floats outs[2];
  for (int threads : {1, 3}) {
    Floats& out = outs[threads > 1];
    out.assign(count * heads * s.value_dim, NAN);
    const ScratchSize size = scratch_for(op, cache, queries, threads);
    Pool pool(threads);
    Pool::Lease(pool).run_team([&](Team& team) {
      // Stale, and each part on its own and of its exact size, so that ASan sees an overrun.
      const auto allocate = [](size_t bytes) {
        return static_cast<uint8_t*>(
            std::memset(operator new(bytes, std::align_val_t{64}), 255, bytes));
      };
      static uint8_t* shared;
      uint8_t* const own = allocate(size.own);
      if (team.thread == 0) shared = allocate(size.shared);
      team.for_each(mask.size() * kKvHeads, [&](int64_t slot) {
        const int token = slot / kKvHeads;
        const float* key = mask[token] ? &rows[slot * width] : unseen.data();
        cache.store(token / s.length, slot % kKvHeads, token % s.length, key, key + s.key_dim);
      });
      attend(team, {own, shared}, isa, op, cache, queries, q.data(), out.data());
      operator delete(own, std::align_val_t{64});
      if (team.thread == 0) operator delete(shared, std::align_val_t{64});
    });
  }
  for (int row = 0; row < count * heads; ++row) {
    const std::vector<double> expected =
        reference(cache, op, sequences[row / heads], positions[row / heads], row % heads,
                  &q[row * s.key_dim]);
    for (int i = 0; i < s.value_dim; ++i) {
      const float got = outs[0][row * s.value_dim + i];
      CHECK(std::abs(got - expected[i]) < 1e-5, isa.name, ", length ", s.length, ", row ", row,
            ": ", got, " for ", expected[i]);
    }
  }
  CHECK(outs[0] == outs[1], isa.name, ", length ", s.length);
}

TEST(every_width_matches_the_reference_with_any_threads) {
  const InstructionSet* previous = nullptr;
  for (const InstructionSet& isa : instruction_sets()) {
    if (!isa.obstacle.empty() || (previous && previous->simd == isa.simd)) continue;
    for (const Shape& shape : kShapes) check(isa, shape);
    previous = &isa;
  }
}

TEST(a_copy_outlives_its_source_and_keeps_its_tokens) {
  const float one = 1, two = 2;
  auto source = std::make_unique<Cache>(1, 1, 1, 1, false, Dtype::kFloat16, find_isa(""));
  source->resize(100);
  source->store(0, 0, 99, &one, &one);
  Cache copy = source->select({0, 0});
  source->resize(0);
  source.reset();
  copy.release_before(99);
  copy.resize(101);
  copy.store(1, 0, 100, &two, &two);
  Floats keys(4), values(4);
  for (int i = 0; i < 4; ++i) copy.load(i / 2, 0, 99 + i % 2, &keys[i], &values[i]);
  CHECK((keys == Floats{1, 0, 1, 2}) && keys == values);
}

}  // namespace
}  // namespace moekit::cpu_attention
