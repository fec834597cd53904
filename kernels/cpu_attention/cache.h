// One layer's keys and values for a batch. It grows by pages and never moves a token.
#pragma once

#include <vector>

#include "kernels/base/cpu/isa.h"
#include "kernels/cpu_attention/arena.h"
#include "kernels/cpu_attention/tile.h"

namespace moekit::cpu_attention {

// A page holds kPageTokens positions of one sequence, by KV head and then by position. Each row is
// a key and then its value, both padded with zeros. A position never stored holds zeros.
// Nothing here checks its arguments.
class Cache {
 public:
  static constexpr int kPageTokens = 64;

  Cache(int batch, int kv_heads, int key_dim, int value_dim, bool is_latent, Dtype dtype,
        const InstructionSet& isa);

  int batch() const { return batch_; }
  // It holds the positions from start() and below length().
  int start() const { return start_; }
  int length() const { return length_; }
  // A page counts once for each sequence that uses it.
  size_t nbytes() const { return pages_.size() * arena_->page_bytes; }

  // Grows or crops, to no less than start(). New positions are writable. If it throws
  // std::bad_alloc, the cache holds what it did.
  void resize(int length);
  // Frees the whole pages before `position`. A cache that holds nothing starts there instead.
  void release_before(int position);
  // These sequences, sharing their pages. No position of either cache is writable afterwards.
  Cache select(const std::vector<int>& sequences) const;
  // Copies the pages of these positions that are shared.
  void make_writable(int begin, int end);

  // Takes key_dim and value_dim floats (`value` is ignored if is_latent) for a writable position.
  // Safe from several threads for different slots. Returns false if a finite value does not fit
  // the cache's dtype.
  bool store(int sequence, int kv_head, int position, const float* key, const float* value) {
    return encode(key, value, row(sequence, kv_head, position));
  }
  // As store, but into any row_bytes of memory.
  bool encode(const float* key, const float* value, uint8_t* row) const;
  void load(int sequence, int kv_head, int position, float* key, float* value) const;

  uint8_t* row(int sequence, int kv_head, int position) const {
    const size_t index = size_t{kPageTokens} * kv_head + position % kPageTokens;
    return pages_[first_page(position) + sequence].get() + index * row_bytes;
  }

  const int kv_heads, key_dim, value_dim;
  // MLA: a value is the first value_dim entries of its key, and is not stored again.
  const bool is_latent;
  const Dtype dtype;
  // In bytes.
  const int value_offset, row_bytes;

 private:
  // The index in pages_ of sequence 0's page for a position.
  size_t first_page(int position) const {
    return static_cast<size_t>(position / kPageTokens - start_ / kPageTokens) * batch_;
  }

  const Kernels& kernels_;
  int batch_, start_ = 0, length_ = 0;
  std::shared_ptr<Arena> arena_;
  // By position, then by sequence.
  std::vector<Page> pages_;
};

}  // namespace moekit::cpu_attention
