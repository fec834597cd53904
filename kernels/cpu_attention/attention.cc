#include "kernels/cpu_attention/attention.h"

#include <cmath>

#include "kernels/cpu_attention/schedule.h"
#include "kernels/formats/read_float.h"

namespace moekit::cpu_attention {
namespace {

static_assert(Cache::kPageTokens <= kBlockKeys);

Problem problem_of(const Attention& op, const Cache& cache, const float* q, float* out) {
  return {cache.dtype,
          Dtype::kFloat32,
          cache.key_dim,
          /*tail_dim=*/0,
          cache.value_dim,
          cache.value_offset,
          /*is_padded=*/true,
          op.scale,
          op.window ? op.window : INT32_MAX,
          q,
          out,
          caches().read_runs};
}

// Neighbouring rows of one sequence, which make a tile with each KV head. Rows are numbered by
// query, then by head within the group that shares a KV head.
struct Span {
  int64_t first;
  int rows, sequence;
  KeyRange keys;
};

class CausalWork final : public Work {
 public:
  CausalWork(const Kernels& kernels, const Problem& problem, const Attention& op,
             const Cache& cache, const Queries& queries, Span* spans)
      : op_(op),
        cache_(cache),
        queries_(queries),
        group_(op.heads / cache.kv_heads),
        spans_(spans) {
    const int64_t keys = std::min(cache.length() - cache.start(), problem.window);
    const int most_rows = choose_tile_rows(int64_t{queries.count} * op.heads, keys);
    int64_t count = 0;
    // Backwards, since later queries see more keys.
    for (int end = queries.count, begin; end > 0; end = begin) {
      const int sequence = queries.sequences[end - 1];
      for (begin = end - 1; begin > 0 && queries.sequences[begin - 1] == sequence;) --begin;
      const int64_t rows = int64_t{end - begin} * group_;
      const int size = rows <= kernels.narrow_rows ? group_ : even_tile_rows(rows, most_rows);
      for (int64_t offset = round_up(rows, size) - size; offset >= 0; offset -= size) {
        Span& span = spans[count++];
        span.first = int64_t{begin} * group_ + offset;
        span.rows = std::min<int64_t>(size, rows - offset);
        span.sequence = sequence;
        const int64_t earliest = queries.positions[span.first / group_];
        const int64_t latest = queries.positions[(span.first + span.rows - 1) / group_];
        span.keys.begin = std::max<int64_t>(earliest + 1 - problem.window, cache.start());
        span.keys.end = std::max(std::min<int64_t>(latest + 1, cache.length()), span.keys.begin);
        tile_rows = std::max(tile_rows, span.rows);
        tile_keys = std::max(tile_keys, span.keys.end - span.keys.begin);
      }
    }
    tiles = count * cache.kv_heads;
  }

  void describe(int64_t index, Tile& tile) override {
    const Span& span = spans_[index / cache_.kv_heads];
    const int first_head = index % cache_.kv_heads * group_;
    int64_t query = span.first / group_;
    int member = span.first % group_;
    tile.count = span.rows;
    for (int r = 0; r < span.rows; ++r) {
      const int head = first_head + member;
      tile.rows[r] = query * op_.heads + head;
      tile.positions[r] = queries_.positions[query];
      tile.sinks[r] = op_.sinks ? read_float(op_.sinks, op_.sinks_type, head) : -INFINITY;
      if (++member == group_) member = 0, ++query;
    }
  }

  KeyRange keys_of(int64_t index) override { return spans_[index / cache_.kv_heads].keys; }

  void list_keys(int64_t index, KeyRange& range, Block& block) override {
    const int sequence = spans_[index / cache_.kv_heads].sequence, begin = range.begin;
    const int end = range.begin = std::min(round_up(begin + 1, Cache::kPageTokens), range.end);
    const uint8_t* row = cache_.row(sequence, index % cache_.kv_heads, begin);
    const uint8_t* mask = queries_.mask ? queries_.mask + sequence * queries_.mask_stride : nullptr;
    const int64_t row_bytes = cache_.row_bytes;
    int count = 0;
    const auto list = [&](auto is_seen) {
      for (int position = begin; position < end; ++position, row += row_bytes) {
        block.keys[count] = row;
        block.positions[count] = position;
        count += is_seen(position);
      }
    };
    mask ? list([&](int position) { return mask[position] != 0; }) : list([](int) { return true; });
    block.count = count;
    block.stretch = row - block.keys[0];
  }

 private:
  const Attention& op_;
  const Cache& cache_;
  const Queries& queries_;
  const int group_;
  const Span* const spans_;
};

}  // namespace

ScratchSize scratch_for(const Attention& op, const Cache& cache, const Queries& queries, int) {
  const int64_t group = op.heads / cache.kv_heads;
  ScratchSize size =
      scratch_for_tiles(problem_of(op, cache, nullptr, nullptr), queries.count * group);
  size.own += queries.count * divide_up(group, kGroup) * sizeof(Span);
  return size;
}

void attend(Team& team, Scratch scratch, const InstructionSet& isa, const Attention& op,
            const Cache& cache, const Queries& queries, const float* q, float* out) {
  const Kernels& kernels = kernels_for(isa);
  const Problem problem = problem_of(op, cache, q, out);
  CausalWork work(kernels, problem, op, cache, queries, at<Span>(scratch.own, tile_bytes(problem)));
  run_tiles(team, scratch, kernels, problem, work);
}

}  // namespace moekit::cpu_attention
