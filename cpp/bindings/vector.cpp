// The vector kernels, on contiguous float64 arrays of one size.
#include <pybind11/stl.h>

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
using Remembered = std::tuple<py::array, py::array, double, double, double, double>;

bool holds_doubles(const Remembered& pair) {
  return element_of(std::get<0>(pair)) == Element::float64;
}

Secant checked(const Remembered& pair, bool is_double, std::size_t n) {
  const auto& [s, y, s_unit, y_unit, sy, yy] = pair;
  const Element element = real_element(is_double);
  return {writable(s, element, n), writable(y, element, n), s_unit, y_unit, sy, yy};
}

std::pair<double, double> secant(const Remembered& empty, const py::array& x, py::handle old_x,
                                 py::handle g, py::handle old_g) {
  const Vectors v(x);
  const bool is_double = holds_doubles(empty);
  const Secant pair = v.call(&K::secant, v.n, is_double, checked(empty, is_double, v.n), v.in(x),
                             v.in(old_x), v.in(g), v.in(old_g));
  return {pair.sy, pair.yy};
}

py::object lbfgs(const std::vector<Remembered>& memory, const py::array& g, py::handle free,
                 py::handle diagonal) {
  const Vectors v(g);
  const bool is_double = memory.empty() || holds_doubles(memory[0]);
  std::vector<Secant> pairs;
  for (const Remembered& pair : memory) pairs.push_back(checked(pair, is_double, v.n));
  std::vector<double> scratch(pairs.size());
  Vector result(v.n);
  const bool usable =
      v.call(&K::lbfgs, v.n, is_double, pairs.data(), pairs.size(), v.in(g), v.optional(free),
             v.optional(diagonal), scratch.data(), result.mutable_data());
  return usable ? py::object(result) : py::none();
}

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
  module.def("secant", &secant);
  module.def("lbfgs", &lbfgs);

  py::class_<BoundFace>(module, "Face")
      .def(py::init<const py::array&, py::handle, py::handle, py::handle, double, py::object>())
      .def_property_readonly("slope", &BoundFace::slope)
      .def("free", &BoundFace::free)
      .def("restrict_direction", &BoundFace::restrict_direction)
      .def("advance", &BoundFace::advance)
      .def("path_slope", &BoundFace::path_slope);
}

}  // namespace downslope
