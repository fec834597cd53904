#include "kernels/sparse_kv/gather.h"

#include <algorithm>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace moekit::sparse_kv {
namespace {

constexpr int64_t kTaskBytes = 128 << 10;
// A smaller result is better left in the cache for whoever reads it next.
constexpr int64_t kStreamingBytes = 4 << 20;

struct CachedStores {
  static void copy(uint16_t* to, const uint16_t* from, int64_t count) {
    if (count) std::memcpy(to, from, count * sizeof(uint16_t));
  }
  static void zero(uint16_t* to, int64_t count) { std::fill_n(to, count, uint16_t{0}); }
  static void finish() {}
};

#ifdef __SSE2__
// An ordinary store first reads the line that it replaces, and two thirds of our bytes are stores.
struct StreamingStores {
  static constexpr int64_t kLanes = 8;

  static bool fits(const void* buffer, int64_t width) {
    return reinterpret_cast<uintptr_t>(buffer) % sizeof(__m128i) == 0 && width % kLanes == 0;
  }
  static void copy(uint16_t* to, const uint16_t* from, int64_t count) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; i += kLanes) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + i),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i)));
    }
  }
  static void zero(uint16_t* to, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + i), _mm_setzero_si128());
    }
  }
  static void finish() { _mm_sfence(); }
};
#endif

// Rows of one block that are all holes (`cache_row` is -1) or all neighbours in the cache.
struct Run {
  int64_t rows;
  int32_t position = -1;
  int32_t cache_row = -1;
};

Run run_at(const Selection& selection, int64_t query, int64_t row) {
  const int64_t sequence = query / selection.queries;
  const int64_t offset = row % selection.block_len;
  const int64_t block = selection.block(query, static_cast<int32_t>(row / selection.block_len));
  const int64_t position = block * selection.block_len + offset;
  const int64_t to_block_end = selection.block_len - offset;
  const int64_t to_sequence_end = selection.seq_lens[sequence] - position;
  if (block < 0 || to_sequence_end <= 0) return {to_block_end};
  const int64_t to_page_end = selection.page_size - position % selection.page_size;
  return {std::min({to_block_end, to_sequence_end, to_page_end}), static_cast<int32_t>(position),
          selection.cache_row(sequence, static_cast<int32_t>(position))};
}

int64_t rows_per_head(const Selection& selection) {
  return int64_t{selection.slots()} * selection.block_len;
}

int32_t count_real_rows(const Selection& selection, int64_t query) {
  int64_t real = 0;
  for (int64_t row = 0; row < rows_per_head(selection);) {
    const Run run = run_at(selection, query, row);
    if (run.cache_row >= 0) real += run.rows;
    row += run.rows;
  }
  return static_cast<int32_t>(real);
}

template <typename Stores>
void copy_rows(const Selection& selection, const Cache& latent, const Cache& rope,
               const Gathered& out, int64_t begin, int64_t end) {
  const int64_t key_width = latent.width + rope.width;
  for (int64_t row = begin; row < end;) {
    const int64_t query_head = row / rows_per_head(selection);
    const int64_t head = query_head % selection.kv_heads;
    const Run run =
        run_at(selection, query_head / selection.kv_heads, row % rows_per_head(selection));
    const int64_t rows = std::min(run.rows, end - row);
    uint16_t* k = out.k + row * key_width;
    uint16_t* v = out.v + row * latent.width;
    if (run.cache_row < 0) {
      Stores::zero(k, rows * key_width);
      Stores::zero(v, rows * latent.width);
    } else {
      for (int64_t i = 0; i < rows; ++i, k += key_width, v += latent.width) {
        const int64_t source = run.cache_row + i;
        const uint16_t* from = latent.data + source * latent.row_stride + head * latent.width;
        Stores::copy(k, from, latent.width);
        Stores::copy(k + latent.width, rope.data + source * rope.row_stride + head * rope.width,
                     rope.width);
        Stores::copy(v, from, latent.width);
      }
    }
    for (int32_t i = 0; out.positions && i < rows; ++i) {
      out.positions[row + i] = run.cache_row < 0 ? -1 : run.position + i;
    }
    row += rows;
  }
  Stores::finish();
}

}  // namespace

void gather(ThreadPool& pool, const Selection& selection, const Cache& latent, const Cache& rope,
            const Gathered& out) {
  const int64_t queries = int64_t{selection.batch} * selection.queries;
  const int64_t rows = queries * selection.kv_heads * rows_per_head(selection);
  const int64_t row_bytes = (2 * latent.width + rope.width) * sizeof(uint16_t);
  auto copy = copy_rows<CachedStores>;
#ifdef __SSE2__
  if (rows * row_bytes >= kStreamingBytes && StreamingStores::fits(out.k, rope.width) &&
      StreamingStores::fits(out.v, latent.width)) {
    copy = copy_rows<StreamingStores>;
  }
#endif
  const int64_t task_rows = (kTaskBytes / row_bytes / 64 + 1) * 64;
  const int64_t copy_tasks = (rows + task_rows - 1) / task_rows;
  pool.for_each(copy_tasks + queries, [&](int64_t task, int) {
    if (task < copy_tasks) {
      copy(selection, latent, rope, out, task * task_rows, std::min((task + 1) * task_rows, rows));
    } else {
      out.lengths[task - copy_tasks] = count_real_rows(selection, task - copy_tasks);
    }
  });
}

}  // namespace moekit::sparse_kv
