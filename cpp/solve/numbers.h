// The little vector arithmetic that the small solvers share.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <utility>
#include <vector>

namespace downslope::solve {

using std::size_t;
using Vector = std::vector<double>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNotANumber = std::numeric_limits<double>::quiet_NaN();
constexpr double kDoubleEps = std::numeric_limits<double>::epsilon();
constexpr double kFloatEps = std::numeric_limits<float>::epsilon();
// A value is taken to be uncertain by this many units of rounding, as a sum of many terms is.
constexpr double kRoundingUnits = 64;

// Σ term(i), in several chains so that the additions overlap.
template <class Term>
double total(size_t n, Term term) {
  constexpr size_t kChains = 4;
  double sums[kChains] = {};
  size_t i = 0;
  for (; i + kChains <= n; i += kChains) {
    for (size_t k = 0; k < kChains; ++k) sums[k] += term(i + k);
  }
  for (; i < n; ++i) sums[0] += term(i);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// The largest of zero and the terms' magnitudes, or NaN if any is.
template <class Term>
double peak(size_t n, Term term) {
  double most = 0;
  bool has_nan = false;
  for (size_t i = 0; i < n; ++i) {
    const double size = std::abs(term(i));
    most = std::max(most, size), has_nan |= size != size;
  }
  return has_nan ? kNotANumber : most;
}

// The terms' Euclidean norm, also where their squares would overflow or vanish.
template <class Term>
double norm(size_t n, Term term) {
  constexpr double kSafeSquare = 1e280;
  const double squares = total(n, [&](size_t i) { return term(i) * term(i); });
  if (squares < kSafeSquare && squares > 1 / kSafeSquare) return std::sqrt(squares);
  const double unit = peak(n, term);
  if (!(unit > 0 && unit < kInfinity)) return unit;
  return unit * std::sqrt(total(n, [&](size_t i) { return term(i) / unit * (term(i) / unit); }));
}

inline auto entries(const double* x) {
  return [x](size_t i) { return x[i]; };
}
inline double norm(const Vector& x) { return norm(x.size(), entries(x.data())); }
inline double dot(size_t n, const double* x, const double* y) {
  return total(n, [=](size_t i) { return x[i] * y[i]; });
}
inline Vector copy_or_fill(const double* x, size_t n, double missing) {
  return x ? Vector(x, x + n) : Vector(n, missing);
}

// Bounds on variables, or limits on constraints. They are infinite where there are none.
struct Bounds {
  Vector lower, upper;

  Bounds(size_t n, const double* lowest, const double* highest)
      : lower(copy_or_fill(lowest, n, -kInfinity)), upper(copy_or_fill(highest, n, kInfinity)) {}

  double nearest(size_t i, double x) const { return std::min(std::max(x, lower[i]), upper[i]); }
  double violation(size_t i, double x) const {
    return x != x ? x : std::max(std::max(lower[i] - x, x - upper[i]), 0.0);
  }
  // x + step. One that reaches a bound, to within rounding, ends on it exactly.
  double moved(size_t i, double x, double step) const {
    const double rounding = kRoundingUnits * kDoubleEps * std::abs(step);
    if (step < 0 && step - rounding <= lower[i] - x) return lower[i];
    return step > 0 && step + rounding >= upper[i] - x ? upper[i] : nearest(i, x + step);
  }
  // A step of this length, downwards if there is too little room above.
  double inward(size_t i, double x, double length) const {
    return upper[i] - x >= std::min(length, x - lower[i]) ? length : -length;
  }
};

}  // namespace downslope::solve
