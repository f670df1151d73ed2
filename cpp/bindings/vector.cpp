// The vector kernels, on contiguous float64 arrays of one size.
#include <pybind11/stl.h>

#include <cmath>
#include <deque>
#include <memory>

#include "bindings/arrays.h"
#include "bindings/module.h"
#include "kernels/vector_api.h"

namespace downslope {
namespace {

using Vector = py::array_t<double>;

// Checks the arguments of a kernel against one length, and calls it.
struct Vectors {
  std::size_t n;

  explicit Vectors(const py::array& first) : n(first.size()) {}

  const double* in(py::handle x) const { return doubles(x, n); }
  const double* optional(py::handle x) const { return doubles_or_null(x, n); }
  double* out(py::handle x) const { return writable_doubles(x, n); }

  template <class Kernel, class... Arguments>
  auto call(Kernel VectorKernels::* kernel, const Arguments&... arguments) const {
    const ReleaseGil release(n);
    return (vector_kernels().*kernel)(arguments...);
  }

  // For a kernel whose last argument is its output.
  template <class Kernel, class... Arguments>
  Vector make(Kernel VectorKernels::* kernel, const Arguments&... arguments) const {
    Vector result(n);
    call(kernel, arguments..., result.mutable_data());
    return result;
  }
};

using K = VectorKernels;

// The change in x and in the gradient over one step, in arrays that Python can read.
struct BoundSecant {
  py::array s, y;
  Secant data;

  BoundSecant(std::size_t n, bool is_double)
      : s(allocate(n, is_double)), y(allocate(n, is_double)) {
    data = {s.mutable_data(), y.mutable_data(), 1, 1, 0, 0};
  }
  static py::array allocate(std::size_t n, bool is_double) {
    return is_double ? py::array(Vector(n)) : py::array(py::array_t<float>(n));
  }
  void measure(py::handle x, py::handle old_x, py::handle g, py::handle old_g) {
    const Vectors v(s);
    const bool is_double = s.itemsize() == sizeof(double);
    data = v.call(&K::secant, v.n, is_double, data, v.in(x), v.in(old_x), v.in(g), v.in(old_g));
  }
};
using SecantHandle = std::shared_ptr<BoundSecant>;

// The pairs of L-BFGS, oldest first.
class Memory {
 public:
  Memory(std::size_t capacity, std::size_t n, bool is_double)
      : capacity_(capacity), n_(n), is_double_(is_double) {}

  // Keeps the step if its curvature is positive. A later call may write over the result's arrays,
  // which saves the page faults of new ones.
  SecantHandle learn(py::handle x, py::handle old_x, py::handle g, py::handle old_g, double s_unit,
                     double y_unit) {
    const SecantHandle pair = spare_ ? spare_ : std::make_shared<BoundSecant>(n_, is_double_);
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

  py::object direction(const py::array& g, py::handle free, py::handle diagonal) const {
    const Vectors v(g);
    if (v.n != n_) throw py::value_error("the gradient has the wrong size");
    std::vector<Secant> pairs;
    pairs.reserve(pairs_.size());
    for (const SecantHandle& pair : pairs_) pairs.push_back(pair->data);
    std::vector<double> scratch(pairs.size());
    Vector result(n_);
    const bool usable =
        v.call(&K::lbfgs, n_, is_double_, pairs.data(), pairs.size(), v.in(g), v.optional(free),
               v.optional(diagonal), scratch.data(), result.mutable_data());
    return usable ? py::object(result) : py::none();
  }

  void clear() { pairs_.clear(); }
  const std::deque<SecantHandle>& pairs() const { return pairs_; }

 private:
  std::size_t capacity_, n_;
  bool is_double_;
  std::deque<SecantHandle> pairs_;
  SecantHandle spare_;
};

// The face at x, with the arrays that it points to.
class BoundFace {
 public:
  BoundFace(const py::array& x, py::handle gradient, py::handle lower, py::handle upper, double l1,
            py::object factors)
      : v_(x), x_(x), floor_(v_.n), ceiling_(v_.n), slope_(v_.n), l1_(l1), factors_(factors) {
    v_.call(&K::choose_face, face(), v_.in(x), v_.in(gradient), v_.in(lower), v_.in(upper));
  }

