#include "solve/differences.h"

#include <numeric>

namespace downslope::solve {
namespace {

// A difference is taken again if its step was off by this factor, which costs a hundredfold error.
constexpr double kRepeatFactor = 10;
constexpr int kMostTries = 5;
// The step shrinks by this much where the function is not finite, and never by more in one try.
constexpr double kMostShrinking = 1e-4;
// h / L stays above this share of ∛eps, since a value near zero hides the rounding of its terms,
// and below kLongestStep, beyond which a difference is no longer local.
constexpr double kShortestStep = 0.1, kLongestStep = 1e-2;
// A step has this many units of x's rounding, so that the function's own leaves it three digits.
constexpr double kFewestUlps = 1000;
// The function's magnitude counts as at least this share of the largest that it has had.
constexpr double kMagnitudeMemory = 1e-8;
// Forward differences go on while the derivative is the first of these multiples of their error,
// and are replaced at once below the second.
constexpr double kForwardIsSafe = 1e4, kForwardIsUsable = 1e2;
// The step grows by this factor while the function does not answer.
constexpr double kWidening = 100;
// The second values of central differences are held for so many numbers at a time.
constexpr size_t kMostHeldValues = size_t{1} << 20;

double magnitude_of(const Sample& at) { return peak(at.m, entries(at.values)); }

}  // namespace

Differences::Differences(Bounds bounds, bool may_go_forward, const double* absolute,
                         const double* relative)
    : n_(bounds.lower.size()),
      bounds_(std::move(bounds)),
      absolute_(absolute, absolute + (absolute ? n_ : 0)),
      relative_(relative, relative + (relative ? n_ : 0)),
      scales_(n_, 1),
      lengths_(n_, kInfinity),
      may_go_forward_(may_go_forward && !absolute && !relative) {}

void Differences::set_noise(double deviation, double magnitude, double eps) {
  deviation_ = deviation, deviation_was_at_ = magnitude;
  if (deviation == 0 && !ratios_.empty()) ratios_.assign(n_, std::cbrt(eps));
  if (deviation > kRepeatFactor * eps * magnitude) {  // It has passed for curvature.
    lengths_.assign(n_, kInfinity);
    ratios_.assign(n_,
                   std::min(std::cbrt(deviation / std::max(magnitude, deviation)), kLongestStep));
  }
  go_central();
}

// The measured noise falls in step with the function.
double Differences::noise(double magnitude, double eps) const {
  const double share = magnitude < deviation_was_at_ ? magnitude / deviation_was_at_ : 1;
  return std::max(eps ? eps * magnitude : 0, deviation_ * share);
}

double Differences::central_step(size_t i, double x, double eps) const {
  const double step = !absolute_.empty() ? absolute_[i]
                      : !relative_.empty()
                          ? relative_[i] * size_of(i, x)
                          : length(i, x) * (ratios_.empty() ? std::cbrt(eps) : ratios_[i]);
  return std::max(step, kFewestUlps * kDoubleEps * std::abs(x));
}

double Differences::forward_step(size_t i, double x, double eps) const {
  const double ratio = std::max(ratios_[i] * std::sqrt(ratios_[i]), std::sqrt(eps));
  return std::max(length(i, x) * ratio, kFewestUlps * kDoubleEps * std::abs(x));
}

// The largest error in a forward derivative, times its L.
double Differences::forward_error(const Sample& at) const {
  const double bound = noise(magnitude_of(at), at.eps);
  return peak(n_, [&](size_t i) {
    const double step = forward_step(i, at.x[i], at.eps);
    return (2 * bound / step + step * curvatures_[i] / 2) * length(i, at.x[i]);
  });
}

void Differences::take(const Sample& at, double* rows) {
  suspects_noise_ = false;
  if (!(was_forward_ = goes_forward_ && forward(at, rows))) central(at, rows);
}

bool Differences::forward(const Sample& at, double* rows) {
  std::vector<Probe> probes;
  probes.reserve(n_);
  Vector offsets(n_);
  for (size_t i = 0; i < n_; ++i) {
    const double x = at.x[i];
    const double target = bounds_.nearest(i, x + bounds_.inward(i, x, forward_step(i, x, at.eps)));
    if ((offsets[i] = target - x) != 0) probes.push_back({i, target, rows + at.first(i)});
  }
  at.evaluate(probes);
  bool has_answered = true;
  const double variation = peak(n_, [&](size_t i) {
    const size_t m = at.count(i);
    const double* const centre = at.values_of(i);
    double* const row = rows + at.first(i);
    for (size_t k = 0; k < m; ++k) row[k] = offsets[i] ? (row[k] - centre[k]) / offsets[i] : 0;
    const double slope = peak(m, entries(row));
    has_answered &= slope != 0 || parabolas_[i].slope == 0;
    return slope * length(i, at.x[i]);
  });
  const double error = forward_error(at);
  goes_forward_ = variation >= kForwardIsSafe * error;
  return has_answered && kForwardIsUsable * error <= variation && variation < kInfinity;
}

// The slopes at x of parabolas through three points, at the steps that `parabolas_` has.
void Differences::fit(const Sample& at, const std::vector<size_t>& which, double* rows) {
  // Sparse ones all go together, so that those of one colour can share a call.
  const size_t batch = std::min(which.size(), at.starts ? n_ : 1 + kMostHeldValues / (at.m + 1));
  Vector others(at.first(at.starts ? n_ : batch)), offsets(2 * batch);
  const auto other_of = [&](size_t i, size_t slot) {
    return others.data() + at.first(at.starts ? i : slot);
  };
  std::vector<Probe> probes;
  for (size_t first = 0; first < which.size(); first += batch) {
    const size_t count = std::min(batch, which.size() - first);
    probes.clear();
    for (size_t slot = 0; slot < count; ++slot) {
      const size_t i = which[first + slot];
      const double x = at.x[i], below = x - bounds_.lower[i], above = bounds_.upper[i] - x;
      double near = parabolas_[i].step, far = -near;
      if (std::min(below, above) < near) {  // Beside a bound, both lie on the other side.
        near = std::copysign(std::min(near, std::max(below, above) / 2), above - below);
        far = 2 * near;
      }
      for (size_t side = 0; side < 2; ++side) {
        const double target = bounds_.nearest(i, x + (side ? far : near));
        double* const values = side ? other_of(i, slot) : rows + at.first(i);
        if ((offsets[2 * slot + side] = target - x) != 0) {
          probes.push_back({i, target, values});
        } else {
          std::copy_n(at.values_of(i), at.count(i), values);
        }
      }
    }
    at.evaluate(probes);
    for (size_t slot = 0; slot < count; ++slot) {
      const size_t i = which[first + slot];
      const double a = offsets[2 * slot], b = offsets[2 * slot + 1];
      const size_t m = at.count(i);
      const double* const centre = at.values_of(i);
      double *const row = rows + at.first(i), *const other = other_of(i, slot);
      is_one_sided_[i] = std::equal(row, row + m, centre) || std::equal(other, other + m, centre);
      has_lower_side_[i] = at.m == 1 && m && std::min(row[0], other[0]) < centre[0];
      const auto half_curvature = [&](size_t k) {
        const double near = (row[k] - centre[k]) / (a ? a : 1);
        const double far = (other[k] - centre[k]) / (b ? b : 1);
        const double half = a == b ? 0 : (far - near) / (b - a);
        row[k] = near - a * half;
        return half;
      };
      parabolas_[i].curvature = 2 * peak(m, half_curvature);
      parabolas_[i].slope = peak(m, entries(row));
    }
  }
}

// A difference of exactly zero may mean that the function is rounded, and not that it is level.
void Differences::widen_flat_ones(const Sample& at, double* rows) {
  std::vector<size_t> which;
  for (size_t i = 0; i < n_; ++i) {
    if (parabolas_[i].is_flat() && at.count(i) && bounds_.lower[i] < bounds_.upper[i])
      which.push_back(i);
  }
  const auto longest = [&](size_t i) { return kLongestStep * std::max(size_of(i, at.x[i]), 1.0); };
  while (true) {
    std::erase_if(which, [&](size_t i) { return kRepeatFactor * parabolas_[i].step > longest(i); });
    if (which.empty()) return;
    for (size_t i : which)
      parabolas_[i].step = std::min(kWidening * parabolas_[i].step, longest(i));
    fit(at, which, rows);
    std::erase_if(which, [&](size_t i) {
      Parabola& own = parabolas_[i];
      if (own.is_flat()) return false;
      // The edge of a level region says nothing of the slope within it.
      if (own.is_finite() && (at.m == 1 ? has_lower_side_[i] : !is_one_sided_[i])) {
        return suspects_noise_ = true;
      }
      own.slope = own.curvature = 0;
      std::fill_n(rows + at.first(i), at.count(i), 0);
      return true;
    });
  }
}

void Differences::central(const Sample& at, double* rows) {
  parabolas_.resize(n_), is_one_sided_.resize(n_), has_lower_side_.resize(n_);
  std::vector<size_t> which(n_);
  std::iota(which.begin(), which.end(), 0);
  for (size_t i : which) parabolas_[i].step = central_step(i, at.x[i], at.eps);
  fit(at, which, rows);
  widen_flat_ones(at, rows);
  if (!(absolute_.empty() && relative_.empty())) return;

  enum Change : char { none, shrunk, settled };
  std::vector<char> changes(n_, suspects_noise_ ? settled : none);
  for (int tries = 1;; ++tries) {
    adapt(at);
    if (tries == kMostTries) break;
    std::vector<Parabola> before;
    Vector earlier_rows;
    std::vector<size_t> earlier_starts;
    which.clear();
    for (size_t i = 0; i < n_; ++i) {
      const double better = central_step(i, at.x[i], at.eps), step = parabolas_[i].step;
      const bool shrinks = better * kRepeatFactor < step;
      if (changes[i] == settled || parabolas_[i].is_flat()) continue;
      if (!shrinks && (changes[i] == shrunk || better <= kRepeatFactor * step)) continue;
      which.push_back(i), before.push_back(parabolas_[i]);
      earlier_starts.push_back(earlier_rows.size());
      earlier_rows.insert(earlier_rows.end(), rows + at.first(i), rows + at.first(i + 1));
      parabolas_[i].step = better, changes[i] = shrinks ? shrunk : none;
    }
    if (which.empty()) break;
    fit(at, which, rows);
    for (size_t slot = 0; slot < which.size(); ++slot) {
      const size_t i = which[slot];
      const Parabola &old = before[slot], &now = parabolas_[i];
      if (changes[i] != shrunk || !old.is_finite()) continue;
      // A second difference falls with the step's square, or at a kink with the step.
      const double share = now.step / old.step;
      suspects_noise_ |= now.is_flat() || now.curvature * share * std::sqrt(share) > old.curvature;
      if (!now.is_flat()) continue;
      parabolas_[i] = old, changes[i] = settled;
      std::copy_n(earlier_rows.begin() + earlier_starts[slot], at.count(i), rows + at.first(i));
    }
  }
  const auto variation = [&](size_t i) { return parabolas_[i].slope * length(i, at.x[i]); };
  goes_forward_ = may_go_forward_ && peak(n_, variation) >= kForwardIsSafe * forward_error(at);
}

// Estimates L and h / L from the parabolas.
void Differences::adapt(const Sample& at) {
  double magnitude = magnitude_of(at);
  const double bound = noise(magnitude, at.eps), usual = std::cbrt(at.eps);
  curvatures_.resize(n_), ratios_.resize(n_);
  for (size_t i = 0; i < n_; ++i) {
    const auto [step, slope, curvature] = parabolas_[i];
    curvatures_[i] = 0;
    if (!parabolas_[i].is_finite()) continue;
    // A second difference adds up the noise of four values.
    curvatures_[i] = std::max(curvature - 4 * bound / step / step, 0.0);
    magnitude = std::max(magnitude, slope * length(i, at.x[i]) + curvatures_[i] * step * step);
  }
  // The change that counts as appreciable is the function's magnitude, which must not vanish just
  // because its minimum is zero or a constraint is met.
  largest_ = std::max(largest_, magnitude);
  magnitude = std::max({magnitude, std::min(largest_, 1.0), kMagnitudeMemory * largest_});
  for (size_t i = 0; i < n_; ++i) {
    const double slope = parabolas_[i].slope, curvature = curvatures_[i];
    const double least = kMostShrinking * length(i, at.x[i]);
    lengths_[i] = least, ratios_[i] = usual;
    if (!parabolas_[i].is_finite()) continue;
    const double limit = std::fmax(std::sqrt(magnitude / curvature), slope / curvature);
    lengths_[i] = limit > 0 ? std::max(limit, least) : kInfinity;
    const double own = length(i, at.x[i]);
    const double ratio = parabolas_[i].is_flat()
                             ? kLongestStep
                             : std::cbrt(bound / (own * (slope + curvature * own)));
    if (ratio >= 0) ratios_[i] = std::clamp(ratio, kShortestStep * usual, kLongestStep);
  }
}

}  // namespace downslope::solve
