#include "kernels/cpu_moe/server.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <utility>

#include "kernels/base/cpu/wait.h"
#include "kernels/cpu_moe/chunk.h"

namespace moekit::cpu_moe {
namespace {

using std::chrono::nanoseconds;

// Long enough to stay awake from one decoded token to the next.
constexpr std::chrono::milliseconds kSpinTime{10};
// Meanwhile an empty job this often keeps the pool awake, whose own spin is a little longer.
constexpr std::chrono::microseconds kEmptyJobInterval{800};
// After that, a request that comes unannounced waits for at most this part of the idle time.
constexpr int kPausesPerIdleTime = 16;
constexpr std::chrono::milliseconds kLongestPause{10};

}  // namespace

Server::Server(std::vector<ServedLayer> layers, std::vector<Mailbox> mailboxes)
    : layers_(std::move(layers)),
      mailboxes_(std::move(mailboxes)),
      thread_(std::make_unique<std::thread>([this] { serve(); })) {}

Server::~Server() {
  if (getpid() != process_) {
    // A forked child has no such thread, and may share the mailboxes with its parent.
    static_cast<void>(thread_.release());
    return;
  }
  is_stopping_ = true;
  wake();
  thread_->join();
  for (const Mailbox& mailbox : mailboxes_) mailbox.header->answered = Mailbox::kClosed;
}

void Server::wake() {
  ++wakes_;
  if (is_asleep_) syscall(SYS_futex, &wakes_, FUTEX_WAKE_PRIVATE, 1);
}

void Server::check() {
  const std::lock_guard lock(mutex_);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void Server::serve() {
  pthread_setname_np(pthread_self(), "moekit-server");
  for (uint32_t seen = wakes_; !is_stopping_; seen = wakes_) {
    const auto start = Clock::now();
    wait_until([&] {
      if (answer_waiting() || wakes_ != seen) return true;
      const auto now = Clock::now();
      if (const nanoseconds idle = now - start; idle <= kSpinTime) {
        if (now - last_job_ > kEmptyJobInterval) {
          Pool::Lease(*layers_.front().layer->pool).run([](int) {});
          last_job_ = now;
        }
      } else {
        const timespec pause{
            0, std::min<nanoseconds>(idle / kPausesPerIdleTime, kLongestPause).count()};
        is_asleep_ = true;
        syscall(SYS_futex, &wakes_, FUTEX_WAIT_PRIVATE, seen, &pause);
        is_asleep_ = false;
      }
      return false;
    });
  }
}

bool Server::answer_waiting() {
  bool has_answered = false;
  for (const Mailbox& mailbox : mailboxes_) {
    const int64_t asked = mailbox.header->asked;
    if (asked == mailbox.header->answered) continue;
    const auto start = Clock::now();
    try {
      run(mailbox);
    } catch (...) {
      // All ones is NaN in every float type.
      std::memset(mailbox.out, 0xff, mailbox.token_bytes);
      const std::lock_guard lock(mutex_);
      if (!error_) error_ = std::current_exception();
    }
    last_job_ = Clock::now();
    busy_nanoseconds_ += nanoseconds(last_job_ - start).count();
    mailbox.header->answered = asked;
    has_answered = true;
  }
  return has_answered;
}

void Server::run(const Mailbox& mailbox) const {
  // Each is read once, since a client that has given up may be writing its next request.
  const Mailbox::Header& header = *mailbox.header;
  const int64_t index = header.layer, tokens = header.tokens, top_k = header.top_k;
  const Dtype dtype = Dtype(header.dtype.load());
  if (index < 0 || index >= int64_t(layers_.size()) || size_of(dtype) == 0 || tokens < 1 ||
      tokens > mailbox.token_bytes / layers_[index].layer->spec.hidden / size_of(dtype) ||
      top_k < 0 || top_k > mailbox.choices / tokens) {
    throw std::invalid_argument("a request for the CPU's experts does not fit its mailbox");
  }
  const auto& [layer, max_len, tiling] = layers_[index];
  const Routing routing{tokens, int(top_k), mailbox.ids, false, mailbox.weights};
  forward(*layer, {mailbox.x, mailbox.out, dtype, routing, false, max_len, tiling});
}

}  // namespace moekit::cpu_moe
