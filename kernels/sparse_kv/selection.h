// Which cache rows a query's slots name. The CPU gather and the CUDA kernel share this rule.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define MOEKIT_ANYWHERE __host__ __device__
#else
#define MOEKIT_ANYWHERE
#endif

namespace moekit::sparse_kv {

// Python checks the sizes. The values behind the pointers may be anything at all.
// `Selection` in _selection.py has the same fields in the same order.
struct Selection {
  const int32_t* topk;         // [batch * queries, chosen]
  const int32_t* num_blocks;   // [batch * queries]
  const int32_t* block_table;  // [batch, max_pages]
  const int32_t* seq_lens;     // [batch]
  int32_t batch, queries, kv_heads;
  int32_t front, chosen, near;
  int32_t block_len, page_size, max_pages, pages;

  MOEKIT_ANYWHERE int32_t slots() const { return front + chosen + near; }

  // The block in a slot, or -1 if the slot is empty.
  MOEKIT_ANYWHERE int32_t block(int64_t query, int32_t slot) const {
    const bool is_near = slot >= front + chosen;
    int32_t block = slot;
    if (slot >= front && !is_near) block = topk[query * chosen + (slot - front)];
    const int32_t visible = num_blocks[query], from_end = slots() - slot;
    if (is_near) return visible >= front + from_end ? visible - from_end : -1;
    return block >= 0 && block < visible ? block : -1;
  }

  // The cache row of a token, given the quotient and remainder of its position by page_size; or -1
  // if it is on no page of the cache. `entry` is at least 0.
  MOEKIT_ANYWHERE int32_t cache_row(int64_t sequence, int32_t entry, int32_t offset) const {
    const int32_t page = entry < max_pages ? block_table[sequence * max_pages + entry] : -1;
    return page >= 0 && page < pages ? page * page_size + offset : -1;
  }
};

}  // namespace moekit::sparse_kv
