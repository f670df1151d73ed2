// The tests of convergence and progress, and Wolfe's search, for the loops in Python.
#include "solve/judges.h"

#include <pybind11/stl.h>

#include "bindings/module.h"
#include "bindings/solve/vectors.h"
#include "solve/wolfe.h"

namespace downslope {
namespace {

struct PythonLine {
  py::handle line;

  double call(const char* name, double t) const {
    return call_python(py::object(line.attr(name)), t).cast<double>();
  }
  double change(double t) const { return call("change", t); }
  double slope(double t) const { return call("slope", t); }
  double known_slope(double t) const { return call("known_slope", t); }
};

}  // namespace

void bind_judges(py::module_& module) {
  using solve::GradientTest, solve::Progress, solve::ScipyTest, solve::Wolfe;
  py::class_<GradientTest>(module, "GradientTest")
      .def(py::init([](const py::array& x, py::handle gradient, py::handle scales, double first) {
        const std::size_t n = x.size();
        return GradientTest(n, doubles(x, n), doubles(gradient, n), doubles_or_null(scales, n),
                            first);
      }))
      .def_readwrite("first_gradient", &GradientTest::first_gradient)
      .def("note_step",
           [](GradientTest& self, py::handle x, py::handle gradient) {
             if (const std::size_t n = self.awaited())
               self.note_step(doubles(x, n), doubles(gradient, n));
           })
      .def("reference", &GradientTest::reference)
      .def("allowed", &GradientTest::allowed)
      .def("has_drifted", &GradientTest::has_drifted)
      .def("has_run_away", &GradientTest::has_run_away);
  py::class_<ScipyTest>(module, "ScipyTest")
      .def(py::init([](double gtol, double ftol, bool is_absolute, double wanted) {
        return ScipyTest{gtol, ftol, is_absolute, wanted};
      }))
      .def("note", &ScipyTest::note)
      .def("holds", &ScipyTest::holds)
      .def("is_overdue", &ScipyTest::is_overdue);
  py::class_<Progress>(module, "Progress")
      .def(py::init<double, double, bool, double, double>())
      .def("note", &Progress::note)
      .def("is_idle", &Progress::is_idle)
      .def("wake", &Progress::wake)
      .def("has_crawled", &Progress::has_crawled);

  module.def("is_drowned", &solve::is_drowned);
  module.def("find_wolfe_step", [](py::handle line, double first_slope, double t, double decrease,
                                   double curvature, bool is_strong, int trials, int slopes) {
    PythonLine python{line};
    const auto found =
        Wolfe{decrease, curvature, is_strong, trials, slopes}.find(python, first_slope, t);
    return std::pair(found.length, found.is_satisfied);
  });
}

}  // namespace downslope
