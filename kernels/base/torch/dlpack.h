// Reads tensors through DLPack's C exchange table, which needs no libtorch. A layer's weights flush
// the caches, after which asking Python for each attribute costs tens of microseconds.
#pragma once

#include <Python.h>

#include <algorithm>
#include <cstdint>

namespace moekit {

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

  // Needs the GIL. Returns whether `object` is a contiguous CPU tensor with elements.
  bool read(PyObject* object, TensorView& view) const {
    // Subclasses may keep their values elsewhere.
    if (!view_ || reinterpret_cast<PyObject*>(Py_TYPE(object)) != type_) return false;
    if (view_(object, &view) == 0 && view.plain_size() > 0 && has_plain_sign(object)) return true;
    PyErr_Clear();
    return false;
  }

 private:
  using View = int (*)(void* object, TensorView* view);

  struct ExchangeTable {
    uint32_t major, minor;
    void *older_table, *allocate, *export_owned, *import_owned;
    View view;
  };

  // A negative view keeps its sign in a flag, which DLPack leaves out.
  static bool has_plain_sign(PyObject* object) {
    static PyObject* const is_neg = PyObject_GetAttrString((PyObject*)Py_TYPE(object), "is_neg");
    PyObject* answer = PyObject_CallOneArg(is_neg, object);
    const bool is_plain = answer == Py_False;
    Py_XDECREF(answer);
    return is_plain;
  }

  PyObject* const type_;
  View view_ = nullptr;
};

}  // namespace moekit
