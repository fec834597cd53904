#include "kernels/base/cpu/pages.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <new>

#include "kernels/base/cpu/integers.h"

namespace moekit {
namespace {

// Preferred, not bound: a full node then spills over rather than killing the process.
void prefer_node(void* data, size_t bytes, int node) {
  constexpr int kMaxNodes = 1024, kWordBits = 64;
  if (node < 0 || node >= kMaxNodes) return;
  uint64_t mask[kMaxNodes / kWordBits] = {};
  mask[node / kWordBits] = uint64_t{1} << node % kWordBits;
  syscall(SYS_mbind, data, bytes, MPOL_PREFERRED, mask, kMaxNodes + 1, 0);
}

}  // namespace

Pages::Pages(size_t bytes, int node) {
  if (bytes == 0) return;
  bytes = round_up(bytes, sysconf(_SC_PAGESIZE));
  const size_t slack = bytes >= kHugePage ? kHugePage : 0;
  void* mapped =
      mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  uint8_t* data = static_cast<uint8_t*>(mapped);
  if (slack) {
    const size_t skipped = -reinterpret_cast<uintptr_t>(data) % kHugePage;
    if (skipped) munmap(data, skipped);
    data += skipped;
    munmap(data + bytes, slack - skipped);
    madvise(data, bytes, MADV_HUGEPAGE);
  }
  prefer_node(data, bytes, node);
  data_ = {data, Unmap{bytes}};
}

void Pages::Unmap::operator()(uint8_t* data) const { munmap(data, bytes); }

}  // namespace moekit
