// Moving the small solvers' vectors in and out of NumPy.
#pragma once

#include "bindings/arrays.h"
#include "solve/numbers.h"

namespace downslope {

using DoubleArray = py::array_t<double>;

inline DoubleArray to_numpy(const double* values, std::size_t n) {
  DoubleArray array(n);
  std::copy_n(values, n, array.mutable_data());
  return array;
}
inline DoubleArray to_numpy(const solve::Vector& values) {
  return to_numpy(values.data(), values.size());
}

inline solve::Vector copy_of(py::handle array, std::size_t size) {
  const double* const values = doubles(array, size);
  return {values, values + size};
}

template <class Entry>
DoubleArray tabulate(std::size_t n, Entry entry) {
  DoubleArray array(n);
  double* const values = array.mutable_data();
  for (std::size_t i = 0; i < n; ++i) values[i] = entry(i);
  return array;
}

inline solve::Bounds bounds_of(std::size_t n, py::handle lower, py::handle upper) {
  if (n == 0) throw py::value_error("there must be a variable");
  return {n, doubles_or_null(lower, n), doubles_or_null(upper, n)};
}

// Marks an object as in use. The caller's function may run meanwhile, and so may other threads.
class InUse {
 public:
  explicit InUse(bool& flag) : flag_(flag) {
    if (flag) throw py::value_error("this solver is in use already");
    flag = true;
  }
  InUse(const InUse&) = delete;
  ~InUse() { flag_ = false; }

 private:
  bool& flag_;
};

}  // namespace downslope
