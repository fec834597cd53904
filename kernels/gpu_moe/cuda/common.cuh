// What every kernel file shares: types, the routing table, and the frame of an exported function.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstdio>
#include <stdexcept>
#include <type_traits>

// Exported functions return null, or the text of an error.
#define MOEKIT_EXPORT extern "C" __attribute__((visibility("default"))) const char*

namespace moekit {

// As in _library.py.
enum Dtype { kBfloat16, kFloat16, kFloat32 };

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// One int32 allocation; see _routing.py.
struct Routing {
  int* order;    // [slots] row -> slot
  int* inverse;  // [slots] slot -> row
  int* tokens;   // [slots] row -> token
  int* offsets;  // [experts + 1]
  int* counts;   // [experts]
  int* ticket;   // Hands out a GEMM's tiles. Zero between kernels.
  int slots;
  int experts;

  Routing() = default;
  Routing(int* table, int slots, int experts)
      : order(table),
        inverse(order + slots),
        tokens(inverse + slots),
        offsets(tokens + slots),
        counts(offsets + experts + 1),
        ticket(counts + experts),
        slots(slots),
        experts(experts) {}
};

// Small inputs take their type at run time, which saves a copy of each kernel for each type.
struct Floats {
  void* data;
  int dtype;

  __device__ float operator[](int index) const {
    if (dtype == kFloat32) return static_cast<const float*>(data)[index];
    if (dtype == kFloat16) return static_cast<const half*>(data)[index];
    return static_cast<const nv_bfloat16*>(data)[index];
  }

  __device__ void set(int index, float value) const {
    if (dtype == kFloat32) {
      static_cast<float*>(data)[index] = value;
    } else if (dtype == kFloat16) {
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

template <typename T>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<T, half>) {
    const half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <typename T>
__device__ __forceinline__ float2 unpack(uint32_t bits) {
  if constexpr (std::is_same_v<T, half>) {
    return __half22float2(reinterpret_cast<const half2&>(bits));
  } else {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000u)};
  }
}

template <int kLanes = kWarp>
__device__ __forceinline__ float lane_sum(float value) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

__device__ __forceinline__ int inclusive_scan(int value) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const int below = __shfl_up_sync(kAllLanes, value, step);
    if (threadIdx.x % kWarp >= step) value += below;
  }
  return value;
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next, innocent launch would report it again.
  throw std::runtime_error(cudaGetErrorString(status));
}

template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, int shared_bytes,
            cudaStream_t stream, const Arguments&... arguments) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::runtime_error("the input is too large for one launch");
  kernel<<<static_cast<unsigned>(blocks), threads, shared_bytes, stream>>>(arguments...);
  check(cudaGetLastError());
}

// Runs `body` with `device` current, and turns an exception into text.
template <typename Body>
const char* on_device(int device, Body body) {
  thread_local char message[256];
  thread_local int last_set = -1;
  int previous = device;
  const char* error = nullptr;
  try {
    check(cudaGetDevice(&previous));
    // A new thread has no context until this call, even if its device is the right one.
    if (previous != device || last_set != device) check(cudaSetDevice(device));
    last_set = device;
    body();
  } catch (const std::exception& exception) {
    std::snprintf(message, sizeof message, "%s", exception.what());
    error = message;
  }
  if (previous != device) {
    const cudaError_t status = cudaSetDevice(previous);
    if (status != cudaSuccess && !error) error = cudaGetErrorString(status);
  }
  return error;
}

// Calls `body` with a value of the 16-bit type that `dtype` names.
template <typename Body>
void with_half_type(int dtype, Body body) {
  if (dtype == kBfloat16) return body(nv_bfloat16{});
  if (dtype == kFloat16) return body(half{});
  throw std::runtime_error("the type must be bfloat16 or float16");
}

}  // namespace moekit
