// Reads another library's tensor in place, through version 1 of DLPack's C exchange interface.
#pragma once

#include "bindings/arrays.h"

namespace downslope {

// Laid out as the standard's DLTensor. Strides count elements.
struct Tensor {
  void* data;
  std::int32_t device_type, device_id, ndim;
  std::uint8_t type_code, bits;
  std::uint16_t lanes;
  const std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};

// Nothing unless the object's type has the interface, and the object has strided memory.
std::optional<Tensor> tensor_of(py::handle object);
bool offers_views(py::handle object);  // Whether its type has that interface at all.

// Worth asking first where it is likely: PyTorch takes a millisecond to refuse a sparse tensor.
bool is_sparse(py::handle object);

// The shape and strides of a tensor whose entries lie in the order of some array's.
struct TensorLayout {
  std::vector<std::int64_t> shape, strides;

  TensorLayout() = default;
  // `axes` lists the tensor's axis for each of the array's. Empty means the same order.
  TensorLayout(const Layout& array, const std::vector<int>& axes);
};

struct TensorValues {
  void* data;
  Element element;
};

// The values of an aligned tensor on the CPU with this layout, if its memory holds them as they
// are.
std::optional<TensorValues> values_if_like(py::handle object, const TensorLayout& layout);

}  // namespace downslope
