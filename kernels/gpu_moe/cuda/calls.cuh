// The library's steps, which Python calls one by one and hopper_passes.cu a whole pass at a time.
// `Gemms` in _backends.py describes the products.
#pragma once

#include "kernels/formats/activation.h"
#include "kernels/gpu_moe/cuda/common.cuh"

namespace moekit {

struct DispatchCall {
  const void* expert_ids;
  int *table, *scratch;
  int id_bytes, slots, top_k, experts;

  void run(int device, cudaStream_t stream) const;
};

struct UpCall {
  void *x, *gate_up, *bias, *hidden;
  uint4* pre;
  int* table;
  Dtype dtype;
  Activation activation;
  int slots, experts, hidden_size, width;
  float scale, gate_limit, up_limit, up_offset, gate_cap, up_cap;

  void run(int device, cudaStream_t stream) const;
};

struct ProjectCall {
  void *inputs, *weights, *bias, *result;
  int* table;
  Dtype dtype;
  int transpose, slots, experts, depth, width;

  void run(int device, cudaStream_t stream) const;
};

struct WeightGradCall {
  void *by_token, *by_row, *result;
  int* table;
  Dtype dtype;
  int transpose, slots, experts, token_width, row_width;

  void run(int device, cudaStream_t stream) const;
};

struct ActivationGradCall {
  void *dy, *down, *weights, *d_weights;
  uint4 *pre, *d_pre, *weighted;
  float* partial_dots;
  int* table;
  Dtype dtype, weights_dtype;
  Activation activation;
  int slots, experts, hidden_size, width;
  float scale, gate_limit, up_limit, up_offset, gate_cap, up_cap;

  void run(int device, cudaStream_t stream) const;
};

// Sums each token's `rows` into `y`. `weights.data` may be null.
void combine(void* rows, Floats weights, int* table, void* y, Dtype dtype, int tokens, int top_k,
             int experts, int width, cudaStream_t stream);

}  // namespace moekit
