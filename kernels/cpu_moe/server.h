// A thread that runs expert layers for a GPU, which asks through memory that both can reach.
#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "kernels/cpu_moe/plan.h"

namespace moekit::cpu_moe {

// Holds one request at a time. The client fills in the inputs and the request, raises `asked`, and
// may read `out` once `answered` equals it.
struct Mailbox {
  // Each side writes its own cache lines.
  struct Header {
    std::atomic<int64_t> asked, layer, tokens, top_k, dtype;
    alignas(128) std::atomic<int64_t> answered;
  };
  // The last answer of a server, which ends every wait.
  static constexpr int64_t kClosed = INT64_MAX;

  Header* header;
  // Each has `token_bytes`.
  const void* x;
  void* out;
  int64_t token_bytes;
  // Each has `choices` entries.
  const int32_t* ids;
  const float* weights;
  int64_t choices;
};

struct ServedLayer {
  std::shared_ptr<const Layer> layer;
  int max_len;
  Tiling tiling;
};

// It takes no GIL and makes no CUDA call, so nothing that waits for the GPU can keep it from
// answering. A GPU cannot wake a thread, so it polls: without a pause while requests keep coming,
// and ever more rarely once they stop.
class Server {
 public:
  // There must be a layer. The mailboxes' memory must outlive this.
  Server(std::vector<ServedLayer> layers, std::vector<Mailbox> mailboxes);
  ~Server();

  // Says that a request is coming, which spares it the rest of a pause.
  void wake();
  // Throws the first error since the last check. A request that failed was answered with NaN.
  void check();
  // The time spent in the layers.
  double busy_seconds() const { return busy_nanoseconds_ * 1e-9; }

 private:
  using Clock = std::chrono::steady_clock;

  void serve();
  bool answer_waiting();
  void run(const Mailbox& mailbox) const;

  const std::vector<ServedLayer> layers_;
  const std::vector<Mailbox> mailboxes_;
  const pid_t process_ = getpid();
  std::atomic<uint32_t> wakes_{0};
  std::atomic<bool> is_asleep_{false}, is_stopping_{false};
  std::atomic<int64_t> busy_nanoseconds_{0};
  Clock::time_point last_job_;
  std::mutex mutex_;
  std::exception_ptr error_;
  std::unique_ptr<std::thread> thread_;
};

}  // namespace moekit::cpu_moe
