// Arrays of each storage, as the Buffers that the step kernels read.
#pragma once

#include "bindings/arrays.h"

namespace downslope {

// For aligned values in a job of this type. Nothing if they are not floats.
std::optional<Storage> storage_of(Element element, bool is_double);

// For a contiguous array. Nothing if it cannot be read in place.
std::optional<Buffer> buffer_of(const py::array& array, bool is_double);

// For int8 or uint8 codes in C order, and their int16 scales. An array of one axis is one row.
Buffer buffer_of_codes(const py::array& codes, const py::array& scales);

// For 16-bit weights, and the low bits of bfloat16 ones or the float32 values of float16 ones.
Buffer buffer_with_master(const py::array& weights, const py::array& master);

}  // namespace downslope
