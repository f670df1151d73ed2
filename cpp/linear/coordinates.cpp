// Coordinate descent on a penalized quadratic (Friedman, Hastie and Tibshirani, 2010).
//
// A round is a sweep of all coordinates, a few sweeps of the support, and Anderson's extrapolation
// of those (Bertrand and Massias, 2021). Sweeps crawl among strongly correlated columns. So once
// they have cost as much as a Cholesky factorization of the support would, it takes Newton's step
// on the support, where the penalty is smooth.
#include "linear/blocks.h"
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
constexpr int kMostHalvings = 8;  // Of a Newton step on a penalty that is not linear there.

template <class Quadratic>
class Descent {
 public:
  Descent(const Coordinates& problem, const TaskList<Quadratic>& tasks)
      : p_(problem),
        g_(problem.penalty),
        tasks_(tasks),
        q_(tasks[0]),
        blocks_(problem, tasks),
        w_(problem.w),
        lists_(4 * p_.count + 1),
        room_((kDepth + 3) * p_.tasks * p_.count),
        target_(room_.data()),
        step_(target_ + p_.tasks * p_.count),
        iterates_(step_ + p_.tasks * p_.count),
        all_{lists_.data(), p_.count},
        support_{lists_.data() + p_.count, 0},
        active_{lists_.data() + 2 * p_.count, 0},
        cuts_(lists_.data() + 3 * p_.count) {
    for (size_t j = 0; j < p_.count; ++j) lists_[j] = j;
  }

  List all() const { return all_; }

  CoordinateProgress run() {
    const double first = sweep_all();
    double size = 0;
    for (size_t k = 0; k < p_.tasks; ++k) {
      size += sum(p_.count, [&, w = w_ + k * p_.count](size_t j)
                                DOWNSLOPE_LAMBDA { return q_.curvature(j) * w[j] * w[j]; });
    }
    const double goal = max(max(first * p_.reduction, p_.negligible), kRoundingGain * size);
    double solved_at = 0, gain_when_solved = kInfinity<double>;
    for (double gain = first; gain > goal; gain = sweep_all()) {
      find_support();
      const double cost = cost_of_solving(), cycles = tasks_.cycles();
      if (cycles > kCyclesInOneCall && (solved_at > 0 || cost == kInfinity<double>))
        return {first, false};
      if (cycles - solved_at <= cost) {
        sweep_and_extrapolate(goal);
        continue;
      }
      if (gain >= gain_when_solved) break;  // Rounding may be all that is left.
      solve_on_support();
      q_.cycles += cost, solved_at = cycles + cost, gain_when_solved = gain;
    }
    return {first, true};
  }

 private:
  double sweep_all() { return g_.starts ? blocks_.sweep({all_.members, g_.blocks}) : sweep(all_); }
  double sweep_support() { return g_.starts ? blocks_.sweep(active_) : sweep(support_); }

  double sweep(List list) {
    return visit_profile(g_, [&]<class Shape>(Shape profile) {
      const auto step = [=, g = g_, w = w_](size_t j, double slope, double own) DOWNSLOPE_LAMBDA {
        const double old = w[j], metric = own + g.l2[j];
        w[j] = metric > 0
                   ? profile.proximal(g.l1[j], own * old - slope, metric, g.lower[j], g.upper[j])
                   : clamp(g.l1[j] > 0 ? 0 : old, g.lower[j], g.upper[j]);
        return Move{w[j] - old, metric * (w[j] - old) * (w[j] - old) / 2};
      };
      return q_.template sweep<Shape::kConvex>(list, w_, step);
    });
  }

  // The interval about wⱼ in which its penalty is smooth.
  double lowest(size_t j) const {
    return !g_.starts && g_.l1[j] > 0 && w_[j] >= 0 ? max(g_.lower[j], 0.0) : g_.lower[j];
  }
  double highest(size_t j) const {
    return !g_.starts && g_.l1[j] > 0 && w_[j] <= 0 ? min(g_.upper[j], 0.0) : g_.upper[j];
  }

  void find_support() {
    support_.n = active_.n = cuts_[0] = 0;
    for (size_t b = 0; b < (g_.starts ? g_.blocks : p_.count); ++b) {
      const size_t first = g_.starts ? blocks_.first(b) : b;
      const bool is_smooth = g_.starts ? g_.l1[first] == 0 || blocks_.norm(b) > 0
                                       : lowest(b) < w_[b] && w_[b] < highest(b);
      for (size_t j = first; is_smooth && j < (g_.starts ? blocks_.first(b + 1) : b + 1); ++j) {
        if (q_.curvature(j) > 0) lists_[p_.count + support_.n++] = j;
      }
      if (support_.n > cuts_[active_.n])
        lists_[2 * p_.count + active_.n] = b, cuts_[++active_.n] = support_.n;
    }
  }

