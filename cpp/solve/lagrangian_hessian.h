// SQP's positive definite model of the Hessian of the Lagrangian.
#pragma once

#include <deque>

#include "solve/numbers.h"

namespace downslope::solve {

// Positive if a step and the gradient's change over it are more nearly parallel once scaled. They
// are parallel where the variables are perfectly scaled. So this tells estimated scales that are
// real from those of a start whose entries merely differ in size.
double evidence_for(size_t n, const double* scales, const double* step, const double* change);

// The damped BFGS matrix of the last steps, which is built afresh for each subproblem.
//
// That lets the early steps, which poor multipliers and a poor guess of the curvature spoil in a
// matrix that is updated in place, count with the latest of both.
class DampedBfgs {
 public:
  explicit DampedBfgs(size_t n) : n_(n) {}

  // Starts from curvature / scale² on the diagonal. The identity may replace estimated scales.
  void guess(double curvature, const Vector& scales, bool are_estimated);
  void start_from(const double* hessian);
  // From a step, and the changes in the objective's gradient and in the Jacobian over it.
  void learn(const Vector& step, Vector gradient, Vector jacobian, const Vector& multipliers);

  const Vector& matrix() const { return matrix_; }
  const Vector& steps() const { return steps_; }  // One after another.

 private:
  void forget();

  size_t n_;
  Vector matrix_, initial_, steps_, changes_, estimated_scales_;
  std::deque<std::pair<Vector, Vector>> parts_;  // For the newest steps.
  bool is_a_guess_ = true;
  double evidence_ = 0;
};

}  // namespace downslope::solve
