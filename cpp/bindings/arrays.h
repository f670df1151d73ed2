// Checks on NumPy arrays. No pointer reaches a kernel without passing one.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "bindings/interpreter.h"
#include "kernels/step_api.h"

namespace downslope {

// bfloat16 values travel as uint16, since NumPy has no such type.
enum class Element { float32, float64, float16, bfloat16, int8, uint8, int16, int32, int64, other };

Element element_of(const py::array& array);
inline Element real_element(bool is_double) {
  return is_double ? Element::float64 : Element::float32;
}
inline bool is_aligned(const py::array& array) {
  return reinterpret_cast<std::uintptr_t>(array.data()) % array.itemsize() == 0 ||
         array.size() == 0;
}

// An ndarray itself. Subclasses, such as masked arrays, may mean something else by their data.
bool is_plain_array(py::handle object);

// The data of an aligned, contiguous array of `size` elements. Raises ValueError for anything else.
const void* readable(py::handle object, Element element, std::size_t size);
void* writable(py::handle object, Element element, std::size_t size);

// The same for float64. Where it says so, None gives null.
inline const double* doubles(py::handle array, std::size_t size) {
  return static_cast<const double*>(readable(array, Element::float64, size));
}
inline double* writable_doubles(py::handle array, std::size_t size) {
  return static_cast<double*>(writable(array, Element::float64, size));
}
inline const double* doubles_or_null(py::handle array, std::size_t size) {
  return array.is_none() ? nullptr : doubles(array, size);
}
inline double* writable_doubles_or_null(py::handle array, std::size_t size) {
  return array.is_none() ? nullptr : writable_doubles(array, size);
}

// The shape, element type and memory order of a contiguous array.
class Layout {
 public:
  explicit Layout(const py::array& array);

  bool matches(const py::array& array) const;
  bool matches_but_for_element(const py::array& array) const;
  py::array allocate() const;

  const std::vector<py::ssize_t>& shape() const { return shape_; }
  std::size_t size() const { return size_; }
  Element element() const { return element_; }
  bool c_order() const { return order_ == py::array::c_style; }

 private:
  std::vector<py::ssize_t> shape_;
  std::size_t size_;
  Element element_;
  int order_;
};

// A contiguous array's bytes.
struct Extent {
  std::uintptr_t begin, end;

  Extent(const void* data, std::size_t bytes)
      : begin(reinterpret_cast<std::uintptr_t>(data)), end(begin + bytes) {}
  explicit Extent(const py::array& array) : Extent(array.data(), array.nbytes()) {}

  bool overlaps(Extent other) const {
    return begin < other.end && other.begin < end && begin != end && other.begin != other.end;
  }
};

// The index of the entry with this name, in a table of rules or losses.
template <class Info>
int find_by_name(const Info* table, int count, const std::string& name) {
  for (int i = 0; i < count; ++i) {
    if (name == table[i].name) return i;
  }
  throw py::value_error("there is no kernel named " + name);
}

}  // namespace downslope
