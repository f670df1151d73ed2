#include "solve/subproblem.h"

#include "kernels/quadratic_api.h"

namespace downslope::solve {
namespace {

// A row's penalty is a weight times the objective's change over x, per magnitude of that row. The
// largest weight leaves the objective a few digits beside the violations.
constexpr double kFirstWeight = 1e1, kLargestWeight = 1e10, kWeightGrowth = 10;
// The elastic step must achieve this share of the best reduction in the linearized violation
// (Byrd, Nocedal and Waltz, 2008).
constexpr double kSteeringShare = 0.1;
// Constraints that only a step of this many times the reach could meet count as inconsistent.
constexpr double kOutOfReach = 1e2;

Vector times(double factor, Vector values) {
  for (double& value : values) value *= factor;
  return values;
}

}  // namespace

std::optional<Solution> Subproblem::solve(const Iterate& here, const Vector& hessian,
                                          double reach) {
  const size_t n = here.x.size(), m = here.values.size();
  const Vector& sizes = here.sizes;
  const double slope = peak(n, [&](size_t i) { return here.gradient[i] * sizes[i]; });
  const double change =
      slope + peak(n, [&](size_t i) { return hessian[i * (n + 1)] * sizes[i] * sizes[i]; });
  Vector caps(m);
  for (size_t k = 0; k < m; ++k) caps[k] = kLargestWeight * change / here.magnitudes[k];
  radius_ = kInfinity;
  const auto plain = solve_with(here, hessian, here.values, caps);
  if (!plain) return plain;
  bool is_feasible = true, is_consistent = true;
  for (size_t k = 0; k < m; ++k) {
    is_feasible &= limits.violation(k, here.values[k]) <= here.allowed[k];
    is_consistent &= std::abs(plain->multipliers[k]) < caps[k];
  }
  const double length = peak(n, [&](size_t i) { return plain->step[i] / sizes[i]; });
  if (is_consistent && (is_feasible || length <= kOutOfReach * reach)) {
    return unit_penalties_.clear(), plain;
  }
  if (unit_penalties_.empty()) {  // They stay, so that there is one function to lower.
    weight_ = kFirstWeight;
    for (double own : here.magnitudes) unit_penalties_.push_back((slope ? slope : change) / own);
  }
  radius_ = reach;
  return elastic(here, hessian);
}

std::optional<Solution> Subproblem::correct(const Iterate& here, const Vector& hessian,
                                            const Solution& first, const Vector& x,
                                            const Vector& values) const {
  const size_t n = x.size();
  Vector shifted = values;
  for (size_t k = 0; k < values.size(); ++k) {
    shifted[k] -= total(n, [&](size_t i) { return here.jacobian[k * n + i] * (x[i] - here.x[i]); });
  }
  const bool is_hard = first.penalties.empty();
  return solve_with(here, hessian, shifted,
                    is_hard ? Vector(values.size(), kInfinity) : first.penalties);
}

double Subproblem::reduction(const Iterate& here, const Vector& step, const Vector& weights) const {
  return total(weights.size(), [&](size_t k) {
    const double change = dot(step.size(), here.jacobian.data() + k * step.size(), step.data());
    return weights[k] *
           (limits.violation(k, here.values[k]) - limits.violation(k, here.values[k] + change));
  });
}

// Violations are penalized, by the least weight at which the step reduces them fairly.
std::optional<Solution> Subproblem::elastic(const Iterate& here, const Vector& hessian) {
  const Vector& units = unit_penalties_;
  const auto best = solve_with(here, hessian, here.values, times(kLargestWeight, units));
  if (!best) return best;
  const double fair = kSteeringShare * reduction(here, best->step, units);
  for (;; weight_ *= kWeightGrowth) {
    auto solution = solve_with(here, hessian, here.values, times(weight_, units));
    if (solution) solution->penalties = times(weight_, units);
    if (weight_ >= kLargestWeight) return solution;
    if (solution && reduction(here, solution->step, units) >= fair) return solution;
  }
}

std::optional<Solution> Subproblem::solve_with(const Iterate& here, const Vector& hessian,
                                               const Vector& values, const Vector& caps) const {
  const size_t n = here.x.size(), m = values.size();
  Vector lower(m + n), upper(m + n), all_caps = caps, tolerances = here.allowed;
  all_caps.resize(m + n, kInfinity), tolerances.resize(m + n);
  for (size_t k = 0; k < m; ++k) {
    lower[k] = limits.lower[k] - values[k], upper[k] = limits.upper[k] - values[k];
  }
  for (size_t i = 0; i < n; ++i) {
    lower[m + i] = std::max(bounds.lower[i] - here.x[i], -radius_ * here.sizes[i]);
    upper[m + i] = std::min(bounds.upper[i] - here.x[i], radius_ * here.sizes[i]);
  }
  const QuadraticProgram program{n,
                                 m,
                                 hessian.data(),
                                 here.gradient.data(),
                                 here.jacobian.data(),
                                 lower.data(),
                                 upper.data(),
                                 all_caps.data(),
                                 tolerances.data()};
  Solution solution{Vector(n), Vector(m + n), {}};
  Vector scratch(quadratic_scratch(n, m));
  std::vector<size_t> indices(quadratic_indices(n, m));
  if (!quadratic_kernels().solve(program, solution.step.data(), solution.multipliers.data(),
                                 scratch.data(), indices.data())) {
    return {};
  }
  solution.multipliers.resize(m);
  return solution;
}

}  // namespace downslope::solve
