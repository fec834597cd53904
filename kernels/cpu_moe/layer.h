// An expert layer's packed weights. forward() runs it. Bad input throws std::invalid_argument.
#pragma once

#include <optional>
#include <stdexcept>

#include "kernels/cpu_matmul/matrix.h"

namespace moekit::cpu_moe {

using namespace cpu_matmul;

struct LayerSpec {
  Format format = Format::kInt8;
  int experts = 0, hidden = 0, intermediate = 0;
  Activation activation = Activation::kSilu;
  GroupCode code{};
  // By default, those of gate and up.
  std::optional<Format> down_format{};
  std::optional<GroupCode> down_code{};
  CustomSilu custom{};

  // Without a gate, `gate_up` holds just the up projection.
  int parts() const { return activation == Activation::kRelu2 ? 1 : 2; }
  // The intermediate values that a strip of `gate_up` yields.
  int strip_outputs() const { return kStripRows / parts(); }
  MatrixSpec gate_up() const { return {format, intermediate, hidden, parts(), experts, code}; }
  MatrixSpec down() const {
    return {down_format.value_or(format), hidden, intermediate, 1, experts,
            down_code.value_or(code)};
  }
};

struct Layer {
  // The borrowed weights, if given, are used in place.
  Layer(const LayerSpec& spec, const Path& path, std::shared_ptr<Pool> pool,
        uint8_t* borrowed_gate_up = nullptr, uint8_t* borrowed_down = nullptr)
      : spec(spec),
        path(path),
        pool(pool),
        gate_up(spec.gate_up(), path, pool, borrowed_gate_up),
        down(spec.down(), path, pool, borrowed_down) {}

  // gate and up are [intermediate][hidden], down is [hidden][intermediate]. A layer without a gate
  // ignores `gate`.
  template <typename Source, typename DownSource>
  void pack(int expert, Source gate, Source up, DownSource down) {
    const Source sources[] = {gate, up};
    const int bad = gate_up.pack(expert, sources + 2 - spec.parts());
    if (bad < 0 && this->down.pack(expert, &down) < 0) return;
    throw std::invalid_argument(std::string(bad < 0                   ? "down"
                                            : bad + 1 == spec.parts() ? "up"
                                                                      : "gate") +
                                " of expert " + std::to_string(expert) +
                                " has a weight that is not finite");
  }

  const LayerSpec spec;
  const Path& path;
  const std::shared_ptr<Pool> pool;
  Matrix gate_up, down;
};

struct Call;  // In chunk.h.

// Runs a layer as jobs of its pool. Safe from several threads. Throws std::invalid_argument before
// it writes anything, or std::bad_alloc. `between_chunks` may throw to end the call early.
void forward(const Layer& layer, Call call, void (*between_chunks)() = nullptr);

}  // namespace moekit::cpu_moe
