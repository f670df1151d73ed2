// The Gauss-Newton model ½‖r + J·v‖² of a least-squares problem, and its damped steps.
#pragma once

#include "solve/numbers.h"

namespace downslope::solve {

// Residuals and their derivatives at one point. The arrays must outlive the steps from it.
struct Linearization {
  size_t m;
  const double* residuals;
  const double* jacobian;  // A row of m derivatives for each variable.
  // Under a robust loss: its slope in each residual, and the root of the curvature to assume.
  const double *slopes, *roots;
  double accuracy;  // Of the Jacobian's columns, as a share of their lengths.
};

// It works on z = D·v / ‖r‖, for which the columns and the residuals have about unit length.
class LinearModel {
 public:
  explicit LinearModel(size_t n);

  // Takes the columns' lengths and the gradient. False if any is not finite.
  bool measure(const Linearization& at);
  // Factorizes J / D, for D = `units`.
  void factorize(const Vector& units);

  const Vector& lengths() const { return lengths_; }
  const Vector& gradient() const { return gradient_; }
  double residual_norm() const { return norm_; }

  // Minimizes ‖r + J·v‖² + damping·‖D·v‖² over the entries of z that are not held. Without
  // damping, a column that those before it span is held too.
  void solve(double damping, const std::vector<char>& is_held, Vector& z);
  // The same within limits on z. False if that fails, as it can for a tiny damping.
  bool solve_within(double damping, const Vector& lower, const Vector& upper, Vector& z);
  // For the last solve: -d log‖z‖ / d damping, and its result for other residuals.
  double shrinking_rate(const Vector& z);
  void solve_again(const double* residuals, Vector& z);

  double predicted_gain(const Vector& z) const;
  // Writes (JᵀJ)⁻¹, or infinities if J has not full rank at this accuracy.
  void invert(double accuracy, double* inverse);
  // Whether the last solve has held a column that is not zero, as dependent.
  bool has_dropped() const { return has_dropped_; }

 private:
  void reduce(double damping, const Vector& z);
  bool drop_a_dependent_column();
  void solve_transposed(double* b) const;
  void solve_triangular(double* b) const;
  double root(size_t k) const { return at_.roots ? at_.roots[k] : 1; }

  size_t n_;
  Linearization at_{};
  double norm_ = 0;
  bool has_dropped_ = false;
  Vector lengths_, gradient_, units_, work_;
  Vector factor_;   // Of [J r], with side n + 1.
  Vector reduced_;  // The same over the free columns, with the damping.
  Vector block_;
  std::vector<size_t> free_;
};

}  // namespace downslope::solve
