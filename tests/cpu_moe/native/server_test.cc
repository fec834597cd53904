// The server, with threads in place of a GPU.
#include "kernels/cpu_moe/server.h"

#include <cmath>

#include "kernels/base/cpu/wait.h"
#include "tests/cpu_moe/native/problem.h"
#include "tests/tools/check.h"

namespace moekit::testing {
namespace {

using namespace cpu_moe;
using namespace std::chrono_literals;

Problem small_problem(uint32_t seed) {
  Problem p = random_problem(Format::kInt8, {3, 4, 2, 64, 32}, seed);
  p.accumulate_into.clear();
  return p;
}

struct Client {
  explicit Client(uint32_t seed) : p(small_problem(seed)) {}

  Mailbox mailbox() {
    return {&header,
            x.data(),
            out.data(),
            int64_t(x.bytes().size()),
            ids.data(),
            weights.data<float>(),
            int64_t(ids.size())};
  }

  Values ask(int layer, int64_t tokens) {
    header.layer = layer;
    header.tokens = tokens;
    header.top_k = p.top_k;
    header.dtype = int(p.dtype);
    const int64_t number = ++header.asked;
    wait_until([&] { return header.answered >= number; });
    return out.values(p.dtype);
  }

  const Problem p;
  Mailbox::Header header{};
  const Guarded x{p.x, p.dtype}, weights{p.routing_weights, Dtype::kFloat32}, out{x.bytes().size()};
  std::vector<int32_t> ids{p.ids.begin(), p.ids.end()};
};

bool has_failed(Server& server) {
  try {
    server.check();
  } catch (const std::invalid_argument&) {
    return true;
  }
  return false;
}

TEST(requests_are_answered_whether_it_spins_or_sleeps) {
  Client clients[] = {Client(1), Client(2)};
  const auto pool = std::make_shared<Pool>(2);
  std::vector<ServedLayer> layers;
  for (Client& client : clients) layers.push_back({build(client.p, find_path(""), pool), 64, {}});
  Server server(layers, {clients[0].mailbox(), clients[1].mailbox()});
  int right[2] = {};
  auto keep_asking = [&](int index) {
    Client& client = clients[index];
    for (int round = 0; round < 12; ++round) {
      std::this_thread::sleep_for(round * 1ms);
      if (round % 2) server.wake();
      // The caller's own job shares the pool.
      const Values wanted = run(*layers[index].layer, client.p);
      right[index] += same_bits(client.ask(index, client.p.tokens), wanted);
    }
  };
  std::thread other(keep_asking, 1);
  keep_asking(0);
  other.join();
  CHECK(right[0] == 12 && right[1] == 12 && !has_failed(server) && server.busy_seconds() > 0);
}

TEST(a_bad_request_gets_nan_and_an_error_and_no_wait_outlasts_the_server) {
  Client client(3);
  const int tokens = client.p.tokens;
  {
    Server server({{build(client.p, find_path(""), std::make_shared<Pool>(1)), 64, {}}},
                  {client.mailbox()});
    for (const auto& [layer, count] : {std::pair{1, tokens}, {-1, tokens}, {0, tokens + 1}}) {
      CHECK(std::isnan(client.ask(layer, count).back()) && has_failed(server));
      CHECK(!std::isnan(client.ask(0, tokens).back()) && !has_failed(server));
    }
    client.ids[0] = 99;
    CHECK(std::isnan(client.ask(0, tokens).front()) && has_failed(server));
  }
  CHECK(client.header.answered == Mailbox::kClosed);
}

}  // namespace
}  // namespace moekit::testing
