// The steps of line-search SQP on the ℓ₁ merit function (Nocedal and Wright, chapter 18).
#pragma once

#include "solve/lagrangian_hessian.h"
#include "solve/subproblem.h"

namespace downslope::solve {

// The objective and the constraints at a point.
struct Values {
  double objective;
  Vector constraints;
};

class Trials {
 public:
  virtual Values at(const Vector& x) = 0;
  virtual bool last_has_derivatives() = 0;

 protected:
  ~Trials() = default;
};

class Sqp {
 public:
  Sqp(Bounds variables, Bounds rows, Vector scales, bool are_estimated);

  // Starts from a diagonal Hessian, under which a gradient step changes x by `extent` scales.
  void reset(const double* gradient, double extent);
  // From the step that has led from the last proposal's point to this one.
  void learn(const double* x, const double* gradient, const double* jacobian);
  // Solves the subproblem. It is empty if rounding has made the model singular.
  const std::optional<Solution>& propose(Iterate here);
  // Backtracks along that step until the merit function has fallen enough, and says whether the
  // last trial has. The noise is that of the objective and of each row.
  bool search(Trials& trials, double noise, const double* row_noise);
  void forget_merits() { recent_.clear(); }

  DampedBfgs model;
  const Iterate& here() const { return here_; }
  const Vector& scales() const { return scales_; }
  const Bounds& bounds() const { return subproblem_.bounds; }
  const Bounds& limits() const { return subproblem_.limits; }
  double typical_curvature() const { return typical_; }

 private:
  double merit(const Values& at) const;
  Vector advance(const Vector& step, double t) const;
  std::optional<Vector> correction(const Vector& x, const Values& at, double goal) const;

  size_t n_, m_;
  Subproblem subproblem_;
  Vector scales_, weights_, multipliers_;
  bool are_estimated_;
  Iterate here_;
  std::optional<Solution> solution_;
  std::deque<Values> recent_;
  double typical_ = 1, reach_;
};

}  // namespace downslope::solve