  Vector slope() const { return slope_; }
  Vector free(double length, py::handle scaled_slope) const {
    return v_.make(&K::mark_free, face(), v_.in(x_), length, v_.in(scaled_slope));
  }
  void restrict_direction(double length, py::handle scaled_slope, py::handle direction) const {
    v_.call(&K::restrict_direction, face(), v_.in(x_), length, v_.in(scaled_slope),
            v_.out(direction));
  }
  Vector advance(double t, py::handle direction) const {
    return v_.make(&K::advance, face(), v_.in(x_), t, v_.in(direction));
  }
  double path_slope(py::handle x, py::handle gradient, py::handle direction) const {
    return v_.call(&K::path_slope, face(), v_.in(x), v_.in(gradient), v_.in(direction));
  }

 private:
  Face face() const {
    return {v_.n, l1_, v_.optional(factors_), v_.out(floor_), v_.out(ceiling_), v_.out(slope_)};
  }

  Vectors v_;
  py::array x_;
  Vector floor_, ceiling_, slope_;
  double l1_;
  py::object factors_;
};

}  // namespace

void bind_vectors(py::module_& module) {
  using namespace py::literals;
  module.def("dot", [](const py::array& x, py::handle y) {
    const Vectors v(x);
    return v.call(&K::dot, v.n, v.in(x), v.in(y));
  });
  module.def(
      "distance",
      [](const py::array& x, py::handle y) {
        const Vectors v(x);
        return v.call(&K::distance, v.n, v.in(x), v.optional(y));
      },
      "x"_a, "y"_a = py::none());
  module.def("l1_norm", [](const py::array& x) {
    const Vectors v(x);
    return v.call(&K::l1_norm, v.n, v.in(x));
  });
  module.def(
      "peak",
      [](const py::array& g, py::handle x, py::handle scales) {
        const Vectors v(g);
        return v.call(&K::peak, v.n, v.in(g), v.optional(x), v.optional(scales));
      },
      "g"_a, "x"_a = py::none(), "scales"_a = py::none());
  module.def("combine", [](double a, const py::array& x, double b, py::handle y) {
    const Vectors v(x);
    return v.make(&K::combine, v.n, a, v.in(x), b, v.in(y));
  });
  module.def("multiply", [](const py::array& x, py::handle y) {
    const Vectors v(x);
    return v.make(&K::multiply, v.n, v.in(x), v.in(y));
  });
  // What each iterate is asked for: ‖g‖₂, max |gᵢ|·max(|xᵢ|, scaleᵢ) and max |xᵢ|.
  module.def("norms", [](const py::array& g, py::handle x, py::handle scales) {
    const Vectors v(g);
    return std::tuple(v.call(&K::distance, v.n, v.in(g), nullptr),
                      v.call(&K::peak, v.n, v.in(g), v.in(x), v.optional(scales)),
                      v.call(&K::peak, v.n, v.in(x), nullptr, nullptr));
  });

  py::class_<BoundSecant, SecantHandle>(module, "Secant")
      .def(py::init([](const py::array& x, py::handle old_x, py::handle g, py::handle old_g) {
        const auto pair = std::make_shared<BoundSecant>(x.size(), true);
        pair->measure(x, old_x, g, old_g);
        return pair;
      }))
      .def_readonly("s", &BoundSecant::s)
      .def_readonly("y", &BoundSecant::y)
      .def_property_readonly(
          "units",
          [](const BoundSecant& pair) { return std::pair(pair.data.s_unit, pair.data.y_unit); })
      .def_property_readonly("products", [](const BoundSecant& pair) {
        return std::pair(pair.data.sy, pair.data.yy);
      });
  py::class_<Memory>(module, "LbfgsMemory")
      .def(py::init<std::size_t, std::size_t, bool>())
      .def("learn", &Memory::learn)
      .def("direction", &Memory::direction)
      .def("clear", &Memory::clear)
      .def("pairs", &Memory::pairs);

  py::class_<BoundFace>(module, "Face")
      .def(py::init<const py::array&, py::handle, py::handle, py::handle, double, py::object>())
      .def_property_readonly("slope", &BoundFace::slope)
      .def("free", &BoundFace::free)
      .def("restrict_direction", &BoundFace::restrict_direction)
      .def("advance", &BoundFace::advance)
      .def("path_slope", &BoundFace::path_slope);
}

}  // namespace downslope
