// The steps of Levenberg-Marquardt in a trust region (Moré, 1978), with geodesic acceleration.
//
// The velocity v minimizes ‖r + J·v‖² + λ·‖D·v‖². The residuals at x + v show their second
// derivative along v, and the same solve for that gives the acceleration a. A step with too much of
// it is rejected, and one that gains little is corrected to v + a/2 (Transtrum and Sethna, 2012).
//
// It calls no function. Its caller evaluates `trial()`, and gives the result to `judge`.
#pragma once

#include "solve/linear_model.h"

namespace downslope::solve {

class Marquardt {
 public:
  // After `trying`, there is a new trial. `accepted` is said of the last one, and
  // `accepted_earlier` of the one before it.
  enum class Outcome { trying, accepted, accepted_earlier, failed };

  // D comes from the Jacobian's columns, unless the variables have `scales`. The first step has
  // `first_share` of its usual length.
  Marquardt(Bounds bounds, const double* scales, double first_share = 1);

  // False if anything is not finite.
  bool linearize(const double* x, double cost, const Linearization& at);
  // Of the Gauss-Newton step over the variables that no bound holds: its gain, and the step.
  double reducible() const { return reducible_; }
  double newton_step(size_t j) const { return step_of(newton_, j); }
  // Whether one of those variables' columns is not zero, and depends on the others.
  bool is_rank_deficient() const { return is_rank_deficient_; }
  // The largest cosine between the residuals and one of those variables' columns.
  double cosine() const;

  // No step is tried for a gain below `least_gain`.
  Outcome propose(double least_gain);
  Outcome judge(double cost, const double* residuals);
  // For an accepted point that has turned out to be unusable.
  void shorten();
  // Forgets the trust region, and the earlier columns' lengths, which may have been those of noise.
  void restart() { radius_ = 0, remembered_.assign(n_, 0); }

  const Vector& trial() const { return trial_; }
  const Bounds& bounds() const { return bounds_; }
  LinearModel& model() { return model_; }

 private:
  double step_of(const Vector& z, size_t j) const {
    return z[j] * model_.residual_norm() / units_[j];
  }
  void fit_to_radius();
  bool keep_to_bounds();
  double accelerate(const double* residuals);
  Outcome accept(Outcome which, double gain);
  Outcome reject(double share);

  size_t n_;
  Bounds bounds_;
  LinearModel model_;
  Linearization at_{};
  Vector scales_, remembered_, units_, x_, trial_, second_;
  Vector newton_, velocity_, acceleration_;  // As the model's z.
  std::vector<char> is_held_;
  double first_share_;
  double cost_ = 0, reducible_ = 0, least_gain_ = 0, predicted_ = 0;
  double radius_ = 0, length_ = 0, damping_ = 0;  // The first two are of D·v.
  double bend_ = 0, straight_gain_ = 0;  // ‖a‖ / ‖v‖, and the gain of v over that predicted.
  bool is_correcting_ = false, is_rank_deficient_ = false;
  int failures_ = 0;
};

}  // namespace downslope::solve
