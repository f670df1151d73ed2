// The losses as their conjugates: loss(p) is the largest a·p - loss*(a), and a is then its slope.
#pragma once

#include "kernels/losses.h"
#include "linear/linear_api.h"

namespace downslope::DOWNSLOPE_ISA {

// loss*(a) = a·y + width·|a| + ½·softness·a² on [lower, upper]. Every loss that is made of lines
// and parabolas has this form.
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

  // The Moreau envelope of the loss, with parameter q, about the multiplier `old`.
  DOWNSLOPE_INLINE LossPoint<double> envelope(double p, double old, double q) const {
    const double a = step(p, old, q);
    return smooth(a * p - conjugate(a) - q / 2 * (a - old) * (a - old), a);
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

// The Tweedie losses with powers from 1 to 2. Their conjugates have no closed form in general, so
// this finds the score at which the slope is a. They have no `step`.
struct Exponential {
  Tweedie<double> loss;
  double y;

  // Newton's method converges from one side here, and this many steps reach rounding for powers up
  // to 0.01 from either end.
  static constexpr int kNewtonSteps = 10;
  // At the edge of the conjugate's domain the score is infinite. This one is as good, to rounding.
  static constexpr double kNearlyZero = 1e-17;

  // Solves e^(αr) - e^(βr) = c, or with the powers exchanged and c negated, for -r.
  DOWNSLOPE_INLINE double log_ratio(double c) const {
    const double own = c < 0 ? -loss.beta() : loss.alpha(), other = 1 - own;
    double r = 0;
#pragma GCC unroll 10
    for (int step = 0; step < kNewtonSteps; ++step) {
      const double e = exp_finite(-other * r), total = abs(c) + e;
      r -= (own * r - log_positive(total)) * total / (own * total + other * e);
    }
    return c < 0 ? -r : r;
  }

  template <bool ClosedForm>
  DOWNSLOPE_INLINE double conjugate(double a) const {
    const double log_y = loss.log_of(y), c = a / loss.capped_exp(loss.alpha() * log_y);
    const double sign = loss.power == 1 ? 1 : -1;
    const double argument = y > 0 ? max(1 + sign * c, kNearlyZero) : max(a, 1e-300);
    const double logarithm = log_positive(argument);
    const double r = ClosedForm ? sign * logarithm : log_ratio(c);
    const double p = y > 0 ? log_y + r : logarithm / loss.alpha();
    return a * p - loss(y, p).value;
  }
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
DOWNSLOPE_INLINE Parabolic dual_of(ModifiedHuber<double>, double y) {
  return margin_dual(y, 4, 0.5);
}
DOWNSLOPE_INLINE Parabolic dual_of(SquaredEpsilonInsensitive<double> loss, double y) {
  return {y, -kInfinity<double>, kInfinity<double>, loss.epsilon, 0.5};
}
DOWNSLOPE_INLINE Entropic dual_of(Logistic<double>, double y) { return {y}; }

template <class Loss>
concept HasDualStep = requires(Loss loss) { dual_of(loss, 0.0); };

template <class Loss>
concept HasEnvelope = requires(Loss loss) { dual_of(loss, 0.0).envelope(0, 0, 0); };

// The second derivative at p, where the loss has this slope.
template <class Loss>
DOWNSLOPE_INLINE double curvature_of(Loss loss, double y, double p, double slope) {
  if constexpr (HasDualStep<Loss>) {
    return dual_of(loss, y).curvature(slope, 0);
  } else {
    return loss.curvature(y, p);
  }
}

// Calls visitor(loss) if the linear models offer the loss.
template <class Visitor>
DOWNSLOPE_INLINE void visit_loss(const Targets& targets, Visitor visitor) {
  AllLosses<double>::visit(targets.loss, targets.parameter, [&](auto loss) DOWNSLOPE_LAMBDA {
    if constexpr (!std::is_same_v<decltype(loss), ZeroOne<double>>) visitor(loss);
  });
}

}  // namespace downslope::DOWNSLOPE_ISA
