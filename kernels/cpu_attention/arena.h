// The memory of a cache and its copies: pages of one size, cut from slabs. Slabs grow with the
// cache, so a short one takes little memory and a long one lies in huge pages.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "kernels/base/cpu/pages.h"

namespace moekit::cpu_attention {

// Goes back to its arena with its last owner.
using Page = std::shared_ptr<uint8_t>;

class Arena : public std::enable_shared_from_this<Arena> {
 public:
  explicit Arena(size_t page_bytes) : page_bytes(page_bytes) {}

  // A page of zeros. `wanted` is how many the caller is about to take. Throws std::bad_alloc.
  Page take(size_t wanted);

  const size_t page_bytes;

 private:
  struct Slab {
    Pages memory;
    // The pages after the first `used` have never been touched.
    size_t capacity, used = 0;
    std::vector<uint8_t*> returned;
  };
  using Slabs = std::list<Slab>;

  void give_back(Slabs::iterator slab, uint8_t* page);

  std::mutex mutex_;
  // Those with room come first.
  Slabs slabs_;
  size_t taken_ = 0;
};

}  // namespace moekit::cpu_attention
