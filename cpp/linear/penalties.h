// The part of a penalty that has a kink at zero. It is a function of each block's norm t, its
// profile, and `strength` is its slope at t = 0. A block is often a single coefficient.
//
// To add a profile, write it here and name it in `Profile` and `visit_profile`.
#pragma once

#include "kernels/reduce.h"
#include "linear/linear_api.h"

namespace downslope::DOWNSLOPE_ISA {

// strength · t: the lasso, the group lasso and the multi-task penalty.
struct Linear {
  static constexpr bool kConvex = true;

  // From t to t + change.
  DOWNSLOPE_INLINE double rise(double strength, double, double change) const {
    return strength * change;
  }
  DOWNSLOPE_INLINE double slope(double strength, double) const { return strength; }
  DOWNSLOPE_INLINE double curvature(double, double) const { return 0; }

  // The single w in [lower, upper] that minimizes ½·metric·w² - push·w + profile(|w|).
  DOWNSLOPE_INLINE double proximal(double strength, double push, double metric, double lower,
                                   double upper) const {
    return clamp(soft_threshold(push, strength) / metric, lower, upper);
  }
};

// strength · (t - t² / (2·knot)) up to the knot, and constant beyond (Zhang, 2010).
struct MinimaxConcave {
  static constexpr bool kConvex = false;
  double knot;

  DOWNSLOPE_INLINE double rise(double strength, double t, double change) const {
    const double from = min(t, knot), to = min(t + change, knot);
    return strength * (to - from) * (1 - (from + to) / (2 * knot));
  }
  DOWNSLOPE_INLINE double slope(double strength, double t) const {
    return strength * max(1 - t / knot, 0.0);
  }
  DOWNSLOPE_INLINE double curvature(double strength, double t) const {
    return t < knot ? -strength / knot : 0;
  }

  DOWNSLOPE_INLINE double proximal(double strength, double push, double metric, double lower,
                                   double upper) const {
    const double free = clamp(push / metric, lower, upper), inner = metric - strength / knot;
    if (inner > 0) {
      return abs(push) < metric * knot ? clamp(soft_threshold(push, strength) / inner, lower, upper)
                                       : free;
    }
    // The sum is concave up to the knot, so it is least at one of two points.
    const double nearest = clamp(0.0, lower, upper);
    const double saving = (free - nearest) * (push - metric * (free + nearest) / 2);
    return saving > rise(strength, abs(nearest), abs(free) - abs(nearest)) ? free : nearest;
  }
};

template <class Visitor>
DOWNSLOPE_INLINE auto visit_profile(const PenaltyTerms& penalty, Visitor visitor) {
  if (penalty.profile == Profile::minimax_concave)
    return visitor(MinimaxConcave{penalty.parameter});
  return visitor(Linear{});
}

// Overwrites `push` with the w that minimizes Σ (½·metricᵢ·wᵢ² - pushᵢ·wᵢ) + strength·‖w‖.
//
// That is pushᵢ·t / (metricᵢ·t + strength), where t is its own norm. Newton's method finds t from
// below, as it finds the multiplier of a trust region (Moré and Sorensen, 1983).
inline void shrink_block(size_t n, double strength, const double* metric, double* push) {
  constexpr int kMostSteps = 50;
  const double size = sqrt(sum(n, [=](size_t i) DOWNSLOPE_LAMBDA { return push[i] * push[i]; }));
  const double steepest = largest<double>(n, [=](size_t i) DOWNSLOPE_LAMBDA { return metric[i]; });
  double t = steepest > 0 ? max(size - strength, 0.0) / steepest : 0;
  for (int step = 0; step < kMostSteps && t > 0 && strength > 0; ++step) {
    const auto square = [=](size_t i) DOWNSLOPE_LAMBDA {
      const double share = push[i] / (metric[i] * t + strength);
      return share * share;
    };
    const double squares = sum(n, square),
                 fall = sum(n, [=](size_t i) DOWNSLOPE_LAMBDA {
                   return square(i) * metric[i] / (metric[i] * t + strength);
                 });
    const double change = (sqrt(squares) - 1) * squares / fall;
    if (!(change > 4 * kEpsilon<double> * t)) break;
    t += change;
  }
  each(n, [=](size_t i) DOWNSLOPE_LAMBDA {
    push[i] = metric[i] * t > 0 ? push[i] * t / (metric[i] * t + strength) : 0;
  });
}

}  // namespace downslope::DOWNSLOPE_ISA