  // A vector on the support has its features once for each task.
  size_t support_size() const { return p_.tasks * support_.n; }

  // Calls body(at, j, w) on each entry of such a vector, or on those of active block b.
  template <class Body>
  DOWNSLOPE_INLINE void each_between(size_t begin, size_t end, Body body) const {
    for (size_t k = 0; k < p_.tasks; ++k) {
      for (size_t a = begin; a < end; ++a)
        body(k * support_.n + a, support_[a], w_[k * p_.count + support_[a]]);
    }
  }
  template <class Body>
  DOWNSLOPE_INLINE void each_in_support(Body body) const {
    each_between(0, support_.n, body);
  }
  template <class Body>
  DOWNSLOPE_INLINE void each_in_block(size_t b, Body body) const {
    each_between(cuts_[b], cuts_[b + 1], body);
  }

  double strength_of(size_t b) const { return g_.l1[support_[cuts_[b]]]; }
  double norm_of(size_t b) const {
    return g_.starts ? blocks_.norm(active_[b]) : abs(w_[active_[b]]);
  }

  double cost_of_solving() const {
    if (support_size() > kLargestSupport) return kInfinity<double>;
    const double n = double(support_size());
    return q_.cost_of_hessian(support_) + n * n * (n / 6 * kFactorProduct + kFactorEntry);
  }

  // Moves the support to `target_`, if that lowers the objective.
  [[gnu::noinline]] bool try_target() {
    double rise = 0;
    for (size_t b = 0; b < active_.n; ++b) {
      double squares = 0, growth = 0;
      each_in_block(b, [&](size_t at, size_t j, double old) {
        const double own = (step_[at] = target_[at] - old) * (target_[at] + old);
        squares += target_[at] * target_[at], growth += own, rise += g_.l2[j] * own / 2;
      });
      const double t = norm_of(b), change = growth == 0 ? 0 : growth / (t + sqrt(squares));
      rise += visit_profile(g_, [&](auto shape) { return shape.rise(strength_of(b), t, change); });
    }
    for (size_t k = 0; k < p_.tasks; ++k) rise += tasks_[k].rise(support_, step_ + k * support_.n);
    if (!(rise < 0)) return false;
    for (size_t k = 0; k < p_.tasks; ++k) tasks_[k].accept();
    each_in_support([&](size_t at, size_t, double& w) { w = target_[at]; });
    return true;
  }

  // The target is the affine combination of the iterates whose combined change is least.
  void sweep_and_extrapolate(double goal) {
    const size_t size = support_size();
    const auto iterate = [&](size_t k) { return iterates_ + k * size; };
    for (size_t k = 0; k <= kDepth; ++k) {
      if (k > 0 && sweep_support() <= goal) return;
      each_in_support([&](size_t at, size_t, double w) { iterate(k)[at] = w; });
    }
    each_in_support([&](size_t at, size_t j, double) { step_[at] = q_.curvature(j) + g_.l2[j]; });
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
    each_in_support([&](size_t at, size_t j, double w) {
      double value = 0;
      for (size_t k = 0; k < kDepth; ++k) value += shares[k] * (iterate(k + 1)[at] - w);
      target_[at] = clamp(w + value / total, lowest(j), highest(j));
    });
    try_target();
  }

  // The objective's Hessian on the support, and its slopes. Returns false if it has none to trust.
  bool measure_support(const Cholesky& hessian, double* slopes, bool with_concavity) const {
    const size_t n = support_.n, size = support_size();
    for (size_t a = 0; a < size && size > n; ++a) clear(hessian[a], size);
    q_.measure_hessian(support_, hessian);
    for (size_t a = n; a < size; ++a) copy(hessian[a % n] + a % n, n - a % n, hessian[a] + a);
    bool is_positive = true;
    for (size_t b = 0; b < active_.n; ++b) {
      const double t = norm_of(b), inverse = t > 0 ? 1 / t : 0;
      double across = 0, along = 0;  // The penalty's curvatures, beside the block and along it.
      visit_profile(g_, [&](auto profile) {
        across = profile.slope(strength_of(b), t) * inverse;
        along = with_concavity ? profile.curvature(strength_of(b), t) : 0;
      });
      each_in_block(b, [&](size_t at, size_t j, double w) {
        slopes[at] = tasks_[at / n].slope(j) + (g_.l2[j] + across) * w;
        hessian[at][at] = q_.curvature(j) + g_.l2[j] + (g_.starts ? 0 : along);
        is_positive &= hessian[at][at] > 0;
        if (!g_.starts) return;
        each_in_block(b, [&](size_t other, size_t, double v) {
          const double share = w * inverse * v * inverse;
          if (other >= at) hessian[at][other] += across * ((other == at) - share) + along * share;
        });
      });
    }
    return is_positive;
  }

