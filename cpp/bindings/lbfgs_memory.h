// The pairs of L-BFGS, in arrays that Python can read.
#pragma once

#include <cmath>
#include <deque>
#include <memory>

#include "bindings/arrays.h"
#include "kernels/vector_api.h"

namespace downslope {

// The change in x and in the gradient over one step.
struct BoundSecant {
  py::array s, y;
  Secant data;

  BoundSecant(std::size_t n, bool is_double)
      : s(allocate(n, is_double)), y(allocate(n, is_double)) {
    data = {s.mutable_data(), y.mutable_data(), 1, 1, 0, 0};
  }
  static py::array allocate(std::size_t n, bool is_double) {
    return is_double ? py::array(py::array_t<double>(n)) : py::array(py::array_t<float>(n));
  }
  void measure(const double* x, const double* old_x, const double* g, const double* old_g) {
    const std::size_t n = s.size();
    const bool is_double = s.itemsize() == sizeof(double);
    const ReleaseGil release(n);
    data = vector_kernels().secant(n, is_double, data, x, old_x, g, old_g);
  }
};
using SecantHandle = std::shared_ptr<BoundSecant>;

// The oldest pair comes first.
class LbfgsMemory {
 public:
  LbfgsMemory(std::size_t capacity, std::size_t size, bool of_doubles)
      : n(size), is_double(of_doubles), capacity_(capacity) {}

  const std::size_t n;
  const bool is_double;

  // Keeps the step if its curvature is positive. A later call may write over the result's arrays,
  // which saves the page faults of new ones.
  SecantHandle learn(const double* x, const double* old_x, const double* g, const double* old_g,
                     double s_unit, double y_unit) {
    const SecantHandle pair = spare_ ? spare_ : std::make_shared<BoundSecant>(n, is_double);
    pair->data.s_unit = s_unit, pair->data.y_unit = y_unit;
    pair->measure(x, old_x, g, old_g);
    spare_ = pair;
    if (pair->data.sy > 0 && std::isfinite(pair->data.yy)) {
      pairs_.push_back(std::move(spare_));
      if (pairs_.size() > capacity_) {
        spare_ = pairs_.front();
        pairs_.pop_front();
      }
    }
    return pair;
  }

  // As the kernel `lbfgs`.
  bool direction(const double* g, const double* free, const double* diagonal, double* out) const {
    std::vector<Secant> pairs;
    pairs.reserve(pairs_.size());
    for (const SecantHandle& pair : pairs_) pairs.push_back(pair->data);
    std::vector<double> scratch(pairs.size());
    const ReleaseGil release(n);
    return vector_kernels().lbfgs(n, is_double, pairs.data(), pairs.size(), g, free, diagonal,
                                  scratch.data(), out);
  }

  void clear() { pairs_.clear(); }
  const std::deque<SecantHandle>& pairs() const { return pairs_; }

 private:
  std::size_t capacity_;
  std::deque<SecantHandle> pairs_;
  SecantHandle spare_;
};

}  // namespace downslope
