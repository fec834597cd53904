// The host side of a CUDA library: errors, launches, and the functions that library.py calls.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace moekit {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Otherwise the next launch would report this error again.
  throw std::runtime_error(cudaGetErrorString(status));
}

inline cudaLaunchAttribute cluster_of(unsigned x, unsigned y = 1) {
  cudaLaunchAttribute attribute{cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {x, y, 1};
  return attribute;
}

// Lets a kernel start before the previous one ends. It must then wait for that one itself.
inline cudaLaunchAttribute early_start() {
  cudaLaunchAttribute attribute{cudaLaunchAttributeProgrammaticStreamSerialization};
  attribute.val.programmaticStreamSerializationAllowed = 1;
  return attribute;
}

template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, int shared_bytes,
            cudaStream_t stream, const Arguments&... arguments) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::runtime_error("the input is too large for one launch");
  kernel<<<static_cast<unsigned>(blocks), threads, shared_bytes, stream>>>(arguments...);
  check(cudaGetLastError());
}

// Runs a call with `device` current. Returns null, or the text of an error.
template <typename Call>
const char* run_on_device(Call& call, int device, cudaStream_t stream) {
  thread_local int last_set = -1;
  int previous = device;
  const char* error = nullptr;
  try {
    check(cudaGetDevice(&previous));
    // A new thread has no context until this call, even if its device is the right one.
    if (previous != device || last_set != device) check(cudaSetDevice(device));
    last_set = device;
    call.run(device, stream);
  } catch (const std::exception& exception) {
    thread_local std::string message;
    error = message.assign(exception.what()).c_str();
  }
  if (previous != device) {
    const cudaError_t status = cudaSetDevice(previous);
    if (status != cudaSuccess && !error) error = cudaGetErrorString(status);
  }
  return error;
}

// Returns a text such as "x, rows; 16; pointer of 8 at 0; int of 4 at 8". Its numbers are bytes.
template <typename Call, typename... Fields>
std::string layout_of(const Call& call, const char* names, const Fields&... fields) {
  std::string text = names + ("; " + std::to_string(sizeof call));
  const auto add = [&](bool is_pointer, bool is_float, size_t size, const void* field) {
    const auto offset = static_cast<const char*>(field) - reinterpret_cast<const char*>(&call);
    text += is_pointer ? "; pointer of " : is_float ? "; float of " : "; int of ";
    text += std::to_string(size) + " at " + std::to_string(offset);
  };
  (add(std::is_pointer_v<Fields>, std::is_floating_point_v<Fields>, sizeof fields, &fields), ...);
  return text;
}

}  // namespace moekit

// Exports `Call`, a struct of arguments with a method `run(device, stream)`. Its fields follow in
// order, and library.py compares their layout with that of Python's struct.
#define MOEKIT_EXPORT(name, Call, ...)                                                \
  extern "C" const char* moekit_##name(void* call, int device, cudaStream_t stream) { \
    return run_on_device(*static_cast<Call*>(call), device, stream);                  \
  }                                                                                   \
  extern "C" const char* moekit_##name##_layout() {                                   \
    struct Members : Call {                                                           \
      std::string layout = layout_of<Call>(*this, #__VA_ARGS__, __VA_ARGS__);         \
    };                                                                                \
    static const Members members{};                                                   \
    return members.layout.c_str();                                                    \
  }
