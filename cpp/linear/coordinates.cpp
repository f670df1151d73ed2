// Coordinate descent on a penalized quadratic (Friedman, Hastie and Tibshirani, 2010).
//
// A round is a sweep of all coordinates, a few sweeps of the support, and Anderson's extrapolation
// of those (Bertrand and Massias, 2021). Sweeps crawl among strongly correlated columns. So once
// they have cost as much as a Cholesky factorization of the support would, an active-set method
// solves for the support exactly.
#include "linear/quadratics.h"
#include "linear/solvers.h"

namespace downslope::DOWNSLOPE_ISA {
namespace {

constexpr size_t kDepth = 5;  // Sweeps that are extrapolated, as in Bertrand and Massias.
// A Cholesky factor of this many columns takes 34 MB. Beyond it, sweeps go on.
constexpr size_t kLargestSupport = 2048;
// Rough costs in cycles, which decide only when to factorize and when to return for Ctrl-C.
constexpr double kFactorProduct = 0.1, kFactorEntry = 4, kCyclesInOneCall = 4e8;
// The square of a few units in the last place, by which the coefficients may move for ever.
constexpr double kRoundingGain = 1e-31;

template <class Quadratic>
class Descent {
 public:
  Descent(const Coordinates& problem, Quadratic& quadratic)
      : p_(problem),
        q_(quadratic),
        w_(problem.w),
        lists_(2 * p_.count),
        room_((kDepth + 3) * p_.count),
        target_(room_.data()),
        step_(target_ + p_.count),
        iterates_(step_ + p_.count),
        all_{lists_.data(), p_.count},
        support_{lists_.data() + p_.count, 0} {
    for (size_t j = 0; j < p_.count; ++j) lists_[j] = j;
  }

  List all() const { return all_; }

  CoordinateProgress run() {
    const double first = sweep(all_);
    const double size =
        sum(p_.count, [&](size_t j) DOWNSLOPE_LAMBDA { return q_.curvature(j) * w_[j] * w_[j]; });
    const double goal = max(max(first * p_.reduction, p_.negligible), kRoundingGain * size);
    double solved_at = 0, gain_when_solved = kInfinity<double>;
    for (double gain = first; gain > goal; gain = sweep(all_)) {
      find_support();
      const double cost = cost_of_solving();
      if (q_.cycles > kCyclesInOneCall && (solved_at > 0 || cost == kInfinity<double>))
        return {0, first, false};
      if (q_.cycles - solved_at <= cost) {
        sweep_and_extrapolate(goal);
        continue;
      }
      if (gain >= gain_when_solved) break;  // Rounding may be all that is left.
      solve_on_support();
      solved_at = q_.cycles += cost, gain_when_solved = gain;
    }
    return {0, first, true};
  }

 private:
  double sweep(List list) {
    return q_.sweep(list, w_, [p = p_](size_t j, double slope, double own) DOWNSLOPE_LAMBDA {
      const double old = p.w[j], curvature = own + p.l2[j];
      const double push = soft_threshold(own * old - slope, p.l1[j]);
      const double best = curvature > 0 ? push / curvature : (p.l1[j] > 0 ? 0 : old);
      const double change = (p.w[j] = clamp(best, p.lower[j], p.upper[j])) - old;
      return Move{change, curvature * change * change / 2};
    });
  }

  // The interval about wⱼ in which its penalty is smooth.
  double lowest(size_t j) const {
    return p_.l1[j] > 0 && w_[j] >= 0 ? max(p_.lower[j], 0.0) : p_.lower[j];
  }
  double highest(size_t j) const {
    return p_.l1[j] > 0 && w_[j] <= 0 ? min(p_.upper[j], 0.0) : p_.upper[j];
  }

  void find_support() {
    support_.n = 0;
    for (size_t j = 0; j < p_.count; ++j) {
      if (q_.curvature(j) > 0 && lowest(j) < w_[j] && w_[j] < highest(j))
        lists_[p_.count + support_.n++] = j;
    }
  }

  double cost_of_solving() const {
    if (support_.n > kLargestSupport) return kInfinity<double>;
    const double n = double(support_.n);
    return q_.cost_of_hessian(support_) + n * n * (n / 6 * kFactorProduct + kFactorEntry);
  }

  // Moves the support to `target_`, if that lowers the objective.
  [[gnu::noinline]] void try_target() {
    double rise = 0;
    for (size_t at = 0; at < support_.n; ++at) {
      const size_t j = support_[at];
      const double old = w_[j], now = target_[at];
      step_[at] = now - old;
      rise += p_.l1[j] * (abs(now) - abs(old)) + p_.l2[j] * step_[at] * (now + old) / 2;
    }
    if (!(rise + q_.rise(support_, step_) < 0)) return;
    q_.accept();
    for (size_t at = 0; at < support_.n; ++at) w_[support_[at]] = target_[at];
  }

