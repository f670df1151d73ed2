// The steps of SQP.
#include "solve/sqp.h"

#include "bindings/module.h"
#include "bindings/solve/sqp_batch.h"
#include "solve/complement.h"

namespace downslope {
namespace {

DoubleArray rows_of(const solve::Vector& values, std::size_t n) {
  return DoubleArray({values.size() / n, n}, values.data());
}

// `evaluate` makes an `Evaluation` from an x.
class PythonTrials final : public solve::Trials {
 public:
  PythonTrials(py::handle evaluate, std::size_t m) : evaluate_(evaluate), m_(m) {}

  solve::Values at(const solve::Vector& x) override {
    last = call_python(evaluate_, to_numpy(x));
    return {last.attr("own").attr("value").cast<double>(),
            copy_of(py::object(last.attr("values")), m_)};
  }
  bool last_has_derivatives() override {
    return call_python(py::object(last.attr("has_derivatives"))).cast<bool>();
  }

  py::object last;

 private:
  py::handle evaluate_;
  std::size_t m_;
};

struct BoundSqp : solve::Sqp {
  std::size_t n, m;
  bool is_in_use = false;

  BoundSqp(std::size_t size, py::handle lower, py::handle upper, const py::array& row_lower,
           py::handle row_upper, py::handle scales, bool are_estimated)
      : Sqp(bounds_of(size, lower, upper),
            {std::size_t(row_lower.size()), doubles(row_lower, row_lower.size()),
             doubles(row_upper, row_lower.size())},
            solve::copy_or_fill(doubles_or_null(scales, size), size, 1), are_estimated),
        n(size),
        m(row_lower.size()) {}
};

// The step, the multipliers and whether the mode is elastic; or None.
py::object propose(BoundSqp& self, py::handle x, double value, py::handle gradient,
                   py::handle values, py::handle jacobian, py::handle magnitudes,
                   py::handle allowed) {
  const InUse guard(self.is_in_use);
  const std::size_t n = self.n, m = self.m;
  solve::Iterate here{copy_of(x, n),          {},
                      copy_of(gradient, n),   value,
                      copy_of(values, m),     copy_of(jacobian, m * n),
                      copy_of(magnitudes, m), copy_of(allowed, m)};
  const auto& solution = [&]() -> const std::optional<solve::Solution>& {
    const ReleaseGil release(n * n * (m + n));
    return self.propose(std::move(here));
  }();
  if (!solution) return py::none();
  return py::make_tuple(to_numpy(solution->step), to_numpy(solution->multipliers),
                        !solution->penalties.empty());
}

}  // namespace

void bind_sqp(py::module_& module) {
  using Self = BoundSqp;
  py::class_<Self>(module, "Sqp")
      .def(py::init<std::size_t, py::handle, py::handle, const py::array&, py::handle, py::handle,
                    bool>())
      .def("reset",
           [](Self& self, py::handle gradient, double extent) {
             const InUse guard(self.is_in_use);
             self.reset(doubles(gradient, self.n), extent);
           })
      .def("start_from",
           [](Self& self, py::handle hessian) {
             const InUse guard(self.is_in_use);
             self.model.start_from(doubles(hessian, self.n * self.n));
           })
      .def("learn",
           [](Self& self, py::handle x, py::handle gradient, py::handle jacobian) {
             const InUse guard(self.is_in_use);
             self.learn(doubles(x, self.n), doubles(gradient, self.n),
                        doubles(jacobian, self.m * self.n));
           })
      .def("propose", &propose)
      .def("search",
           [](Self& self, py::handle evaluate, double noise, py::handle row_noise) -> py::object {
             const InUse guard(self.is_in_use);
             PythonTrials trials(evaluate, self.m);
             return self.search(trials, noise, doubles(row_noise, self.m)) ? trials.last
                                                                           : py::none();
           })
      .def("run_batch",
           [](Self& self, Batch& batch, py::handle values, py::handle jacobian, py::handle least,
              py::handle weights, py::handle allowed, py::handle noise, double tolerance) {
             const InUse guard(self.is_in_use), other(batch.is_in_use);
             const std::size_t m = self.m;
             return SqpSteps(batch, self,
                             {values, jacobian, copy_of(least, m), copy_of(weights, m),
                              copy_of(allowed, m), copy_of(noise, m), tolerance})
                 .run();
           })
      .def("forget_merits",
           [](Self& self) {
             const InUse guard(self.is_in_use);
             self.forget_merits();
           })
      .def("steps", [](const Self& self) { return rows_of(self.model.steps(), self.n); })
      .def_property_readonly("typical_curvature", &Self::typical_curvature);

  module.def("evidence_for", [](const py::array& scales, py::handle step, py::handle change) {
    const std::size_t n = scales.size();
    return solve::evidence_for(n, doubles(scales, n), doubles(step, n), doubles(change, n));
  });
  module.def("complement", [](const py::array& rows, double least) {
    if (rows.ndim() != 2 || !rows.shape(1) || !(rows.flags() & py::array::c_style)) {
      throw py::value_error("the rows must be those of a matrix");
    }
    const std::size_t n = rows.shape(1);
    return rows_of(solve::complement(n, copy_of(rows, rows.size()), least), n);
  });
}

}  // namespace downslope
