// One fit of a model to data, by Levenberg-Marquardt steps on forward differences.
//
// It calls no function, so that one call of the model can serve many fits. Its caller evaluates the
// model at `request()`, and gives the values to `take`, for as long as it is `running`.
#pragma once

#include "solve/marquardt.h"

namespace downslope::solve {

struct FitSettings {
  double ftol, xtol, gtol;  // MINPACK's.
  size_t most_calls;
  bool has_jacobian;  // From the caller, who then answers `wants_jacobian()`.
};

// The successes have MINPACK's numbers.
enum class FitStatus {
  running = 0,
  small_gain = 1,
  small_step = 2,
  orthogonal = 4,
  out_of_calls = 5,
  stalled = 6,
  not_finite = 7,
};

class CurveFit {
 public:
  // `weights` multiply the residuals, and may be null. A point without weight is left out.
  CurveFit(const FitSettings& settings, const Bounds& bounds, const double* start, size_t m,
           const double* data, const double* weights);

  const double* request() const;
  bool wants_jacobian() const { return phase_ == Phase::differences && settings_.has_jacobian; }
  // `eps` is the precision of the model's values.
  void take(const double* values, double eps);
  void take_jacobian(const double* by_point);

  FitStatus status() const { return status_; }
  bool has_succeeded() const {
    return status_ != FitStatus::running && status_ < FitStatus::out_of_calls;
  }
  const Vector& x() const { return x_; }
  const Vector& residuals() const { return residuals_; }
  double cost() const { return cost_; }
  size_t calls() const { return calls_; }
  // After a success. Unless the weights are `absolute`, the residuals give their common factor.
  void covariance(bool absolute, double* matrix);

 private:
  enum class Phase { start, differences, trial, last_trial };

  double weigh(const double* values, double* residuals) const;
  double noise() const { return eps_ * std::max(magnitude_ + std::sqrt(2 * cost_), terms_); }
  double variation() const { return variation_ > 0 ? variation_ : terms_; }
  double accuracy() const;
  void retreat();
  void differentiate();
  void choose_step();
  void probe();
  void take_difference(const double* values);
  void linearize();
  void follow(Marquardt::Outcome outcome, double cost);
  void after_stall();

  FitSettings settings_;
  size_t n_, m_;
  const double *data_, *weights_;
  Marquardt steps_;
  Vector x_, typical_, probe_, earlier_x_, previous_x_;
  Vector residuals_, trial_residuals_, earlier_residuals_, jacobian_;
  double cost_ = kNotANumber, earlier_cost_ = 0, previous_cost_ = 0, eps_ = kDoubleEps, step_ = 0;
  double magnitude_ = 0, variation_ = 0;  // The data's norm, with and without their mean.
  double terms_ = 0;  // How much the model changes when the parameters change by their sizes.
  size_t calls_ = 0, column_ = 0, points_ = 0;
  bool tries_all_columns_ = false;
  Phase phase_ = Phase::start;
  FitStatus status_ = FitStatus::running, ending_ = FitStatus::running;
};

}  // namespace downslope::solve
