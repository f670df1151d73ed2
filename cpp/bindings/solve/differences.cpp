// Finite differences of a Python function.
#include "solve/differences.h"

#include "bindings/module.h"
#include "bindings/solve/vectors.h"

namespace downslope {
namespace {

// A parallel map gets at most so many points at once, since each is a copy of x.
constexpr std::size_t kPointsPerMap = 512;

void read_values(py::handle result, std::size_t m, double* values) {
  if (m == 1 && PyFloat_Check(result.ptr())) {
    *values = PyFloat_AS_DOUBLE(result.ptr());
  } else {
    std::copy_n(doubles(result, m), m, values);
  }
}

struct BoundDifferences : solve::Differences {
  using Differences::Differences;
  bool is_in_use = false;

  // `function` takes one point. `map`, unless it is None, takes a list of them and returns one.
  DoubleArray of(py::handle function, py::handle map, py::handle x, const py::array& values,
                 double eps) {
    const InUse guard(is_in_use);
    const std::size_t n = size(), m = values.size();
    const double* const centre = doubles(x, n);
    const auto point = [&](const solve::Probe& probe) {
      DoubleArray moved = to_numpy(centre, n);
      moved.mutable_data()[probe.variable] = probe.target;
      return moved;
    };
    const auto evaluate = [&](const std::vector<solve::Probe>& probes) {
      for (std::size_t first = 0, count = 1; first < probes.size(); first += count) {
        if (map.is_none()) {
          read_values(call_python(function, point(probes[first])), m, probes[first].values);
          continue;
        }
        count = std::min(kPointsPerMap, probes.size() - first);
        py::list points;
        for (std::size_t k = 0; k < count; ++k) points.append(point(probes[first + k]));
        const py::list results = call_python(map, points);
        for (std::size_t k = 0; k < count; ++k) {
          read_values(py::object(results[k]), m, probes[first + k].values);
        }
      }
    };
    DoubleArray rows({n, m});
    take({centre, doubles(values, m), m, eps, evaluate}, rows.mutable_data());
    return rows;
  }
};

}  // namespace

void bind_differences(py::module_& module) {
  using Self = BoundDifferences;
  py::class_<Self>(module, "Differences")
      .def(py::init([](std::size_t n, py::handle lower, py::handle upper, bool may_go_forward,
                       py::handle absolute, py::handle relative) {
        return new Self(bounds_of(n, lower, upper), may_go_forward, doubles_or_null(absolute, n),
                        doubles_or_null(relative, n));
      }))
      .def("of", &Self::of)
      .def("set_scales",
           [](Self& self, py::handle scales) {
             self.set_scales(doubles_or_null(scales, self.size()));
           })
      .def("set_noise", &Self::set_noise)
      .def("go_central", &Self::go_central)
      .def("noise", &Self::noise)
      .def("lengths",
           [](const Self& self, py::handle at) {
             const double* const x = doubles(at, self.size());
             return tabulate(self.size(), [&](std::size_t i) { return self.length(i, x[i]); });
           })
      .def("central_steps",
           [](const Self& self, py::handle at, double eps) {
             const double* const x = doubles(at, self.size());
             return tabulate(self.size(),
                             [&](std::size_t i) { return self.central_step(i, x[i], eps); });
           })
      .def_property_readonly("curvatures",
                             [](const Self& self) { return to_numpy(self.curvatures()); })
      .def_property_readonly("was_forward", &Self::was_forward)
      .def_property_readonly("suspects_noise", &Self::suspects_noise);
}

}  // namespace downslope
