// The vector kernels, on contiguous float64 arrays of one size.
#include <pybind11/stl.h>

#include "bindings/lbfgs_memory.h"
#include "bindings/module.h"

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

SecantHandle learn(LbfgsMemory& memory, py::handle x, py::handle old_x, py::handle g,
                   py::handle old_g, double s_unit, double y_unit) {
  const std::size_t n = memory.n;
  return memory.learn(doubles(x, n), doubles(old_x, n), doubles(g, n), doubles(old_g, n), s_unit,
                      y_unit);
}

py::object direction(const LbfgsMemory& memory, py::handle g, py::handle free,
                     py::handle diagonal) {
  const std::size_t n = memory.n;
  const double* const gradient = doubles(g, n);
  Vector result(n);
  const bool usable = memory.direction(gradient, doubles_or_null(free, n),
                                       doubles_or_null(diagonal, n), result.mutable_data());
  return usable ? py::object(result) : py::none();
}

// The steps and the changes as two matrices.
py::tuple stacked(const LbfgsMemory& memory) {
  if (!memory.is_double) throw py::value_error("only pairs of doubles can be stacked");
  const std::size_t n = memory.n, count = memory.pairs().size();
  Vector steps({count, n}), changes({count, n});
  for (std::size_t k = 0; k < count; ++k) {
    const Secant& pair = memory.pairs()[k]->data;
    std::copy_n(static_cast<const double*>(pair.s), n, steps.mutable_data() + k * n);
    std::copy_n(static_cast<const double*>(pair.y), n, changes.mutable_data() + k * n);
  }
  return py::make_tuple(steps, changes);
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
        const Vectors v(x);
        pair->measure(v.in(x), v.in(old_x), v.in(g), v.in(old_g));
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
  py::class_<LbfgsMemory>(module, "LbfgsMemory")
      .def(py::init<std::size_t, std::size_t, bool>())
      .def("learn", &learn)
      .def("direction", &direction)
      .def("stacked", &stacked)
      .def("clear", &LbfgsMemory::clear)
      .def("pairs", &LbfgsMemory::pairs);

  py::class_<BoundFace>(module, "Face")
      .def(py::init<const py::array&, py::handle, py::handle, py::handle, double, py::object>())
      .def_property_readonly("slope", &BoundFace::slope)
      .def("free", &BoundFace::free)
      .def("restrict_direction", &BoundFace::restrict_direction)
      .def("advance", &BoundFace::advance)
      .def("path_slope", &BoundFace::path_slope);
}

}  // namespace downslope
