// A whole pass of a gated layer in one call, as _passes.py makes it from several. A small layer
// waits for the host, where a call from Python costs more than the launch within it.

#include "kernels/gpu_moe/cuda/calls.cuh"

namespace moekit {
namespace {

// `hidden` [slots, width], `outputs` [slots, hidden_size] and the sort's `counts` are scratch.
struct ForwardCall {
  void *x, *gate_up, *down, *weights, *gate_up_bias, *down_bias, *expert_ids;
  int* table;
  uint4* pre;
  void *y, *hidden, *outputs;
  int* counts;
  Dtype dtype, weights_dtype;
  Activation activation;
  int tokens, top_k, experts, hidden_size, width, id_bytes;
  float scale, gate_limit, up_limit, up_offset, gate_cap, up_cap;

  void run(int device, cudaStream_t stream) const {
    const int slots = tokens * top_k;
    // clang-format off
    DispatchCall{expert_ids, table, counts, id_bytes, slots, top_k, experts}.run(device, stream);
    UpCall{x, gate_up, gate_up_bias, hidden, pre, table, dtype, activation, slots, experts,
           hidden_size, width, scale, gate_limit, up_limit, up_offset, gate_cap, up_cap}
        .run(device, stream);
    ProjectCall{hidden, down, down_bias, outputs, table, dtype, true, slots, experts, width,
                hidden_size}.run(device, stream);
    // clang-format on
    combine(outputs, {weights, weights_dtype}, table, y, dtype, tokens, top_k, experts, hidden_size,
            stream);
  }
};

// `dx`, `d_gate_up` and `d_down` are null if they are not wanted. The last three pointers are
// scratch. `rows` holds the weighted activations, and then the rows that sum to `dx`.
struct BackwardCall {
  void *dy, *x, *gate_up, *down, *weights;
  int* table;
  uint4* pre;
  void *dx, *d_gate_up, *d_down, *d_weights;
  uint4 *d_pre, *rows;
  float* partial_dots;
  Dtype dtype, weights_dtype;
  Activation activation;
  int tokens, top_k, experts, hidden_size, width;
  float scale, gate_limit, up_limit, up_offset, gate_cap, up_cap;

  void run(int device, cudaStream_t stream) const {
    const int slots = tokens * top_k;
    // clang-format off
    ActivationGradCall{dy, down, weights, d_weights, pre, d_pre, rows, partial_dots, table, dtype,
                       weights_dtype, activation, slots, experts, hidden_size, width, scale,
                       gate_limit, up_limit, up_offset, gate_cap, up_cap}.run(device, stream);
    if (d_down) {
      WeightGradCall{dy, rows, d_down, table, dtype, false, slots, experts, hidden_size, width}
          .run(device, stream);
    }
    if (dx) {
      ProjectCall{d_pre, gate_up, nullptr, rows, table, dtype, false, slots, experts, 2 * width,
                  hidden_size}.run(device, stream);
      combine(rows, {}, table, dx, dtype, tokens, top_k, experts, hidden_size, stream);
    }
    if (d_gate_up) {
      WeightGradCall{x, d_pre, d_gate_up, table, dtype, true, slots, experts, hidden_size,
                     2 * width}.run(device, stream);
    }
    // clang-format on
  }
};

}  // namespace

MOEKIT_EXPORT(forward, ForwardCall, x, gate_up, down, weights, gate_up_bias, down_bias, expert_ids,
              table, pre, y, hidden, outputs, counts, dtype, weights_dtype, activation, tokens,
              top_k, experts, hidden_size, width, id_bytes, scale, gate_limit, up_limit, up_offset,
              gate_cap, up_cap)
MOEKIT_EXPORT(backward, BackwardCall, dy, x, gate_up, down, weights, table, pre, dx, d_gate_up,
              d_down, d_weights, d_pre, rows, partial_dots, dtype, weights_dtype, activation,
              tokens, top_k, experts, hidden_size, width, scale, gate_limit, up_limit, up_offset,
              gate_cap, up_cap)

}  // namespace moekit