  // The target is the affine combination of the iterates whose combined change is least.
  void sweep_and_extrapolate(double goal) {
    const size_t size = support_.n;
    const auto iterate = [&](size_t k) { return iterates_ + k * size; };
    for (size_t k = 0; k <= kDepth; ++k) {
      if (k > 0 && sweep(support_) <= goal) return;
      for (size_t at = 0; at < size; ++at) iterate(k)[at] = w_[support_[at]];
    }
    for (size_t at = 0; at < size; ++at)
      step_[at] = q_.curvature(support_[at]) + p_.l2[support_[at]];
    const auto product = [&](size_t k, size_t l) {
      const double *const a = iterate(k), *const b = iterate(l), *const metric = step_;
      return sum(size, [=](size_t i) DOWNSLOPE_LAMBDA {
        return metric[i] * (a[size + i] - a[i]) * (b[size + i] - b[i]);
      });
    };
    double memory[kDepth * kDepth], shares[kDepth], total = 0;
    const Cholesky gram(memory, kDepth, kDepth);
    const double scale = 1 / product(0, 0);
    for (size_t k = 0; k < kDepth; ++k) {
      for (size_t l = k; l < kDepth; ++l) gram[k][l] = product(k, l) * scale;
      shares[k] = 1;
    }
    gram.factorize(kRoundingShift);  // If that fails, the target is no better, and is not taken.
    gram.solve(shares);
    for (const double share : shares) total += share;
    for (size_t at = 0; at < size; ++at) {
      const size_t j = support_[at];
      double value = 0;
      for (size_t k = 0; k < kDepth; ++k) value += shares[k] * (iterate(k + 1)[at] - w_[j]);
      target_[at] = clamp(w_[j] + value / total, lowest(j), highest(j));
    }
    try_target();
  }

  // Newton's step on the support. A coefficient that reaches zero or a bound on the way stays
  // there, and the step goes on without it (Osborne, Presnell and Turlach, 2000).
  void solve_on_support() {
    const size_t size = support_.n;
    double *const units = iterates_, *const descent = units + size;
    const Buffer<double> memory(size * size);
    const Cholesky hessian(memory.data(), size, size);
    for (double shift = kRoundingShift;; shift = sqrt(shift)) {
      if (shift > 0.1) return;
      q_.measure_hessian(support_, hessian);
      for (size_t at = 0; at < size; ++at)
        hessian[at][at] = q_.curvature(support_[at]) + p_.l2[support_[at]];
      hessian.equilibrate(units);
      if (hessian.factorize(shift)) break;
    }
    for (size_t at = 0; at < size; ++at) {
      const size_t j = support_[at];
      target_[at] = w_[j];
      descent[at] = -units[at] * (q_.slope(j) + p_.l2[j] * w_[j] + copysign(p_.l1[j], w_[j]));
    }
    for (size_t round = 0; round < size; ++round) {
      copy(descent, size, step_);
      hessian.solve(step_);
      double length = 1;
      size_t blocking = size;
      const auto edge = [&](size_t at) {
        return step_[at] < 0 ? lowest(support_[at]) : highest(support_[at]);
      };
      for (size_t at = 0; at < size; ++at) {
        step_[at] *= units[at];
        const double room = (edge(at) - target_[at]) / step_[at];
        if (step_[at] != 0 && room < length) length = max(room, 0.0), blocking = at;
      }
      for (size_t at = 0; at < size; ++at) {
        target_[at] =
            clamp(target_[at] + length * step_[at], lowest(support_[at]), highest(support_[at]));
        descent[at] *= 1 - length;
      }
      if (blocking == size) break;
      target_[blocking] = edge(blocking), descent[blocking] = 0;
      hessian.remove(blocking);
    }
    try_target();
  }

  const Coordinates p_;
  Quadratic& q_;
  double* w_;
  Buffer<size_t> lists_;
  Buffer<double> room_;
  double *target_, *step_, *iterates_;  // For each member of the support.
  List all_, support_;
};

template <class T, class Index>
CoordinateProgress descend_on(const Coordinates& problem, const ColumnQuadratic& given) {
  const Buffer<double> steps(problem.count);
  copy(problem.w, problem.count, steps.data());
  OnColumns<T, Index> quadratic(given, problem.count);
  Descent descent(problem, quadratic);
  CoordinateProgress progress = descent.run();
  for (size_t j = 0; j < problem.count; ++j) steps[j] = problem.w[j] - steps[j];
  progress.intercept_change = quadratic.finish(descent.all(), steps.data());
  return progress;
}

}  // namespace

CoordinateProgress descend_on_columns(const Coordinates& problem,
                                      const ColumnQuadratic& quadratic) {
  const auto with = [&]<class T>(T) {
    return (quadratic.is_sparse ? descend_on<T, std::int32_t> : descend_on<T, void>)(problem,
                                                                                     quadratic);
  };
  return quadratic.is_double ? with(0.0) : with(0.0f);
}

CoordinateProgress descend_on_matrix(const Coordinates& problem, const MatrixQuadratic& given) {
  OnMatrix quadratic(given, problem.count);
  return Descent(problem, quadratic).run();
}

}  // namespace downslope::DOWNSLOPE_ISA
