// What the layer's kernels share: the routing table, and small inputs of any type.
#pragma once

#include "kernels/base/cuda/warp.cuh"
#include "kernels/formats/dtype.h"

namespace moekit {

// One int32 allocation; see _routing.py.
struct Routing {
  int* order;      // [slots] row -> slot
  int* inverse;    // [slots] slot -> row
  int* tokens;     // [slots] row -> token
  int* offsets;    // [experts + 1]
  int* counts;     // [experts]
  int* next_tile;  // The counter from which a GEMM's blocks claim tiles. Zero between kernels.
  int slots;
  int experts;

  Routing() = default;
  Routing(int* table, int slots, int experts)
      : order(table),
        inverse(order + slots),
        tokens(inverse + slots),
        offsets(tokens + slots),
        counts(offsets + experts + 1),
        next_tile(counts + experts),
        slots(slots),
        experts(experts) {}
};

// Small inputs take their type at run time, which saves a copy of each kernel for each type.
struct Floats {
  void* data;
  Dtype dtype;

  __device__ float operator[](int index) const {
    if (dtype == Dtype::kFloat32) return static_cast<const float*>(data)[index];
    if (dtype == Dtype::kFloat16) return static_cast<const half*>(data)[index];
    return static_cast<const nv_bfloat16*>(data)[index];
  }

  __device__ void set(int index, float value) const {
    if (dtype == Dtype::kFloat32) {
      static_cast<float*>(data)[index] = value;
    } else if (dtype == Dtype::kFloat16) {
      static_cast<half*>(data)[index] = value;
    } else {
      static_cast<nv_bfloat16*>(data)[index] = value;
    }
  }
};

struct Ids {
  const void* data;
  int bytes;
  int experts;

  // Any id out of range becomes `experts`.
  __device__ int operator[](int slot) const {
    const int64_t id =
        bytes == 8 ? static_cast<const int64_t*>(data)[slot] : static_cast<const int*>(data)[slot];
    return id >= 0 && id < experts ? static_cast<int>(id) : experts;
  }
};

// Calls `body` with a value of the 16-bit type that `dtype` names.
template <typename Body>
void with_half_type(Dtype dtype, Body body) {
  if (dtype == Dtype::kBfloat16) return body(nv_bfloat16{});
  if (dtype == Dtype::kFloat16) return body(half{});
  throw std::runtime_error("the type must be bfloat16 or float16");
}

}  // namespace moekit
