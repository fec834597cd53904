// A decoder as data. Every pointer is to memory that Python keeps alive, and is read afresh in each
// step. A part that a model lacks has no rows, or no size. description.py explains the fields.
#pragma once

#include <variant>
#include <vector>

#include "kernels/cpu_attention/attention.h"
#include "kernels/cpu_moe/chunk.h"

namespace moekit::decoder {

using namespace cpu_matmul;

struct Norm {
  Row weight{};
  int size = 0;
  float epsilon = 0, weight_offset = 0;
};

struct Rotary {
  int size = 0;
  bool is_interleaved = false;
};

struct GroupedAttention {
  Linear q, k, v, o;
  Norm q_norm, k_norm;
  float clip = 0;
  bool is_gated = false;
  Rotary rotary;
  cpu_attention::Attention softmax;
};

struct LatentAttention {
  Linear q_a, q_b, kv_a, kv_b, o;
  Norm q_norm, kv_norm;
  Rotary rotary;
  cpu_attention::Attention softmax;
};

struct Router {
  Linear logits;
  int top_k = 0;
  bool uses_sigmoid = false, normalizes = true;
  Row selection_bias{};
  int groups = 1, kept_groups = 1;
  float scale = 1;
};

struct FeedForward {
  Router router;
  const cpu_moe::Layer* experts = nullptr;
  cpu_moe::Tiling tiling;
  // A dense MLP, or the shared experts, whose output a sigmoid of `shared_gate` may scale.
  Linear gate, up, down, shared_gate;
  Activation activation = Activation::kSilu;
};

// Adds multiplier * op(norm(x)) to the output.
struct Block {
  Norm norm;
  std::variant<GroupedAttention, LatentAttention, FeedForward> op;
  float multiplier = 1;
};

struct Decoder {
  int hidden = 0;
  std::vector<Block> blocks;
  Norm final_norm;
  Linear head;
  float logit_scale = 1;
};

}  // namespace moekit::decoder
