// The search for a step that meets Wolfe's conditions (Nocedal and Wright, section 3.5).
#pragma once

#include "solve/numbers.h"

namespace downslope::solve {

struct Wolfe {
  double sufficient_decrease, curvature;
  bool is_strong;
  int most_trials, most_slopes;  // The second counts those inside a bracket that cost a gradient.

  struct Found {
    double length;
    bool is_satisfied;
  };

  // The line gives change(t) = φ(t) - φ(0), slope(t), and known_slope(t), which may be NaN.
  template <class Line>
  Found find(Line& line, double first_slope, double t) const {
    // `best` is the lowest trial with sufficient decrease. A minimum lies between it and `far`.
    Trial best{0, 0, first_slope}, far{};
    bool is_bracketed = false;
    for (int trials = 0, slopes = 0; trials < most_trials; ++trials) {
      const double change = line.change(t);
      const Trial before = best;
      if (change == -kInfinity) return {t, false};
      if (change > sufficient_decrease * t * first_slope || change >= best.change) {
        far = {t, change, line.known_slope(t)}, is_bracketed = true;
      } else if (const double slope = line.slope(t); !std::isfinite(slope)) {
        far = {t, kInfinity, slope}, is_bracketed = true;
      } else if ((is_strong ? std::abs(slope) : -slope) <= -curvature * first_slope) {
        return {t, true};
      } else {
        best = {t, change, slope};
        if (slope * (t - before.t) > 0) far = before, is_bracketed = true;
        slopes += is_bracketed;
      }

      if (!is_bracketed) {
        const double factor = std::max(interpolate(before, best), kLeastExtrapolation);
        t = before.t + (t - before.t) * std::min(factor, kMostExtrapolation);
        continue;
      }
      if (std::abs(far.t - best.t) <= kNarrowestBracket * best.t || slopes >= most_slopes) break;
      const double share = far.change < kInfinity ? interpolate(best, far) : kShareIfNotFinite;
      const double least = best.t != 0 ? kLeastShare : kLeastFirstShare;
      t = best.t + (far.t - best.t) * std::min(std::max(share, least), kMostShare);
    }
    return {best.t, false};
  }

 private:
  // It extrapolates by a factor in this range, and interpolates within these shares of the bracket,
  // so that a poor cubic can neither stall it nor throw it far.
  static constexpr double kLeastExtrapolation = 1.5, kMostExtrapolation = 10;
  static constexpr double kLeastFirstShare = 0.01, kLeastShare = 0.1, kMostShare = 0.8;
  static constexpr double kShareIfNotFinite = 0.2;   // No cubic goes through an infinite value.
  static constexpr double kNarrowestBracket = 1e-9;  // Of t. A narrower one holds a kink, or noise.

  struct Trial {
    double t, change, slope;
  };

  // The minimum of the cubic through two trials, as a fraction of the way from a to b. It is that
  // of the parabola if b's slope is not known, and infinite if there is none.
  static double interpolate(const Trial& a, const Trial& b) {
    const double width = b.t - a.t, first = a.slope * width, excess = b.change - a.change - first;
    const double cubic = std::isfinite(b.slope) ? (b.slope - a.slope) * width - 2 * excess : 0;
    const double square = excess - cubic, discriminant = square * square - 3 * cubic * first;
    const double divisor = discriminant >= 0 ? square + std::sqrt(discriminant) : 0;
    return divisor > 0 ? -first / divisor : kInfinity;
  }
};

// Close to a minimum the change in f drowns in its rounding, long before the gradient does. The
// trapezoid rule on the slopes then takes its place (Hager and Zhang, 2005).
inline bool is_drowned(double change, double predicted, double noise) {
  constexpr double kMultiple = 4;  // Of the noise, for the change that the first slope predicts.
  return std::abs(change) <= noise && std::abs(predicted) <= kMultiple * noise;
}

}  // namespace downslope::solve
