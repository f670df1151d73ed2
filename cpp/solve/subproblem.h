// SQP's quadratic subproblem, with an elastic mode for linearizations that are inconsistent.
#pragma once

#include <optional>

#include "solve/numbers.h"

namespace downslope::solve {

// A point with its derivatives.
struct Iterate {
  Vector x, sizes, gradient;
  double value;
  Vector values, jacobian;  // Of the constraints. The Jacobian lies by rows.
  // For each row: how much it changes over the variables' sizes, and the violation that is none.
  Vector magnitudes, allowed;
};

struct Solution {
  Vector step, multipliers;
  Vector penalties;  // In the elastic mode: the weights of the violations.
};

// Minimize gᵀd + ½·dᵀB·d within the bounds, subject to the linearized constraints.
class Subproblem {
 public:
  Subproblem(Bounds variables, Bounds rows)
      : bounds(std::move(variables)), limits(std::move(rows)) {}

  // `reach` is the longest step that will be taken, in the variables' sizes.
  std::optional<Solution> solve(const Iterate& here, const Vector& hessian, double reach);
  // The second-order correction: the step for constraints that have these values at x.
  std::optional<Solution> correct(const Iterate& here, const Vector& hessian, const Solution& first,
                                  const Vector& x, const Vector& values) const;
  // Σ weight·(violation before - violation after), if the constraints were linear.
  double reduction(const Iterate& here, const Vector& step, const Vector& weights) const;

  const Bounds bounds, limits;

 private:
  std::optional<Solution> elastic(const Iterate& here, const Vector& hessian);
  std::optional<Solution> solve_with(const Iterate& here, const Vector& hessian,
                                     const Vector& values, const Vector& caps) const;

  double weight_ = 0, radius_ = kInfinity;
  Vector unit_penalties_;
};

}  // namespace downslope::solve
