// A layer's weights and one call of it, with a reference in double precision.
#pragma once

#include <memory>
#include <string>

#include "kernels/cpu_moe/chunk.h"
#include "tests/cpu_moe/native/buffers.h"

namespace moekit::testing {

struct Weights {
  Values gate, up, down;
};

struct Problem {
  cpu_moe::LayerSpec spec;
  // By slot. A group format draws its codes from `seed` instead.
  std::vector<Weights> experts;
  uint32_t seed = 0;
  Dtype weight_type = Dtype::kBfloat16;
  // Each may be empty.
  Values gate_bias, up_bias, down_bias, accumulate_into;

  int tokens = 0, top_k = 0;
  Dtype dtype = Dtype::kFloat32;
  Values x, routing_weights;
  std::vector<int64_t> ids;
};

struct Shape {
  int tokens, experts, top_k, hidden, intermediate;
};

// The seed also picks the types, activation and biases. A group format's sides are rounded up
// to 32.
Problem random_problem(Format format, Shape shape, uint32_t seed);
// A case of //golden/expert_layer, with its expert map applied. `y` gets its result.
Problem golden_problem(Format format, const std::string& name, Values& y);

std::unique_ptr<cpu_moe::Layer> build(const Problem& problem, const cpu_moe::Path& path,
                                      std::shared_ptr<Pool> pool);
// `call` brings the tiling and max_len. Every argument lies in guarded memory.
Values run(const cpu_moe::Layer& layer, const Problem& problem, cpu_moe::Call call = {});

std::vector<Weights> unpacked(const cpu_moe::Layer& layer);
std::vector<uint8_t> exported(const cpu_moe::Layer& layer);
double activated(Activation activation, const CustomSilu& custom, double gate, double up);
Values reference(const Problem& problem, const std::vector<Weights>& experts);

// Describes how `y` misses the tolerance for a reference on the unpacked or the original weights.
std::string inaccuracy(const Problem& problem, const Values& y, const Values& expected,
                       bool is_of_original_weights = false);
bool same_bits(const Values& a, const Values& b);

// A table that reaches both ends of the format's range.
GroupCode group_code(Format format, Dtype scale_type);

inline bool has_groups(Format format) { return !kFormatRows[int(format)].packs_floats; }

}  // namespace moekit::testing
