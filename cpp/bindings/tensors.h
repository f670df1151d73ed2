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

// The data of an aligned tensor on the CPU with this layout, or else null.
void* data_if_like(const Tensor& tensor, const Layout& layout);

}  // namespace downslope
