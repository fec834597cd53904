// Memory straight from the kernel: zeroed, in huge pages where it allows, and on a chosen node.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace moekit {

constexpr int kAnyNode = -1;
constexpr size_t kHugePage = 2 << 20;

class Pages {
 public:
  Pages() = default;
  // Throws std::bad_alloc. Huge pages and the node are wishes, which the kernel may refuse.
  explicit Pages(size_t bytes, int node = kAnyNode);

  uint8_t* data() const { return data_.get(); }
  size_t size() const { return data_ ? data_.get_deleter().bytes : 0; }

 private:
  struct Unmap {
    size_t bytes;
    void operator()(uint8_t* data) const;
  };
  std::unique_ptr<uint8_t, Unmap> data_;
};

}  // namespace moekit
