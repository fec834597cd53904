// An expert layer's packed weights. forward.h runs it. Bad input throws std::invalid_argument.
#pragma once

#include <memory>

#include "kernels/cpu_moe/group4.h"
#include "kernels/cpu_moe/matrix.h"
#include "kernels/cpu_moe/registry.h"

namespace moekit::cpu_moe {

struct LayerSpec {
  Format format = Format::kInt8;
  int experts = 0, hidden = 0, intermediate = 0;
  Activation activation = Activation::kSilu;
  GroupCode code{};
};

// The bytes of one expert's gate and up, and of its down.
size_t gate_up_bytes(Format format, int hidden, int intermediate);
size_t down_bytes(Format format, int hidden, int intermediate);

// A row-major matrix, whose rows are `stride` values apart.
struct FloatMatrix {
  const void* data;
  Dtype dtype;
  int64_t stride;
};

class Layer {
 public:
  // The borrowed weights, if given, are used in place, in the layout of export_expert for all
  // experts.
  Layer(const LayerSpec& spec, const Path& path, std::shared_ptr<Pool> pool,
        uint8_t* borrowed_gate_up = nullptr, uint8_t* borrowed_down = nullptr);

  // gate and up are [intermediate][hidden], down is [hidden][intermediate].
  void pack(int expert, FloatMatrix gate, FloatMatrix up, FloatMatrix down);
  void pack(int expert, Group4Matrix gate, Group4Matrix up, Group4Matrix down);
  // The weights that the layer computes with.
  void unpack(int expert, float* gate, float* up, float* down) const;
  // [experts][intermediate] twice, and [experts][hidden]. Any may be null.
  void set_biases(const float* gate, const float* up, const float* down);

  // Copy an expert's strips, in order, whichever nodes hold them. Export skips a null target.
  void export_expert(int expert, uint8_t* gate_up, uint8_t* down) const;
  void import_expert(int expert, const uint8_t* gate_up, const uint8_t* down);

  size_t nbytes() const;
  const FormatKernels& kernels() const { return path.of(spec.format); }

  const LayerSpec spec;
  const Path& path;
  const std::shared_ptr<Pool> pool;
  Matrix gate_up, down;

 private:
  template <typename Visit>
  void for_each_strip(int expert, size_t work_bytes, Visit&& visit) const;
  template <typename Source, typename Pack>
  void pack_strips(int expert, const Source (&sources)[3], size_t work_bytes, Pack&& pack);
};

}  // namespace moekit::cpu_moe
