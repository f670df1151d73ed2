// The quadratic subproblem of SQP, on contiguous float64 arrays.
#include "bindings/arrays.h"
#include "bindings/module.h"
#include "kernels/quadratic_api.h"

namespace downslope {
namespace {

// The step and the multipliers, or None if the Hessian is not positive definite or the solve fails.
py::object solve_quadratic(py::handle hessian, const py::array& gradient, py::handle jacobian,
                           const py::array& lower, py::handle upper, py::handle caps,
                           py::handle tolerances) {
  const std::size_t n = gradient.size(), rows = lower.size();
  if (n == 0 || rows < n) throw py::value_error("there must be a limit for each variable");
  const std::size_t m = rows - n;
  const QuadraticProgram program{n,
                                 m,
                                 doubles(hessian, n * n),
                                 doubles(gradient, n),
                                 doubles(jacobian, m * n),
                                 doubles(lower, rows),
                                 doubles(upper, rows),
                                 doubles(caps, rows),
                                 doubles(tolerances, rows)};
  py::array_t<double> step(n), multipliers(rows);
  double *const step_data = step.mutable_data(), *const lambda = multipliers.mutable_data();
  std::vector<double> scratch(quadratic_scratch(n, m));
  std::vector<std::size_t> indices(quadratic_indices(n, m));
  bool is_solved;
  {
    const ReleaseGil release(n * n * rows);
    is_solved =
        quadratic_kernels().solve(program, step_data, lambda, scratch.data(), indices.data());
  }
  return is_solved ? py::object(py::make_tuple(step, multipliers)) : py::none();
}

void update_hessian(py::handle hessian, const py::array& steps, py::handle changes) {
  if (steps.ndim() != 2) throw py::value_error("the steps must be the rows of a matrix");
  const std::size_t count = steps.shape(0), n = steps.shape(1);
  const double *const s = doubles(steps, count * n), *const y = doubles(changes, count * n);
  double* const matrix = writable_doubles(hessian, n * n);
  std::vector<double> scratch(2 * n);
  const ReleaseGil release(count * n * n);
  quadratic_kernels().update_hessian(n, count, s, y, matrix, scratch.data());
}

}  // namespace

void bind_quadratic(py::module_& module) {
  module.def("solve_quadratic", &solve_quadratic);
  module.def("update_hessian", &update_hessian);
}

}  // namespace downslope
