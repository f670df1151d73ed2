#include "bindings/arrays.h"

#include <algorithm>
#include <bit>

namespace downslope {
namespace {

constexpr int kContiguous = int(py::array::c_style) | int(py::array::f_style);

}  // namespace

Element element_of(const py::array& array) {
  const py::dtype type = array.dtype();
  if (type.byteorder() == (std::endian::native == std::endian::little ? '>' : '<')) {
    return Element::other;
  }
  const auto size = type.itemsize();
  switch (type.kind()) {
    case 'f':
      if (size == 2) return Element::float16;
      return size == 4 ? Element::float32 : size == 8 ? Element::float64 : Element::other;
    case 'i':
      if (size <= 2) return size == 1 ? Element::int8 : Element::int16;
      return size == 4 ? Element::int32 : size == 8 ? Element::int64 : Element::other;
    case 'u':
      return size == 1 ? Element::uint8 : size == 2 ? Element::bfloat16 : Element::other;
    default:
      return Element::other;
  }
}

bool is_plain_array(py::handle object) {
  return Py_TYPE(object.ptr()) == py::detail::npy_api::get().PyArray_Type_;
}

const void* readable(py::handle object, Element element, std::size_t size) {
  if (py::isinstance<py::array>(object)) {
    const auto array = py::reinterpret_borrow<py::array>(object);
    if (element_of(array) == element && std::size_t(array.size()) == size &&
        (array.flags() & kContiguous) && is_aligned(array)) {
      return array.data();
    }
  }
  throw py::value_error("a kernel was given an array of the wrong size, dtype or layout");
}

void* writable(py::handle object, Element element, std::size_t size) {
  readable(object, element, size);
  return py::reinterpret_borrow<py::array>(object).mutable_data();
}

Layout::Layout(const py::array& array)
    : shape_(array.shape(), array.shape() + array.ndim()),
      size_(array.size()),
      element_(element_of(array)),
      order_(array.flags() & py::array::c_style ? py::array::c_style : py::array::f_style) {
  if (!(array.flags() & kContiguous)) throw py::value_error("the array is not contiguous");
}

bool Layout::matches(const py::array& array) const {
  return element_of(array) == element_ && matches_but_for_element(array);
}

bool Layout::matches_but_for_element(const py::array& array) const {
  return (array.flags() & order_) &&
         std::equal(shape_.begin(), shape_.end(), array.shape(), array.shape() + array.ndim());
}

py::array Layout::allocate() const {
  const auto type = element_ == Element::float64 ? py::dtype::of<double>() : py::dtype::of<float>();
  if (c_order()) return py::array(type, shape_);
  return py::array(type, shape_, py::detail::f_strides(shape_, type.itemsize()));
}

}  // namespace downslope
