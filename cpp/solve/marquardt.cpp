#include "solve/marquardt.h"

namespace downslope::solve {
namespace {

constexpr double kFirstDamping = 1e-3;  // Marquardt's, for columns of unit length.
// A column's remembered length decays by this factor in each step, so that a start at which the
// residuals were huge does not hold a variable back for ever.
constexpr double kScalingDecay = 0.5;
// Shares of the predicted gain: enough to accept, to keep the radius, and to need no correction.
constexpr double kSufficientGain = 1e-4, kFairGain = 0.25, kGoodGain = 0.75;
// A larger ‖a‖ / ‖v‖ is rejected, which keeps parameters from running off. The ratio grows with the
// step, and the radius aims at the second number.
constexpr double kMostBend = 1.5;
constexpr double kAimedBend = 1.0;
constexpr double kMostGrowth = 10, kMostShrinking = 0.1, kLeastShrinking = 0.5;
// A step may miss the radius by this share. Newton's method gets there in two or three solves.
constexpr double kRadiusSlack = 0.1;
constexpr int kMostSolves = 10;
constexpr int kMostFailures = 40;  // Each at least halves the step.

}  // namespace

Marquardt::Marquardt(Bounds bounds, const double* scales, double first_share)
    : n_(bounds.lower.size()),
      bounds_(std::move(bounds)),
      model_(n_),
      scales_(scales, scales + (scales ? n_ : 0)),
      remembered_(n_),
      units_(n_),
      x_(n_),
      trial_(n_),
      newton_(n_),
      velocity_(n_),
      is_held_(n_),
      first_share_(first_share) {}

bool Marquardt::linearize(const double* x, double cost, const Linearization& at) {
  if (!model_.measure(at)) return false;
  const Vector &lengths = model_.lengths(), &gradient = model_.gradient();
  const double longest = peak(scales_.size(), [&](size_t j) { return lengths[j] * scales_[j]; });
  for (size_t j = 0; j < n_; ++j) {
    const double length = scales_.empty() ? lengths[j] : longest / scales_[j];
    remembered_[j] = std::max(kScalingDecay * remembered_[j], length);
    units_[j] = std::isnormal(remembered_[j]) ? remembered_[j] : 1;
    x_[j] = x[j], newton_[j] = 0;
    is_held_[j] = (x[j] <= bounds_.lower[j] && gradient[j] >= 0) ||
                  (x[j] >= bounds_.upper[j] && gradient[j] <= 0);
  }
  at_ = at, cost_ = cost, failures_ = 0;
  model_.factorize(units_);
  model_.solve(0, is_held_, newton_);
  reducible_ = model_.predicted_gain(newton_), is_rank_deficient_ = model_.has_dropped();
  return true;
}

double Marquardt::cosine() const {
  return peak(n_, [&](size_t j) {
    const double length = model_.lengths()[j];
    return is_held_[j] || length == 0 ? 0 : model_.gradient()[j] / length / model_.residual_norm();
  });
}

// Newton's method on 1/‖z‖, which is nearly linear in the damping (Hebden, 1973).
void Marquardt::fit_to_radius() {
  const double unit = model_.residual_norm(), radius = radius_ / unit;
  velocity_.assign(n_, 0);
  if (radius_ == 0) return model_.solve(damping_ = kFirstDamping, is_held_, velocity_);
  if (norm(newton_) <= (1 + kRadiusSlack) * radius) {
    return model_.solve(damping_ = 0, is_held_, velocity_);
  }
  const auto slope = [&](size_t j) { return is_held_[j] ? 0 : model_.gradient()[j] / units_[j]; };
  double least = 0, most = norm(n_, slope) / unit / radius, next = damping_;
  for (int solves = 0; solves < kMostSolves; ++solves) {
    constexpr double kShareOfMost = 1e-3;  // Moré's guess, while nothing better is known.
    const bool is_inside = least < next && next < most;
    damping_ = is_inside ? next : std::max(kShareOfMost * most, std::sqrt(least * most));
    model_.solve(damping_, is_held_, velocity_);
    const double excess = norm(velocity_) / radius - 1;
    if (!(std::abs(excess) > kRadiusSlack)) break;
    (excess > 0 ? least : most) = damping_;
    next = damping_ + excess / model_.shrinking_rate(velocity_);
  }
}

bool Marquardt::keep_to_bounds() {
  const auto excess = [&](size_t j) {
    const double end = x_[j] + step_of(velocity_, j);
    return end - bounds_.nearest(j, end);
  };
  if (peak(n_, excess) == 0) return true;
  Vector lower(n_), upper(n_);
  for (size_t j = 0; j < n_; ++j) {
    const double unit = is_held_[j] ? 0 : units_[j] / model_.residual_norm();
    lower[j] = unit ? (bounds_.lower[j] - x_[j]) * unit : 0;
    upper[j] = unit ? (bounds_.upper[j] - x_[j]) * unit : 0;
  }
  return model_.solve_within(damping_, lower, upper, velocity_);
}

Marquardt::Outcome Marquardt::propose(double least_gain) {
  least_gain_ = least_gain, is_correcting_ = false;
  fit_to_radius();
  if (first_share_ < 1) {
    radius_ = first_share_ * norm(velocity_) * model_.residual_norm(), first_share_ = 1;
    fit_to_radius();
  }
  length_ = norm(velocity_) * model_.residual_norm();
  if (!(length_ > 0 && length_ < kInfinity)) return restart(), Outcome::failed;
  if (!keep_to_bounds()) return reject(kLeastShrinking);
  predicted_ = model_.predicted_gain(velocity_);
  for (size_t j = 0; j < n_; ++j) trial_[j] = bounds_.moved(j, x_[j], step_of(velocity_, j));
  if (predicted_ > least_gain && trial_ != x_) return Outcome::trying;
  // The radius or the first damping may be all that holds the step back.
  if (failures_++ == 0 && damping_ > 0 && reducible_ > least_gain) {
    radius_ = norm(newton_) * model_.residual_norm();
    return propose(least_gain);
  }
  return restart(), Outcome::failed;
}

// Returns ‖a‖ / ‖v‖.
double Marquardt::accelerate(const double* residuals) {
  second_.resize(at_.m);
  for (size_t k = 0; k < at_.m; ++k) second_[k] = 2 * (residuals[k] - at_.residuals[k]);
  for (size_t j = 0; j < n_; ++j) {
    const double* const column = at_.jacobian + j * at_.m;
    const double step = 2 * (trial_[j] - x_[j]);
    for (size_t k = 0; k < at_.m; ++k) second_[k] -= step * column[k];
  }
  model_.solve_again(second_.data(), acceleration_);
  return norm(acceleration_) / norm(velocity_);
}

Marquardt::Outcome Marquardt::judge(double cost, const double* residuals) {
  const double gain = (cost_ - cost) / predicted_;
  if (is_correcting_) {
    if (gain > std::max(straight_gain_, kSufficientGain)) return accept(Outcome::accepted, gain);
    if (straight_gain_ > kSufficientGain) return accept(Outcome::accepted_earlier, straight_gain_);
    return reject(kLeastShrinking);
  }
  if (!std::isfinite(gain)) return reject(kMostShrinking);
  bend_ = accelerate(residuals), straight_gain_ = gain;
  if (!(bend_ <= kMostBend)) return reject(kAimedBend / bend_);
  if (gain >= kGoodGain) return accept(Outcome::accepted, gain);
  // The correction takes the model's share out of the second derivative, which gains about this.
  const double correctable = bend_ * bend_ / 4;
  if (correctable < (1 - gain) * kMostShrinking) {
    // Otherwise the minimum of the parabola through the two costs is the next length.
    return gain > kSufficientGain ? accept(Outcome::accepted, gain) : reject(1 / (2 - gain));
  }
  for (size_t j = 0; j < n_; ++j) {
    trial_[j] = bounds_.moved(j, trial_[j], step_of(acceleration_, j) / 2);
  }
  is_correcting_ = true;
  return Outcome::trying;
}

Marquardt::Outcome Marquardt::accept(Outcome which, double gain) {
  const double growth = std::clamp(kAimedBend / bend_, 1.0, kMostGrowth);
  radius_ = length_ * (gain < kFairGain ? kLeastShrinking : gain < kGoodGain ? 1 : growth);
  if (damping_ == 0 && gain >= kFairGain) radius_ = std::max(radius_, 2 * length_);
  return which;
}

Marquardt::Outcome Marquardt::reject(double share) {
  radius_ = length_ * (share > kMostShrinking ? std::min(share, kLeastShrinking) : kMostShrinking);
  if (++failures_ < kMostFailures && radius_ > 0) return propose(least_gain_);
  return restart(), Outcome::failed;
}

void Marquardt::shorten() { radius_ = length_ * kMostShrinking; }

}  // namespace downslope::solve
