#include "kernels/cpu_attention/arena.h"

#include <algorithm>
#include <cstring>

#include "kernels/base/cpu/integers.h"

namespace moekit::cpu_attention {

Page Arena::take(size_t wanted) {
  // A slab goes back to the system only as a whole, so none is very large.
  constexpr size_t kSlabBytes = 4 * kHugePage;
  const auto is_full = [](const Slab& s) { return s.used == s.capacity && s.returned.empty(); };
  std::unique_lock lock(mutex_);
  if (slabs_.empty() || is_full(slabs_.front())) {
    size_t bytes =
        std::max(std::min(std::max(wanted, taken_) * page_bytes, kSlabBytes), page_bytes);
    if (bytes >= kHugePage / 2) bytes = round_up(bytes, kHugePage);
    Slab slab{Pages(bytes), bytes / page_bytes, 0, {}};
    slab.returned.reserve(slab.capacity);
    slabs_.push_front(std::move(slab));
  }
  const Slabs::iterator slab = slabs_.begin();
  uint8_t* page;
  if (slab->returned.empty()) {
    page = slab->memory.data() + slab->used++ * page_bytes;
  } else {
    page = slab->returned.back();
    slab->returned.pop_back();
    std::memset(page, 0, page_bytes);
  }
  ++taken_;
  if (is_full(*slab)) slabs_.splice(slabs_.end(), slabs_, slab);
  lock.unlock();
  return Page(page, [self = shared_from_this(), slab](uint8_t* at) { self->give_back(slab, at); });
}

void Arena::give_back(Slabs::iterator slab, uint8_t* page) {
  const std::lock_guard lock(mutex_);
  --taken_;
  slab->returned.push_back(page);
  if (slab->returned.size() == slab->used) {
    slabs_.erase(slab);
  } else {
    slabs_.splice(slabs_.begin(), slabs_, slab);
  }
}

}  // namespace moekit::cpu_attention
