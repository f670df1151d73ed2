// The arithmetic on the rows of lower ≤ c(x) ≤ upper. NumPy would spend longer on its calls.
#include "solve/limits.h"

#include "bindings/module.h"
#include "bindings/solve/vectors.h"

namespace downslope {
namespace {

class Limits {
 public:
  Limits(const py::array& lower, py::handle upper)
      : m_(lower.size()), limits_(m_, doubles(lower, m_), doubles(upper, m_)) {}

  DoubleArray violations(py::handle values) const {
    const double* const c = doubles(values, m_);
    return tabulate(m_, [&](std::size_t k) { return limits_.violation(k, c[k]); });
  }

  DoubleArray slacks(py::handle values, py::handle multipliers) const {
    const double *const c = doubles(values, m_), *const lambda = doubles(multipliers, m_);
    return tabulate(m_, [&](std::size_t k) { return solve::slack(limits_, k, c[k], lambda[k]); });
  }

  // From what `row_sizes` gives: the magnitudes, the same with 1 for those that are of no use, the
  // violations that count as none, and the rounding.
  py::tuple measure(py::handle values, py::handle row_slopes, py::handle row_terms,
                    py::handle least_magnitudes, double eps, double tolerance) const {
    const double *const c = doubles(values, m_), *const slopes = doubles(row_slopes, m_);
    const double *const terms = doubles(row_terms, m_), *const least =
                                                            doubles(least_magnitudes, m_);
    std::vector<solve::RowMeasure> rows;
    for (std::size_t k = 0; k < m_; ++k) {
      rows.emplace_back(limits_, k, c[k], slopes[k], terms[k], least[k], eps, tolerance);
    }
    const auto column = [&](double solve::RowMeasure::* field) {
      return tabulate(m_, [&](std::size_t k) { return rows[k].*field; });
    };
    using Row = solve::RowMeasure;
    return py::make_tuple(column(&Row::measured), column(&Row::magnitude), column(&Row::allowed),
                          column(&Row::rounding));
  }

 private:
  std::size_t m_;
  solve::Bounds limits_;
};

// For each row of a dense Jacobian: max |Jᵢ|·sizeᵢ, and Σ |Jᵢ·xᵢ|.
py::tuple row_sizes(const py::array& jacobian, const py::array& at, py::handle variable_sizes) {
  const std::size_t n = at.size(), m = n ? jacobian.size() / n : 0;
  const double *const rows = doubles(jacobian, m * n), *const x = doubles(at, n);
  const double* const sizes = doubles(variable_sizes, n);
  const auto slope = [&](std::size_t k) { return solve::row_slope(n, rows + k * n, sizes); };
  const auto terms = [&](std::size_t k) { return solve::absolute_dot(n, rows + k * n, x); };
  return py::make_tuple(tabulate(m, slope), tabulate(m, terms));
}

}  // namespace

void bind_limits(py::module_& module) {
  py::class_<Limits>(module, "Limits")
      .def(py::init<const py::array&, py::handle>())
      .def("violations", &Limits::violations)
      .def("slacks", &Limits::slacks)
      .def("measure", &Limits::measure);
  module.def("row_sizes", &row_sizes);
  // Whether no magnitude exceeds its limit.
  module.def("is_within", [](const py::array& values, py::handle limits) {
    const std::size_t m = values.size();
    const double *const x = doubles(values, m), *const most = doubles(limits, m);
    return std::equal(x, x + m, most, [](double a, double b) { return std::abs(a) <= b; });
  });
  // Σ |xᵢ·yᵢ|.
  module.def("absolute_dot", [](const py::array& first, py::handle second) {
    const std::size_t m = first.size();
    const double *const x = doubles(first, m), *const y = doubles(second, m);
    return solve::absolute_dot(m, x, y);
  });
}

}  // namespace downslope
