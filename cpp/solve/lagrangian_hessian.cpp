#include "solve/lagrangian_hessian.h"

#include "kernels/quadratic_api.h"

namespace downslope::solve {
namespace {

// The memory holds enough steps to span the variables twice, at a cost near that of the subproblem.
constexpr size_t kPairsPerVariable = 2, kFewestPairs = 40, kMostPairs = 100;
// So many steps keep their Jacobians and follow the multipliers, which have mostly settled by then.
constexpr size_t kRevisedPairs = 10;

}  // namespace

double evidence_for(size_t n, const double* scales, const double* step, const double* change) {
  const double ratio = norm(n, entries(step)) * norm(n, entries(change)) /
                       (norm(n, [=](size_t i) { return step[i] / scales[i]; }) *
                        norm(n, [=](size_t i) { return change[i] * scales[i]; }));
  return ratio > 0 && ratio < kInfinity ? std::log(ratio) : 0;
}

void DampedBfgs::forget() {
  steps_.clear(), changes_.clear(), parts_.clear(), estimated_scales_.clear();
  matrix_ = initial_, evidence_ = 0;
}

void DampedBfgs::guess(double curvature, const Vector& scales, bool are_estimated) {
  initial_.assign(n_ * n_, 0), is_a_guess_ = true;
  for (size_t i = 0; i < n_; ++i) initial_[i * (n_ + 1)] = curvature / scales[i] / scales[i];
  forget();
  if (are_estimated) estimated_scales_ = scales;
}

void DampedBfgs::start_from(const double* hessian) {
  initial_.assign(hessian, hessian + n_ * n_), is_a_guess_ = false;
  forget();
}

void DampedBfgs::learn(const Vector& step, Vector gradient, Vector jacobian,
                       const Vector& multipliers) {
  if (steps_.size() == n_ * std::clamp(kPairsPerVariable * n_, kFewestPairs, kMostPairs)) {
    for (Vector* rows : {&steps_, &changes_}) rows->erase(rows->begin(), rows->begin() + n_);
  }
  if (parts_.size() == kRevisedPairs) parts_.pop_front();
  parts_.emplace_back(std::move(gradient), std::move(jacobian));
  steps_.insert(steps_.end(), step.begin(), step.end());
  changes_.resize(steps_.size());
  const size_t count = steps_.size() / n_;
  double* change = changes_.data() + (count - parts_.size()) * n_;
  for (const auto& [own, rows] : parts_) {
    std::copy_n(own.data(), n_, change);
    for (size_t k = 0; k < multipliers.size(); ++k) {
      for (size_t i = 0; multipliers[k] && i < n_; ++i)
        change[i] += multipliers[k] * rows[k * n_ + i];
    }
    change += n_;
  }

  matrix_ = initial_;
  const auto diagonal = [&](size_t i) -> double& { return matrix_[i * (n_ + 1)]; };
  if (!estimated_scales_.empty()) {
    evidence_ += evidence_for(n_, estimated_scales_.data(), step.data(), change - n_);
    const double least = 1 / peak(n_, [&](size_t i) { return 1 / diagonal(i); });
    for (size_t i = 0; evidence_ < 0 && i < n_; ++i) diagonal(i) = least;
  }
  // The guess is scaled to fit the last convex step (Oren and Luenberger, 1974).
  for (size_t k = count; is_a_guess_ && k-- > 0;) {
    const double* const s = steps_.data() + k * n_;
    const double curvature = dot(n_, s, changes_.data() + k * n_);
    if (!(curvature > 0)) continue;
    const double factor =
        curvature / total(n_, [&](size_t i) { return s[i] * diagonal(i) * s[i]; });
    for (size_t i = 0; i < n_; ++i) diagonal(i) *= factor;
    break;
  }
  Vector scratch(2 * n_);
  quadratic_kernels().update_hessian(n_, count, steps_.data(), changes_.data(), matrix_.data(),
                                     scratch.data());
}

}  // namespace downslope::solve
