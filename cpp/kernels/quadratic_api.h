// The quadratic subproblem of SQP, and its Hessian. Plain data, shared by all builds.
#pragma once

#include <cstddef>

#include "runtime/isa.h"

namespace downslope {

// Minimize ½·dᵀB·d + gᵀd + Σ capᵢ·dist(aᵢᵀd, [lowerᵢ, upperᵢ]) for a positive definite B.
//
// There are m + n rows aᵢ: those of the Jacobian, and then those of the identity, which are the
// bounds on d. A row with an infinite cap is a hard constraint, and the others are elastic.
struct QuadraticProgram {
  std::size_t n, m;
  const double *hessian, *gradient, *jacobian;  // n × n, n and m × n, by rows.
  const double *lower, *upper, *caps;           // m + n each.
  // m + n violations that do not count in a row that the active rows nearly span. Without them,
  // a constraint that is stated twice would contradict itself by rounding.
  const double* tolerances;
};

struct QuadraticKernels {
  // Writes d, and m + n multipliers λ with B·d + g + Σ λᵢ·aᵢ = 0. One is positive at its row's
  // upper limit, negative at the lower, and ±cap beyond them. False if B is not positive
  // definite, or the hard constraints contradict each other.
  bool (*solve)(const QuadraticProgram&, double* step, double* multipliers, double* scratch,
                std::size_t* indices);
  // Applies `count` damped BFGS updates to an n × n matrix, from the rows of `steps` and of the
  // gradient's `changes`. `scratch` holds 2n numbers.
  void (*update_hessian)(std::size_t n, std::size_t count, const double* steps,
                         const double* changes, double* hessian, double* scratch);
};

// The lengths of `scratch` and `indices`.
constexpr std::size_t quadratic_scratch(std::size_t n, std::size_t m) {
  return 2 * n * n + 8 * n + m;
}
constexpr std::size_t quadratic_indices(std::size_t n, std::size_t m) { return 2 * n + m; }

DOWNSLOPE_DISPATCH(QuadraticKernels, quadratic_kernels)

}  // namespace downslope
