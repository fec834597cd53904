// Reads a call's tensors through DLPack's C exchange table, which needs no libtorch. A layer's
// weights flush the caches, after which asking Python for each attribute costs tens of
// microseconds. Only plain, valid calls are recognised. All others go through _call.py, which names
// the fault.
#pragma once

#include <Python.h>

#include <algorithm>
#include <optional>

#include "kernels/cpu_moe/forward.h"

namespace moekit::cpu_moe {

// DLPack 1.x's DLTensor.
struct TensorView {
  enum Code : uint8_t { kInt = 0, kFloat = 2, kBfloat = 4 };
  static constexpr int32_t kCpu = 1;

  uint8_t* data;
  int32_t device_type, device_id, axes;
  Code code;
  uint8_t bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;

  // The number of elements, if they are contiguous in CPU memory, and otherwise 0.
  int64_t plain_size() const {
    if (device_type != kCpu || !data || axes < 1 || lanes != 1) return 0;
    int64_t size = 1;
    for (int axis = axes - 1; axis >= 0; size *= shape[axis--]) {
      if (strides && shape[axis] != 1 && strides[axis] != size) return 0;
    }
    return size;
  }

  std::optional<Dtype> float_type() const {
    if (code == kFloat && bits == 32) return Dtype::kFloat32;
    if (code == kFloat && bits == 16) return Dtype::kFloat16;
    if (code == kBfloat && bits == 16) return Dtype::kBfloat16;
    return std::nullopt;
  }

  // Whether all but the last `ignored` axes are the same.
  bool has_shape_of(const TensorView& other, int ignored = 0) const {
    return axes == other.axes && std::equal(shape, shape + axes - ignored, other.shape);
  }
};

class TensorReader {
 public:
  // Recognises nothing if `tensor_type` has no table of major version 1.
  explicit TensorReader(PyObject* tensor_type) : type_(tensor_type) {
    PyObject* capsule = PyObject_GetAttrString(tensor_type, "__dlpack_c_exchange_api__");
    const void* pointer = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : nullptr;
    Py_XDECREF(capsule);
    PyErr_Clear();
    const auto* table = static_cast<const ExchangeTable*>(pointer);
    if (table && table->major == 1) view_ = table->view;
  }

  // Needs the GIL. Fills in the call's tensors and returns true, or returns false.
  bool bind(Call& call, int hidden, PyObject* x_object, PyObject* ids_object,
            PyObject* weights_object, PyObject* out_object) const {
    TensorView x, ids, weights, out;
    if (!read(x_object, x) || !read(ids_object, ids) || !read(weights_object, weights) ||
        !read(out_object, out)) {
      return false;
    }
    const int64_t top_k = ids.shape[ids.axes - 1];
    if (!x.float_type() || out.float_type() != x.float_type() || !weights.float_type() ||
        ids.code != TensorView::kInt || (ids.bits != 32 && ids.bits != 64) ||
        x.shape[x.axes - 1] != hidden || !out.has_shape_of(x) || !ids.has_shape_of(x, 1) ||
        !weights.has_shape_of(ids) || top_k > INT32_MAX) {
      return false;
    }
    call.x = x.data + x.byte_offset;
    call.out = out.data + out.byte_offset;
    call.dtype = *x.float_type();
    call.routing = {x.plain_size() / hidden,
                    int(top_k),
                    ids.data + ids.byte_offset,
                    ids.bits == 64,
                    weights.data + weights.byte_offset,
                    *weights.float_type()};
    return true;
  }

 private:
  using View = int (*)(void* object, TensorView* view);

  struct ExchangeTable {
    uint32_t major, minor;
    void *older_table, *allocate, *export_owned, *import_owned;
    View view;
  };

  bool read(PyObject* object, TensorView& view) const {
    // Subclasses may keep their values elsewhere.
    if (!view_ || reinterpret_cast<PyObject*>(Py_TYPE(object)) != type_) return false;
    if (view_(object, &view) == 0) return view.plain_size() > 0;
    PyErr_Clear();
    return false;
  }

  PyObject* const type_;
  View view_ = nullptr;
};

}  // namespace moekit::cpu_moe
