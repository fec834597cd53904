#include "kernels/sparse_kv/gather.h"

#include <algorithm>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace moekit::sparse_kv {
namespace {

constexpr int64_t kTaskBytes = 128 << 10;
// A smaller result is better left in the cache for whoever reads it next.
[[maybe_unused]] constexpr int64_t kStreamingBytes = 4 << 20;

// Neighbouring rows of one head's cache, and their place in the results.
struct Transfer {
  Cache latent, rope;
  uint16_t* k;
  uint16_t* v;
  int64_t rows;
};

using Copy = void (*)(Transfer);

void copy_cached(Transfer transfer) {
  auto [latent, rope, k, v, rows] = transfer;
  for (int64_t row = 0; row < rows; ++row) {
    k = std::copy_n(latent.data + row * latent.row_stride, latent.width, k);
    k = std::copy_n(rope.data + row * rope.row_stride, rope.width, k);
    v = std::copy_n(latent.data + row * latent.row_stride, latent.width, v);
  }
}

#ifdef __x86_64__
constexpr int64_t kLine = 64 / sizeof(uint16_t);
// The hardware's prefetcher stops at every fourth row, where a 4 KiB page ends.
constexpr int64_t kPrefetchRows = 4;

// An ordinary store first reads the line that it replaces, and two thirds of our bytes are stores.
__attribute__((target("avx"))) inline void stream_line(uint16_t* to, const uint16_t* from) {
  for (int half = 0; half < 2; ++half) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to) + half,
                        _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from) + half));
  }
}

__attribute__((target("avx"))) void copy_streaming(Transfer transfer) {
  auto [latent, rope, k, v, rows] = transfer;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t ahead = std::min(row + kPrefetchRows, rows - 1);
    for (int64_t i = 0; i < latent.width; i += kLine, k += kLine, v += kLine) {
      __builtin_prefetch(latent.data + ahead * latent.row_stride + i, 0, 2);
      stream_line(k, latent.data + row * latent.row_stride + i);
      stream_line(v, latent.data + row * latent.row_stride + i);
    }
    for (int64_t i = 0; i < rope.width; i += kLine, k += kLine) {
      __builtin_prefetch(rope.data + ahead * rope.row_stride + i, 0, 2);
      stream_line(k, rope.data + row * rope.row_stride + i);
    }
  }
  _mm_sfence();
}
#endif

Copy choose_copy([[maybe_unused]] Simd simd, [[maybe_unused]] const Transfer& all) {
#ifdef __x86_64__
  const int64_t bytes = all.rows * (2 * all.latent.width + all.rope.width) * sizeof(uint16_t);
  const auto addresses = reinterpret_cast<uintptr_t>(all.k) | reinterpret_cast<uintptr_t>(all.v);
  const bool whole_lines =
      addresses % 64 == 0 && all.latent.width % kLine == 0 && all.rope.width % kLine == 0;
  if (bytes >= kStreamingBytes && whole_lines && simd != Simd::kPortable) {
    return copy_streaming;
  }
#endif
  return copy_cached;
}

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
  const auto token = static_cast<int32_t>(position);
  const int64_t to_page_end = selection.page_size - token % selection.page_size;
  return {std::min({to_block_end, to_sequence_end, to_page_end}), token,
          selection.cache_row(sequence, token / selection.page_size, token % selection.page_size)};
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

void copy_rows(Copy copy, const Selection& selection, const Cache& latent, const Cache& rope,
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
      std::fill_n(k, rows * key_width, uint16_t{0});
      std::fill_n(v, rows * latent.width, uint16_t{0});
    } else {
      const auto from = [&](Cache cache) {
        cache.data += run.cache_row * cache.row_stride + head * cache.width;
        return cache;
      };
      copy({from(latent), from(rope), k, v, rows});
    }
    for (int32_t i = 0; out.positions && i < rows; ++i) {
      out.positions[row + i] = run.cache_row < 0 ? -1 : run.position + i;
    }
    row += rows;
  }
}

}  // namespace

void gather(Pool& pool, const InstructionSet& isa, const Selection& selection, const Cache& latent,
            const Cache& rope, const Gathered& out) {
  const int64_t queries = int64_t{selection.batch} * selection.queries;
  const int64_t rows = queries * selection.kv_heads * rows_per_head(selection);
  const int64_t row_bytes = (2 * latent.width + rope.width) * sizeof(uint16_t);
  const Copy copy = choose_copy(isa.simd, {latent, rope, out.k, out.v, rows});
  const int64_t task_rows = (kTaskBytes / row_bytes / 64 + 1) * 64;
  const int64_t copy_tasks = (rows + task_rows - 1) / task_rows;
  Pool::Lease(pool).for_each(copy_tasks + queries, [&](int64_t task, int) {
    if (task < copy_tasks) {
      copy_rows(copy, selection, latent, rope, out, task * task_rows,
                std::min((task + 1) * task_rows, rows));
    } else {
      out.lengths[task - copy_tasks] = count_real_rows(selection, task - copy_tasks);
    }
  });
}

}  // namespace moekit::sparse_kv
