#include "solve/sqp.h"

namespace downslope::solve {
namespace {

constexpr double kSufficientDecrease = 1e-4;  // The usual share of the predicted decrease.
// A step may rise to the highest merit of this many iterates (Grippo, Lampariello and Lucidi,
// 1986), so that full steps pass along a curved constraint.
constexpr size_t kMeritMemory = 5;
// Each at least halves the step. By then the model is the better thing to change.
constexpr int kMostTrials = 12;
constexpr double kLeastShare = 0.1, kMostShare = 0.5;  // Of its last trial, for backtracking.
// A step changes no variable by more than this multiple of its size, as the model may not hold that
// far. The reach grows by the second number whenever a step that it has cut is accepted.
constexpr double kLeastReach = 2, kReachGrowth = 5;
// Of the merit function's weights, over the multipliers that they must exceed.
constexpr double kWeightMargin = 1.1;

Vector difference(const double* now, const Vector& before) {
  Vector change(before.size());
  for (size_t i = 0; i < change.size(); ++i) change[i] = now[i] - before[i];
  return change;
}

}  // namespace

Sqp::Sqp(Bounds variables, Bounds rows, Vector scales, bool are_estimated)
    : model(scales.size()),
      n_(scales.size()),
      m_(rows.lower.size()),
      subproblem_(std::move(variables), std::move(rows)),
      scales_(std::move(scales)),
      weights_(m_),
      multipliers_(m_),
      are_estimated_(are_estimated),
      reach_(kLeastReach) {
  model.guess(typical_, scales_, are_estimated_);
}

void Sqp::reset(const double* gradient, double extent) {
  const double slope = norm(n_, [&](size_t i) { return gradient[i] * scales_[i]; });
  typical_ = (slope ? slope : 1) / extent;
  model.guess(typical_, scales_, are_estimated_);
  recent_.clear();
}

void Sqp::learn(const double* x, const double* gradient, const double* jacobian) {
  if (here_.x.empty()) return;
  model.learn(difference(x, here_.x), difference(gradient, here_.gradient),
              difference(jacobian, here_.jacobian), multipliers_);
}

const std::optional<Solution>& Sqp::propose(Iterate here) {
  here_ = std::move(here), here_.sizes.resize(n_);
  for (size_t i = 0; i < n_; ++i) here_.sizes[i] = std::max(std::abs(here_.x[i]), scales_[i]);
  if ((solution_ = subproblem_.solve(here_, model.matrix(), reach_))) {
    multipliers_ = solution_->multipliers;
  }
  return solution_;
}

double Sqp::merit(const Values& at) const {
  const double sum = at.objective + total(m_, [&](size_t k) {
                       return weights_[k] * subproblem_.limits.violation(k, at.constraints[k]);
                     });
  return std::isnan(sum) ? kInfinity : sum;
}

Vector Sqp::advance(const Vector& step, double t) const {
  Vector x(n_);
  for (size_t i = 0; i < n_; ++i) x[i] = subproblem_.bounds.moved(i, here_.x[i], t * step[i]);
  return x;
}

// Where only the constraints' curvature spoils a full step, it is worth stepping back onto them.
std::optional<Vector> Sqp::correction(const Vector& x, const Values& at, double goal) const {
  if (!std::isfinite(at.objective + norm(at.constraints))) return {};
  const auto second = subproblem_.correct(here_, model.matrix(), *solution_, x, at.constraints);
  if (!second) return {};
  const Vector change = difference(second->step.data(), solution_->step);
  const auto length = [&](const Vector& step) {
    return norm(n_, [&](size_t i) { return step[i] / here_.sizes[i]; });
  };
  const bool is_small = length(change) > 0 && length(change) <= length(solution_->step);
  if (!(is_small && at.objective + dot(n_, here_.gradient.data(), change.data()) <= goal))
    return {};
  return advance(second->step, 1);
}

bool Sqp::search(Trials& trials, double noise, const double* row_noise) {
  if (!solution_) return false;
  const Vector& step = solution_->step;
  for (size_t k = 0; k < m_; ++k) {
    // Powell's rule lets a weight fall again after early multipliers that were too large.
    const double needed = kWeightMargin * std::abs(multipliers_[k]);
    weights_[k] = std::max(needed, (weights_[k] + needed) / 2);
  }
  if (!solution_->penalties.empty()) weights_ = solution_->penalties, recent_.clear();
  if (recent_.size() == kMeritMemory) recent_.pop_front();
  recent_.push_back({here_.value, here_.values});
  noise += dot(m_, weights_.data(), row_noise);
  const double before = merit(recent_.back());
  const double slope =
      dot(n_, here_.gradient.data(), step.data()) - subproblem_.reduction(here_, step, weights_);
  double ceiling = before;
  for (const Values& earlier : recent_) ceiling = std::max(ceiling, merit(earlier));
  const double length = peak(n_, [&](size_t i) { return step[i] / here_.sizes[i]; });
  if (!(slope < noise && length > 0 && length < kInfinity)) return false;

  double t = std::min(1.0, reach_ / length);
  for (int count = 0; count < kMostTrials; ++count) {
    const Vector x = advance(step, t);
    if (x == here_.x) break;
    const Values trial = trials.at(x);
    const double goal = ceiling + noise + kSufficientDecrease * t * slope;
    double reached = merit(trial);
    const double excess = reached - before - t * slope;
    if (t == 1 && reached > goal) {
      if (const auto corrected = correction(x, trial, goal)) reached = merit(trials.at(*corrected));
    }
    if (reached <= goal && trials.last_has_derivatives()) {
      const bool was_cut = count == 0 && length >= reach_ * (1 - kSufficientDecrease);
      reach_ = was_cut ? reach_ * kReachGrowth : std::max(kLeastReach, t * length);
      return true;
    }
    const double share = excess > 0 && excess < kInfinity ? -t * slope / (2 * excess) : 0;
    t *= std::clamp(share, kLeastShare, kMostShare);
  }
  return false;
}

}  // namespace downslope::solve
