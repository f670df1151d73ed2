// The rows of lower ≤ c(x) ≤ upper: their sizes, and the violations that count as none.
#pragma once

#include "solve/numbers.h"

namespace downslope::solve {

// Of one row of a Jacobian: max |Jᵢ|·sizeᵢ, and Σ |Jᵢ·xᵢ|.
inline double row_slope(size_t n, const double* row, const double* sizes) {
  return peak(n, [=](size_t i) { return row[i] * sizes[i]; });
}
inline double absolute_dot(size_t n, const double* row, const double* x) {
  return total(n, [=](size_t i) { return std::abs(row[i] * x[i]); });
}

// c less the limit on which the multiplier presses, and zero where there is no multiplier.
inline double slack(const Bounds& limits, size_t k, double value, double multiplier) {
  return multiplier == 0 ? 0 : value - (multiplier > 0 ? limits.upper[k] : limits.lower[k]);
}

struct RowMeasure {
  double measured, magnitude;  // How much it changes over x. The second is 1 if that is of no use.
  double rounding, allowed;

  RowMeasure(const Bounds& limits, size_t k, double value, double slope, double terms, double least,
             double eps, double tolerance) {
    // A constraint cannot be met more exactly than this many units of rounding of its terms.
    constexpr double kUnitsOfTerms = 16;
    // Where a row's gradient vanishes, its magnitude is this share of the distance to its limit.
    constexpr double kShareOfDistance = 1e-2;
    const double distance =
        std::min(std::abs(value - limits.lower[k]), std::abs(value - limits.upper[k]));
    measured =
        std::fmax(slope, std::max(distance < kInfinity ? kShareOfDistance * distance : 0, least));
    magnitude = measured > 0 && measured < kInfinity ? measured : 1;
    rounding = terms < kInfinity ? kUnitsOfTerms * eps * terms : 0;
    allowed = tolerance * std::min(magnitude, 1.0) + rounding;
  }
};

}  // namespace downslope::solve
