#include "kernels/sparse_kv/attention.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/cpu_attention/schedule.h"

namespace moekit::sparse_kv {
namespace {

using namespace cpu_attention;

// Each query's distinct blocks, in ascending order.
class BlockLists {
 public:
  BlockLists(const Selection& selection, int64_t queries)
      : selection_(selection), blocks_(queries * selection.slots()), counts_(queries) {}

  void fill(int64_t query) {
    int32_t *const first = &blocks_[query * selection_.slots()], *last = first;
    for (int32_t slot = 0; slot < selection_.slots(); ++slot) {
      if (const int32_t block = selection_.block(query, slot); block >= 0) *last++ = block;
    }
    std::sort(first, last);
    counts_[query] = std::unique(first, last) - first;
  }

  int64_t count(int64_t query) const { return counts_[query]; }
  int64_t at(int64_t query, int64_t i) const { return blocks_[query * selection_.slots() + i]; }

 private:
  const Selection& selection_;
  std::vector<int32_t> blocks_, counts_;
};

// A tile is some of the heads that share a KV head, for one query. Its keys are numbered along the
// query's list of blocks.
class SelectedWork final : public Work {
 public:
  SelectedWork(const Selection& selection, const BlockLists& lists, const Cache& latent,
               const Cache& rope, int heads)
      : selection_(selection),
        lists_(lists),
        latent_(latent),
        rope_(rope),
        group_(heads / selection.kv_heads) {
    const int64_t queries = int64_t{selection.batch} * selection.queries;
    tile_keys = int64_t{selection.slots()} * selection.block_len;
    const int most_rows = choose_tile_rows(queries * heads, tile_keys);
    tile_rows = std::min(even_tile_rows(group_, most_rows), group_);
    parts_ = divide_up(group_, tile_rows);
    tiles = queries * selection.kv_heads * parts_;
  }

  void describe(int64_t index, Tile& tile) override {
    const int first = index % parts_ * tile_rows;
    tile.count = std::min(tile_rows, group_ - first);
    for (int r = 0; r < tile.count; ++r) tile.rows[r] = index / parts_ * group_ + first + r;
    std::fill_n(tile.positions, tile.count, position_of(query_of(index)));
    std::fill_n(tile.sinks, tile.count, -INFINITY);
  }

  KeyRange keys_of(int64_t index) override {
    return {0, lists_.count(query_of(index)) * selection_.block_len};
  }

  void list_keys(int64_t index, KeyRange& range, Block& block) override {
    const int64_t query = query_of(index), head = index / parts_ % selection_.kv_heads;
    const int64_t block_len = selection_.block_len, page_size = selection_.page_size;
    const int64_t unseen = position_of(query) + 1;
    while (range.begin < range.end && block.count < kBlockKeys) {
      const int64_t offset = range.begin % block_len;
      const int64_t position = lists_.at(query, range.begin / block_len) * block_len + offset;
      if (position >= unseen) return void(range.begin = range.end);
      const int64_t rows =
          std::min({block_len - offset, page_size - position % page_size, unseen - position,
                    range.end - range.begin, int64_t{kBlockKeys} - block.count});
      range.begin += rows;
      const int64_t row = selection_.cache_row(query / selection_.queries, position / page_size,
                                               position % page_size);
      if (row < 0) continue;
      if (block.count == 0) {
        // With several KV heads, most of what lies between this one's rows is of no use.
        const bool is_dense = latent_.row_stride <= latent_.width + rope_.width;
        block.stretch = is_dense ? rows * latent_.row_stride * sizeof(uint16_t) : 0;
      }
      for (int64_t i = 0; i < rows; ++i, ++block.count) {
        block.keys[block.count] = address(latent_, row + i, head);
        if (rope_.width) block.tails[block.count] = address(rope_, row + i, head);
        block.positions[block.count] = position + i;
      }
    }
  }

 private:
  static const uint8_t* address(const Cache& cache, int64_t row, int64_t head) {
    return reinterpret_cast<const uint8_t*>(cache.data + row * cache.row_stride +
                                            head * cache.width);
  }

  int64_t query_of(int64_t index) const { return index / parts_ / selection_.kv_heads; }

  // -1 for a query that comes before its sequence's first token.
  int32_t position_of(int64_t query) const {
    const int64_t length = selection_.seq_lens[query / selection_.queries];
    return std::max<int64_t>(length - selection_.queries + query % selection_.queries, -1);
  }

  const Selection& selection_;
  const BlockLists& lists_;
  const Cache &latent_, &rope_;
  const int group_;
  int parts_;
};

}  // namespace

void attend(Pool& pool, const InstructionSet& isa, const Selection& selection, const Cache& latent,
            const Cache& rope, Dtype dtype, int heads, float scale, const void* q, void* out) {
  const int rank = latent.width, tail = rope.width;
  const Problem problem{dtype,
                        dtype,
                        rank,
                        tail,
                        /*value_dim=*/rank,
                        /*value_offset=*/0,
                        /*is_padded=*/rank % kGroup == 0 && tail % kGroup == 0,
                        scale,
                        /*window=*/INT32_MAX,
                        q,
                        out,
                        caches().read_runs};
  const int64_t queries = int64_t{selection.batch} * selection.queries;
  BlockLists lists(selection, queries);
  SelectedWork work(selection, lists, latent, rope, heads);
  const ScratchSize size = scratch_for_tiles(problem, work.tile_rows);
  Pool::Lease lease(pool);
  uint8_t* memory = lease.scratch(size.bytes(pool.threads()));
  lease.run_team([&](Team& team) {
    team.for_each(queries, [&](int64_t query) { lists.fill(query); });
    run_tiles(team, size.of_thread(memory, team.thread), kernels_for(isa), problem, work);
  });
}

}  // namespace moekit::sparse_kv
