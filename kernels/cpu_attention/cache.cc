#include "kernels/cpu_attention/cache.h"

#include <cstring>

#include "kernels/cpu_attention/schedule.h"

namespace moekit::cpu_attention {

Cache::Cache(int batch, int kv_heads, int key_dim, int value_dim, bool is_latent, Dtype dtype,
             const InstructionSet& isa)
    : kv_heads(kv_heads),
      key_dim(key_dim),
      value_dim(value_dim),
      is_latent(is_latent),
      dtype(dtype),
      value_offset(is_latent ? 0 : padded(key_dim) * size_of(dtype)),
      row_bytes(value_offset + padded(is_latent ? key_dim : value_dim) * size_of(dtype)),
      kernels_(kernels_for(isa)),
      batch_(batch),
      arena_(std::make_shared<Arena>(size_t{kPageTokens} * kv_heads * row_bytes)) {}

void Cache::resize(int length) {
  const size_t pages = length > start_ ? first_page(length - 1) + batch_ : 0;
  if (length > length_) {
    make_writable(length_, std::min<int64_t>(length, round_up(length_, kPageTokens)));
    std::vector<Page> added;
    while (pages_.size() + added.size() < pages) {
      added.push_back(arena_->take(pages - pages_.size() - added.size()));
    }
    pages_.insert(pages_.end(), added.begin(), added.end());
  } else {
    // What is cropped from the last page must read as zeros if the cache grows again.
    const int end = pages ? std::min<int64_t>(length_, round_up(length, kPageTokens)) : length;
    make_writable(length, end);
    for (int sequence = 0; length < end && sequence < batch_; ++sequence) {
      for (int head = 0; head < kv_heads; ++head) {
        std::memset(row(sequence, head, length), 0, static_cast<size_t>(end - length) * row_bytes);
      }
    }
    pages_.resize(pages);
  }
  length_ = length;
}

void Cache::release_before(int position) {
  if (length_ == start_) {
    start_ = length_ = std::max(start_, position);
    return;
  }
  const int start = std::max(start_, std::min(position, length_) / kPageTokens * kPageTokens);
  pages_.erase(pages_.begin(), pages_.begin() + first_page(start));
  start_ = start;
}

Cache Cache::select(const std::vector<int>& sequences) const {
  Cache result = *this;
  result.batch_ = sequences.size();
  result.pages_.clear();
  for (size_t first = 0; first < pages_.size(); first += batch_) {
    for (int sequence : sequences) result.pages_.push_back(pages_[first + sequence]);
  }
  return result;
}

void Cache::make_writable(int begin, int end) {
  if (begin >= end) return;
  const size_t last = std::min(first_page(end - 1) + batch_, pages_.size());
  for (size_t i = first_page(begin); i < last; ++i) {
    if (pages_[i].use_count() == 1) continue;
    const Page copy = arena_->take(1);
    std::memcpy(copy.get(), pages_[i].get(), arena_->page_bytes);
    pages_[i] = copy;
  }
}

bool Cache::encode(const float* key, const float* value, uint8_t* row) const {
  const bool key_fits = kernels_.encode(key, key_dim, dtype, row);
  return (is_latent || kernels_.encode(value, value_dim, dtype, row + value_offset)) && key_fits;
}

void Cache::load(int sequence, int kv_head, int position, float* key, float* value) const {
  const uint8_t* source = row(sequence, kv_head, position);
  kernels_.decode(source, key_dim, dtype, key);
  kernels_.decode(source + value_offset, value_dim, dtype, value);
}

}  // namespace moekit::cpu_attention
