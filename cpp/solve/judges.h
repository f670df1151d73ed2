// What every loop asks of its iterates: whether they have converged, and whether they still
// improve.
#pragma once

#include "solve/numbers.h"

namespace downslope::solve {

// The relative gradient (Dennis and Schnabel, 1983): max |gᵢ|·sizeᵢ ≤ tolerance·min(G, max(|f|,
// 1)), where G is the left side at the start. G keeps the test meaningful for an f in tiny units,
// and |f| after a very poor start.
class GradientTest {
 public:
  GradientTest(size_t n, const double* x, const double* gradient, const double* scales,
               double stationarity)
      : first_gradient(stationarity),
        x_(x, x + n),
        gradient_(gradient, gradient + n),
        scales_(scales, scales + (scales ? n : 0)),
        extent_(std::max(scales ? peak(n, entries(scales)) : 1, peak(n, entries(x)))) {}

  double first_gradient;

  // How many numbers `note_step` reads. It is zero once that has seen a step.
  size_t awaited() const { return x_.size(); }
  // A start near the minimum has a small gradient, so the first curvature counts in G too.
  void note_step(const double* x, const double* gradient) {
    const size_t n = x_.size();
    const auto size = [&](size_t i) {
      return std::max(std::abs(x_[i]), scales_.empty() ? 1 : scales_[i]);
    };
    const double step = peak(n, [&](size_t i) { return (x[i] - x_[i]) / size(i); });
    if (!(step > 0)) return;
    const double change = peak(n, [&](size_t i) { return (gradient[i] - gradient_[i]) * size(i); });
    const double share = peak(n, [&](size_t i) { return x_[i] / size(i); });
    first_gradient = std::max(first_gradient, change / step * share);
    x_ = gradient_ = scales_ = Vector();
  }

  // The change in f that the tolerances are shares of.
  double reference(double value) const {
    return std::min(first_gradient, std::max(std::abs(value), 1.0));
  }
  // The most that the left side may be, for a function that computes to this precision.
  double allowed(double value, double tolerance, double eps) const {
    return std::max(tolerance, kLeastUnits * eps) * reference(value);
  }
  bool has_drifted(double extent) const { return extent > kDriftGrowth * extent_; }
  bool has_run_away(double value, double extent) const {
    return value < kRunawayValue || extent > kRunawayGrowth * extent_;
  }

 private:
  static constexpr double kLeastUnits = 8;  // Of the precision. No tolerance is tighter.
  // The iterates have run away beyond this multiple of their first size, where the start is lost in
  // their rounding, or below this value, which is about to overflow.
  static constexpr double kRunawayGrowth = 1e20, kRunawayValue = -1e200;
  // Beyond it, the objective may be computed from differences of huge terms.
  static constexpr double kDriftGrowth = 1e6;

  Vector x_, gradient_, scales_;
  double extent_;
};

// SciPy's tests on the gradient's norm and on the change in f, which depend on their units.
//
// As defaults, they end a run at once only if the relative gradient is within `wanted`. Otherwise
// the run gets a deadline. If the caller has given the tolerance, `wanted` is infinite.
struct ScipyTest {
  double gtol, ftol;  // The second is a share of max(|f|, 1), unless it is absolute.
  bool is_absolute;
  double wanted;

  double first = kNotANumber, value = kInfinity, change = kInfinity, deadline = kInfinity;
  bool was_overdue = false;

  void note(double objective) {
    if (std::isnan(first)) first = objective;
    change = std::abs(value - objective), value = objective;
  }

  // The middle two are those of the `GradientTest`. A default shrinks if f changes by less than 1.
  bool holds(double gradient_size, double stationarity, double reference, double iterations) {
    const double share =
        wanted == kInfinity ? 1 : std::min({reference, std::abs(first - value), 1.0});
    const double unit = is_absolute ? 1 : std::max(std::abs(value), 1.0);
    if (!(gradient_size <= gtol * share || change < ftol * unit * share)) return false;
    const double relative = stationarity / reference;
    if (wanted == kInfinity || relative <= wanted) return true;
    deadline = std::min(deadline, (1 + kExtraShare) * iterations + kExtraIterations);
    return iterations >= deadline && relative <= kNearEnough;
  }
  // Whether SciPy would long have ended the run. It says so once.
  bool is_overdue(double iterations) {
    return iterations >= deadline && !std::exchange(was_overdue, true);
  }

  // The deadline adds this share of the iterations, and this many more. The run then still needs
  // this relative gradient.
  static constexpr double kExtraShare = 0.5, kExtraIterations = 5, kNearEnough = 1e-3;
};

// The one policy for stalls.
//
// A loop is idle when nothing has improved for `patience` steps. It crawls when the last part of
// its evaluations has not lowered f by the share `real_gain` of f, or of its whole fall if that is
// less.
class Progress {
 public:
  Progress(double value, double stationarity, bool is_exact, double patience, double real_gain)
      : first_value_(value),
        value_(value),
        gained_to_(value),
        gradient_(stationarity),
        share_(is_exact ? kImprovement : kImprovementOfDifferences),
        patience_(patience),
        real_gain_(real_gain) {}

  // Without constraints, the violation is infinite. While they are inconsistent, only it `counts`.
  void note(double value, double noise, double stationarity, double violation, bool counts,
            double calls) {
    ++idle_, ++crawling_;
    if (violation < kImprovement * violation_) {
      violation_ = violation, value_ = value, idle_ = 0;
      gain(value, calls);
    }
    if (!counts) return;
    if (value < value_ - noise) {
      value_ = value, gradient_ = stationarity, idle_ = 0;
      const double unit = std::min(std::abs(value), std::abs(first_value_ - value));
      if (gained_to_ - value > real_gain_ * unit) gain(value, calls);
    } else if (stationarity < share_ * gradient_) {
      gradient_ = stationarity, idle_ = 0;
    }
  }

  bool is_idle() const { return idle_ >= patience_; }
  void wake() { idle_ = 0; }
  // If so, the count starts again.
  bool has_crawled(double calls) {
    if (crawling_ < kFewestCrawlingSteps || calls < kCrawlFactor * gained_at_) return false;
    return gain(gained_to_, calls), true;
  }

 private:
  // The gradient or the violation improves when it falls to this share of its record. Steps that
  // follow the error of a gradient by differences reduce it too, so it must fall to the second.
  static constexpr double kImprovement = 0.9, kImprovementOfDifferences = 0.5;
  // Crawling is to multiply the evaluations by this much without a real gain, over so many steps.
  static constexpr double kCrawlFactor = 1.3, kFewestCrawlingSteps = 5;

  void gain(double value, double calls) { gained_to_ = value, gained_at_ = calls, crawling_ = 0; }

  double first_value_, value_, gained_to_, gradient_, violation_ = kInfinity;
  double share_, patience_, real_gain_, idle_ = 0, crawling_ = 0, gained_at_ = 0;
};

}  // namespace downslope::solve