  void solve_on_support() {
    const size_t size = support_size();
    double *const units = iterates_, *const descent = units + size, *const whole = descent + size;
    const Buffer<double> memory(size * size);
    const Cholesky hessian(memory.data(), size, size);
    for (double shift = kRoundingShift;; shift = sqrt(shift)) {
      if (shift > 0.1) return;
      if (!measure_support(hessian, descent, shift == kRoundingShift)) continue;
      hessian.equilibrate(units);
      if (hessian.factorize(shift)) break;
    }
    for (size_t at = 0; at < size; ++at) descent[at] *= -units[at];
    follow_newton(hessian, units, descent);
    if (!g_.starts && g_.profile == Profile::linear) return void(try_target());
    copy(target_, size, whole);
    for (int halving = 0; halving < kMostHalvings; ++halving) {
      for (size_t b = 0; b < active_.n; ++b) {  // A block that would pass through zero stays there.
        double product = 0;
        each_in_block(b, [&](size_t at, size_t, double w) { product += whole[at] * w; });
        each_in_block(b, [&](size_t at, size_t, double w) {
          target_[at] = product < 0 && strength_of(b) > 0 ? 0 : whole[at];
          whole[at] = (whole[at] + w) / 2;
        });
      }
      if (try_target()) return;
    }
  }

  // Writes the end of Newton's step to `target_`. A coefficient that reaches zero or a bound on the
  // way stays there, and the step goes on without it (Osborne, Presnell and Turlach, 2000).
  void follow_newton(const Cholesky& hessian, const double* units, double* descent) {
    const size_t size = support_size();
    each_in_support([&](size_t at, size_t, double w) { target_[at] = w; });
    for (size_t round = 0; round < size; ++round) {
      copy(descent, size, step_);
      hessian.solve(step_);
      double length = 1, end = 0;
      size_t blocking = size;
      each_in_support([&](size_t at, size_t j, double) {
        const double edge = (step_[at] *= units[at]) < 0 ? lowest(j) : highest(j);
        const double room = (edge - target_[at]) / step_[at];
        if (step_[at] != 0 && room < length) length = max(room, 0.0), blocking = at, end = edge;
      });
      each_in_support([&](size_t at, size_t j, double) {
        target_[at] = clamp(target_[at] + length * step_[at], lowest(j), highest(j));
        descent[at] *= 1 - length;
      });
      if (blocking == size) break;
      target_[blocking] = end, descent[blocking] = 0;
      hessian.remove(blocking);
    }
  }

  const Coordinates p_;
  const PenaltyTerms g_;
  const TaskList<Quadratic>& tasks_;
  Quadratic& q_;  // The first of them.
  BlockSteps<Quadratic> blocks_;
  double* w_;
  Buffer<size_t> lists_;
  Buffer<double> room_;
  double *target_, *step_, *iterates_;  // Vectors on the support.
  List all_, support_, active_;         // The last has the blocks of the support.
  size_t* cuts_;                        // Where each of those begins in it.
};

template <class T, class Index>
CoordinateProgress descend_on(const Coordinates& problem, const ColumnQuadratic& given) {
  const size_t size = problem.tasks * problem.count;
  const Buffer<double> steps(size);
  copy(problem.w, size, steps.data());
  TaskList<OnColumns<T, Index>> tasks(problem.tasks);
  for (size_t k = 0; k < problem.tasks; ++k) {
    ColumnQuadratic own = given;
    own.slopes += k * own.rows, own.change += k * own.rows;
    tasks.add(new OnColumns<T, Index>(own, problem.count));
  }
  Descent descent(problem, tasks);
  const CoordinateProgress progress = descent.run();
  for (size_t j = 0; j < size; ++j) steps[j] = problem.w[j] - steps[j];
  for (size_t k = 0; k < problem.tasks; ++k)
    given.intercept_changes[k] = tasks[k].finish(descent.all(), steps.data() + k * problem.count);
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
  TaskList<OnMatrix> tasks(problem.tasks);
  for (size_t k = 0; k < problem.tasks; ++k) {
    tasks.add(new OnMatrix({given.hessian, given.stride, given.gradient + k * problem.count},
                           problem.count));
  }
  return Descent(problem, tasks).run();
}

}  // namespace downslope::DOWNSLOPE_ISA
