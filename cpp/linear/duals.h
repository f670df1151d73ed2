// The losses as their conjugates: loss(p) is the largest a·p - loss*(a), and a is then its slope.
#pragma once

#include "kernels/losses.h"

namespace downslope::DOWNSLOPE_ISA {

// loss*(a) = a·y + width·|a| + ½·softness·a² on [lower, upper]. Every loss but the logistic one has
// this form.
struct Parabolic {
  double y, lower, upper, width, softness;

  DOWNSLOPE_INLINE double conjugate(double a) const {
    return a * (y + softness / 2 * a) + width * abs(a);
  }

  // The a that maximizes a·p - loss*(a) - ½q(a - old)².
  DOWNSLOPE_INLINE double step(double p, double old, double q) const {
    const double push = soft_threshold(p - y + q * old, width);
    return clamp(push == 0 ? 0 : push / (q + softness), lower, upper);
  }

  DOWNSLOPE_INLINE bool is_stuck(double a) const {
    return (a == lower) | (a == upper) | ((a == 0) & (width > 0));
  }

  // The derivative of `step` by p, where it returned a.
  DOWNSLOPE_INLINE double curvature(double a, double q) const {
    return is_stuck(a) ? 0 : 1 / (q + softness);
  }
};

// loss*(a) = b ln b + (1 - b) ln(1 - b), for b = -a·y in [0, 1].
struct Entropic {
  double y;

  DOWNSLOPE_INLINE static double x_log_x(double x) {
    return x > 1e-300 ? -x * log1p_nonnegative(max(1 - x, 0.0) / x) : 0;
  }

  // The largest b(1 - b) between two probabilities.
  DOWNSLOPE_INLINE static double steepest(double a, double b) {
    const double nearest = clamp(0.5, min(a, b), max(a, b));
    return nearest * (1 - nearest);
  }

  DOWNSLOPE_INLINE double conjugate(double a) const { return x_log_x(-a * y) + x_log_x(1 + a * y); }

  // Newton's step towards the maximum, with the sigmoid's slope bounded from above. It cannot
  // overshoot, it is exact in the limit, and it takes one exponential.
  DOWNSLOPE_INLINE double step(double p, double old, double q) const {
    const double slope = Logistic<double>{}(y, p).slope;
    return old + (slope - old) / (1 + q * steepest(abs(old), abs(slope)));
  }

  DOWNSLOPE_INLINE bool is_stuck(double) const { return false; }
  DOWNSLOPE_INLINE double curvature(double a, double) const { return abs(a) * (1 - abs(a)); }
};

DOWNSLOPE_INLINE Parabolic margin_dual(double y, double most, double softness) {
  return {y, y > 0 ? -most : 0, y > 0 ? 0 : most, 0, softness};
}

DOWNSLOPE_INLINE Parabolic dual_of(EpsilonInsensitive<double> loss, double y) {
  return {y, -1, 1, loss.epsilon, 0};
}
DOWNSLOPE_INLINE Parabolic dual_of(Quantile<double> loss, double y) {
  return {y, -loss.q, 1 - loss.q, 0, 0};
}
DOWNSLOPE_INLINE Parabolic dual_of(Huber<double> loss, double y) {
  return {y, -loss.delta, loss.delta, 0, 1};
}
DOWNSLOPE_INLINE Parabolic dual_of(Squared<double>, double y) {
  return {y, -kInfinity<double>, kInfinity<double>, 0, 1};
}
DOWNSLOPE_INLINE Parabolic dual_of(Hinge<double>, double y) { return margin_dual(y, 1, 0); }
DOWNSLOPE_INLINE Parabolic dual_of(SquaredHinge<double>, double y) {
  return margin_dual(y, kInfinity<double>, 0.5);
}
DOWNSLOPE_INLINE Entropic dual_of(Logistic<double>, double y) { return {y}; }

// Calls visitor(loss) if the loss has a dual. The linear models offer no other.
template <class Visitor>
DOWNSLOPE_INLINE void visit_convex_loss(int index, double parameter, Visitor visitor) {
  AllLosses<double>::visit(index, parameter, [&](auto loss) DOWNSLOPE_LAMBDA {
    if constexpr (requires { dual_of(loss, 0.0); }) visitor(loss);
  });
}

}  // namespace downslope::DOWNSLOPE_ISA
