#include "solve/curve_fit.h"

namespace downslope::solve {
namespace {

// A difference must be this many times the rounding. Otherwise its step grows by the second number,
// up to the third one's share of the variable's size.
constexpr double kClearDifference = 1e3, kStepGrowth = 1e3, kLongestStep = 1e-2;
// The columns are accurate to this many times the root of the precision.
constexpr double kDifferenceErrors = 10;
// A stall is a minimum if the residuals are this nearly orthogonal to every column. That is so
// where the Jacobian is singular, and the Gauss-Newton step promises too much.
constexpr double kOrthogonal = 1e-5;

}  // namespace

CurveFit::CurveFit(const FitSettings& settings, const Bounds& bounds, const double* start, size_t m,
                   const double* data, const double* weights)
    : settings_(settings),
      n_(bounds.lower.size()),
      m_(m),
      data_(data),
      weights_(weights),
      steps_(bounds, nullptr),
      x_(n_),
      typical_(n_),
      residuals_(m),
      trial_residuals_(m),
      jacobian_(n_ * m) {
  for (size_t j = 0; j < n_; ++j) {
    x_[j] = bounds.nearest(j, start[j]);
    typical_[j] = x_[j] == 0 ? 1 : std::abs(x_[j]);
  }
  const auto weight = [&](size_t k) { return weights ? weights[k] : 1; };
  const auto datum = [&](size_t k) { return weight(k) == 0 ? 0 : data[k]; };
  for (size_t k = 0; k < m; ++k) points_ += weight(k) != 0;
  const double mean = total(m, datum) / double(points_);
  magnitude_ = norm(m, [&](size_t k) { return weight(k) * datum(k); });
  variation_ = norm(m, [&](size_t k) { return weight(k) * (datum(k) - mean); });
  if (variation_ <= kRoundingUnits * eps_ * magnitude_) variation_ = magnitude_;
  if (!(points_ && std::isfinite(magnitude_ + norm(n_, entries(start))))) {
    status_ = FitStatus::not_finite;
  }
}

const double* CurveFit::request() const {
  if (phase_ == Phase::start || wants_jacobian()) return x_.data();
  return (phase_ == Phase::differences ? probe_ : steps_.trial()).data();
}

// Returns the cost.
double CurveFit::weigh(const double* values, double* residuals) const {
  for (size_t k = 0; k < m_; ++k) residuals[k] = values[k] - data_[k];
  for (size_t k = 0; weights_ && k < m_; ++k) {
    residuals[k] = weights_[k] == 0 ? 0 : weights_[k] * residuals[k];
  }
  return dot(m_, residuals, residuals) / 2;
}

void CurveFit::take(const double* values, double eps) {
  eps_ = std::max(eps_, eps), ++calls_;
  if (phase_ == Phase::differences) {
    take_difference(values);
  } else if (phase_ == Phase::start) {
    cost_ = weigh(values, residuals_.data());
    if (!std::isfinite(cost_)) return void(status_ = FitStatus::not_finite);
    differentiate();
  } else {
    const double cost = weigh(values, trial_residuals_.data());
    if (phase_ == Phase::trial) {
      probe_ = steps_.trial();
      follow(steps_.judge(cost, trial_residuals_.data()), cost);
    } else {
      if (cost <= cost_) x_ = steps_.trial(), cost_ = cost, residuals_.swap(trial_residuals_);
      status_ = ending_;
    }
  }
  if (status_ == FitStatus::running && calls_ >= settings_.most_calls) {
    status_ = FitStatus::out_of_calls;
  }
}

void CurveFit::differentiate() {
  phase_ = Phase::differences, column_ = 0;
  if (!settings_.has_jacobian) choose_step();
}

// Truncation and rounding balance at L·√(noise / V), if the model changes by V over a length L.
// L is the variable's size, or less if the last column shows that the data vary less than that.
void CurveFit::choose_step() {
  const double slope = steps_.model().lengths()[column_];
  const double size = std::max(std::abs(x_[column_]), typical_[column_]);
  step_ = size * std::sqrt(eps_);
  if (slope > 0 && slope < kInfinity) {
    const double length = std::min(size, std::max(variation(), std::sqrt(2 * cost_)) / slope);
    const double balanced = std::sqrt(length * noise() / slope);
    if (balanced > 0) step_ = std::min(balanced, kLongestStep * size);
  }
  probe();
}

void CurveFit::probe() {
  const Bounds& bounds = steps_.bounds();
  probe_ = x_;
  probe_[column_] =
      bounds.nearest(column_, x_[column_] + bounds.inward(column_, x_[column_], step_));
}

void CurveFit::take_difference(const double* values) {
  double* const column = jacobian_.data() + column_ * m_;
  const double offset = probe_[column_] - x_[column_], inverse = offset == 0 ? 0 : 1 / offset;
  weigh(values, column);
  for (size_t k = 0; k < m_; ++k) column[k] = (column[k] - residuals_[k]) * inverse;
  const double longest = kLongestStep * std::max({std::abs(x_[column_]), typical_[column_], 1.0});
  const bool is_faint = norm(m_, entries(column)) * step_ <= kClearDifference * noise();
  if (is_faint && offset != 0 && step_ < longest) {
    step_ = std::min(kStepGrowth * step_, longest);
    return probe();
  }
  ++column_ < n_ ? choose_step() : linearize();
}

void CurveFit::take_jacobian(const double* by_point) {
  for (size_t k = 0; k < m_; ++k) {
    const double weight = weights_ ? weights_[k] : 1;
    for (size_t j = 0; j < n_; ++j) {
      jacobian_[j * m_ + k] = weight == 0 ? 0 : weight * by_point[k * n_ + j];
    }
  }
  linearize();
}

double CurveFit::accuracy() const {
  return settings_.has_jacobian ? kRoundingUnits * kDoubleEps : kDifferenceErrors * std::sqrt(eps_);
}

// From a point whose derivatives are not finite. The last trial's place has the previous residuals.
void CurveFit::retreat() {
  if (previous_x_.empty()) return void(status_ = FitStatus::not_finite);
  x_ = std::exchange(previous_x_, {}), cost_ = previous_cost_, residuals_.swap(trial_residuals_);
  steps_.shorten();
  differentiate();
}

void CurveFit::linearize() {
  const double least = tries_all_columns_ ? kRoundingUnits * kDoubleEps : accuracy();
  const Linearization at{m_, residuals_.data(), jacobian_.data(), nullptr, nullptr, least};
  if (!steps_.linearize(x_.data(), cost_, at)) return retreat();
  previous_x_.clear();
  if (cost_ == 0 || steps_.cosine() <= settings_.gtol) return void(status_ = FitStatus::orthogonal);
  const Vector& lengths = steps_.model().lengths();
  const double step = norm(n_, [&](size_t j) { return lengths[j] * steps_.newton_step(j); });
  terms_ = norm(n_, [&](size_t j) { return lengths[j] * x_[j]; });
  ending_ = steps_.reducible() <= settings_.ftol * cost_             ? FitStatus::small_gain
            : step <= settings_.xtol * std::min(terms_, variation()) ? FitStatus::small_step
                                                                     : FitStatus::running;
  // A column that seems to depend on the others may not. Only a step along it can tell.
  if (ending_ != FitStatus::running && !tries_all_columns_ && steps_.is_rank_deficient()) {
    tries_all_columns_ = true;
    steps_.restart();
    return linearize();
  }
  const Marquardt::Outcome outcome = steps_.propose(eps_ * cost_);
  if (ending_ == FitStatus::running) return follow(outcome, cost_);
  // As in MINPACK, the step that is within the tolerance is still taken.
  phase_ = Phase::last_trial;
  if (outcome == Marquardt::Outcome::failed) status_ = ending_;
}

// `probe_` holds the trial that has this cost.
void CurveFit::follow(Marquardt::Outcome outcome, double cost) {
  using enum Marquardt::Outcome;
  if (outcome == failed) return after_stall();
  if (outcome != accepted) {
    earlier_residuals_.resize(m_);
    earlier_x_.swap(probe_), earlier_residuals_.swap(trial_residuals_);
    std::swap(earlier_cost_, cost);
  }
  if (outcome == trying) return void(phase_ = Phase::trial);
  previous_x_ = x_, previous_cost_ = cost_;
  x_ = probe_, cost_ = cost, residuals_.swap(trial_residuals_);
  differentiate();
}

void CurveFit::after_stall() {
  const double uncertainty = kRoundingUnits * noise();
  if (steps_.cosine() <= kOrthogonal) {
    status_ = FitStatus::orthogonal;
  } else if (tries_all_columns_ ||
             steps_.reducible() <=
                 uncertainty * (std::sqrt(2 * cost_ / double(points_)) + noise())) {
    status_ = FitStatus::small_gain;
  } else if (eps_ < kFloatEps && !settings_.has_jacobian) {
    eps_ = kFloatEps;  // The model may compute in single precision, whatever it returns.
    differentiate();
  } else {
    status_ = FitStatus::stalled;
  }
}

void CurveFit::covariance(bool absolute, double* matrix) {
  steps_.model().invert(accuracy(), matrix);
  const double variance = points_ > n_ ? 2 * cost_ / double(points_ - n_) : kInfinity;
  for (size_t i = 0; !absolute && i < n_ * n_; ++i) {
    matrix[i] = std::isfinite(matrix[i] + variance) ? variance * matrix[i] : kInfinity;
  }
}

}  // namespace downslope::solve
