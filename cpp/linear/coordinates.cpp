// Coordinate descent on a penalized quadratic (Friedman, Hastie and Tibshirani, 2010).
//
// A round is a sweep of all columns, a few sweeps of the support, and Anderson's extrapolation of
// those (Bertrand and Massias, 2021). Sweeps crawl among strongly correlated columns. So once they
// have cost as much as a Cholesky factorization of the support would, an active-set method solves
// for the support exactly.
//
// The intercept is never a coordinate. Each column moves as if its curvature-weighted mean had been
// subtracted, which keeps the intercept at its best and a sparse column sparse.
#include "linear/cholesky.h"
#include "linear/solvers.h"
#include "linear/tiles.h"

namespace downslope::DOWNSLOPE_ISA {
namespace {

// Rough costs in cycles, which decide only when to factorize and when to return for Ctrl-C.
constexpr double kDenseEntry = 0.25, kSparseEntry = 1.5, kCoordinate = 60, kFactorEntry = 0.2;
constexpr double kGramSpeedUp = 3;  // Of blocked products over single ones.
constexpr double kCyclesInOneCall = 2e8;
// A column whose variance is below this share of its mean square is constant, but for rounding.
constexpr double kConstant = 1e-14;
// The square of a few units in the last place, by which the coefficients may move for ever.
constexpr double kRoundingGain = 1e-31;

template <class T, class Index>
class Descent {
  using Entries = Row<T, Index>;
  static constexpr double kEntry = Entries::kDense ? kDenseEntry : kSparseEntry;

 public:
  explicit Descent(const Quadratic& problem)
      : p_(problem),
        w_(problem.w),
        residual_(problem.change),
        all_(problem.lists),
        support_(all_ + problem.count) {
    start_ = p_.column_scratch, means_ = start_ + p_.count, curvatures_ = means_ + p_.count;
    target_ = curvatures_ + p_.count, step_ = target_ + p_.count, iterates_ = step_ + p_.count;
    copy(w_, p_.count, start_);
    copy(p_.slopes, p_.rows, residual_);
    const double* const h = p_.curvatures;
    if (p_.fit_intercept) {
      mass_ = sum(p_.rows, [=](size_t i) DOWNSLOPE_LAMBDA { return h[i]; });
      residual_sum_ = sum(p_.rows, [=, r = residual_](size_t i) DOWNSLOPE_LAMBDA { return r[i]; });
      inverse_mass_ = mass_ > 0 ? 1 / mass_ : 0;
    }
    for (size_t j = 0; j < p_.count; ++j) {
      const double linear = dot(j, h);
      const double square =
          column(j).total([=](size_t i, double x) DOWNSLOPE_LAMBDA { return h[i] * x * x; });
      means_[j] = linear * inverse_mass_;
      const double variance = square - linear * means_[j];
      curvatures_[j] = variance > kConstant * square ? variance : 0;
      all_[j] = j;
    }
  }

  CoordinateProgress run() {
    const double first = sweep(all_, p_.count);
    const double size =
        sum(p_.count, [&](size_t j) DOWNSLOPE_LAMBDA { return curvatures_[j] * w_[j] * w_[j]; });
    const double goal = max(max(first * p_.reduction, p_.negligible), kRoundingGain * size);
    double solved_at = 0, gain_when_solved = kInfinity<double>;
    for (double gain = first; gain > goal; gain = sweep(all_, p_.count)) {
      find_support();
      const double cost = cost_of_solving();
      if (cycles_ > kCyclesInOneCall && (solved_at > 0 || cost == kInfinity<double>)) break;
      if (cycles_ - solved_at <= cost) {
        sweep_and_extrapolate(goal);
        continue;
      }
      if (gain >= gain_when_solved) break;  // Rounding may be all that is left.
      solve_on_support();
      solved_at = cycles_, gain_when_solved = gain;
    }
    for (size_t j = 0; j < p_.count; ++j) step_[j] = w_[j] - start_[j];
    double* const u = p_.change;
    scores_of(all_, p_.count, step_, u);
    const double intercept = -residual_sum_ * inverse_mass_;
    each(p_.rows, [=](size_t i) DOWNSLOPE_LAMBDA { u[i] += intercept; });
    return {intercept, first};
  }

 private:
  DOWNSLOPE_INLINE Entries column(size_t j) const {
    const Column& c = p_.columns[j];
    return {static_cast<const T*>(c.values), c.rows, c.n};
  }

  DOWNSLOPE_INLINE double dot(size_t j, const double* by_row) const {
    return column(j).total([=](size_t i, double x) DOWNSLOPE_LAMBDA { return x * by_row[i]; });
  }

  // Of the quadratic, without the penalty.
  DOWNSLOPE_INLINE double slope(size_t j) const {
    return curvatures_[j] > 0 ? dot(j, residual_) - means_[j] * residual_sum_ : 0;
  }

  // Returns the gain.
  [[gnu::noinline]] double sweep(const size_t* list, size_t n) {
    double gain = 0;
    size_t entries = 0;
    for (size_t at = 0; at < n; ++at) {
      const size_t j = list[at];
      const double old = w_[j], curvature = curvatures_[j] + p_.l2[j];
      const double push = soft_threshold(curvatures_[j] * old - slope(j), p_.l1[j]);
      const double best = curvature > 0 ? push / curvature : (p_.l1[j] > 0 ? 0 : old);
      const double change = (w_[j] = clamp(best, p_.lower[j], p_.upper[j])) - old;
      entries += p_.columns[j].n * (change == 0 ? 1 : 2);
      if (change == 0) continue;
      column(j).each_entry([=, r = residual_, h = p_.curvatures](size_t i, double x)
                               DOWNSLOPE_LAMBDA { r[i] += change * x * h[i]; });
      residual_sum_ += change * means_[j] * mass_;
      gain += curvature * change * change / 2;
    }
    cycles_ += double(entries) * kEntry + double(n) * kCoordinate;
    return gain;
  }

  // The interval about wⱼ in which its penalty is smooth.
  double lowest(size_t j) const {
    return p_.l1[j] > 0 && w_[j] >= 0 ? max(p_.lower[j], 0.0) : p_.lower[j];
  }
  double highest(size_t j) const {
    return p_.l1[j] > 0 && w_[j] <= 0 ? min(p_.upper[j], 0.0) : p_.upper[j];
  }

  void find_support() {
    size_ = entries_ = 0;
    for (size_t j = 0; j < p_.count; ++j) {
      if (curvatures_[j] > 0 && lowest(j) < w_[j] && w_[j] < highest(j))
        support_[size_++] = j, entries_ += p_.columns[j].n;
    }
  }

  double cost_of_solving() const {
    if (size_ > p_.largest_support) return kInfinity<double>;
    const double n = double(size_);
    return n * double(entries_) / 2 * kEntry / kGramSpeedUp + n * n * n / 6 * kFactorEntry;
  }

  // u = Σ stepₐ · column(listₐ).
  [[gnu::noinline]] void scores_of(const size_t* list, size_t n, const double* step,
                                   double* u) const {
    each(p_.rows, [=](size_t i) DOWNSLOPE_LAMBDA { u[i] = 0; });
    for (size_t at = 0; at < n; ++at) {
      if (step[at] == 0) continue;
      column(list[at]).each_entry([=, factor = step[at]](size_t i, double x)
                                      DOWNSLOPE_LAMBDA { u[i] += factor * x; });
    }
  }

  // Moves the support to `target_`, if that lowers the objective.
  [[gnu::noinline]] void try_target() {
    double rise = 0, mean = 0;
    for (size_t at = 0; at < size_; ++at) {
      const size_t j = support_[at];
      const double old = w_[j], now = target_[at];
      step_[at] = now - old;
      rise += p_.l1[j] * (abs(now) - abs(old)) + p_.l2[j] * step_[at] * (now + old) / 2;
      mean += means_[j] * step_[at];
    }
    double *const u = p_.row_scratch, *const r = residual_;
    const double* const h = p_.curvatures;
    scores_of(support_, size_, step_, u);
    rise += sum(p_.rows, [=](size_t i) DOWNSLOPE_LAMBDA {
      return (u[i] - mean) * (r[i] + h[i] * (u[i] - mean) / 2);
    });
    cycles_ += double(entries_) * kEntry + 3 * double(p_.rows) * kDenseEntry;
    if (!(rise < 0)) return;
    each(p_.rows, [=](size_t i) DOWNSLOPE_LAMBDA { r[i] += h[i] * u[i]; });
    residual_sum_ += mean * mass_;
    for (size_t at = 0; at < size_; ++at) w_[support_[at]] = target_[at];
  }

  // The target is the affine combination of the iterates whose combined change is least.
  void sweep_and_extrapolate(double goal) {
    constexpr size_t kDepth = kExtrapolationDepth;
    const auto iterate = [&](size_t k) { return iterates_ + k * size_; };
    for (size_t k = 0; k <= kDepth; ++k) {
      if (k > 0 && sweep(support_, size_) <= goal) return;
      for (size_t at = 0; at < size_; ++at) iterate(k)[at] = w_[support_[at]];
    }
    for (size_t at = 0; at < size_; ++at)
      step_[at] = curvatures_[support_[at]] + p_.l2[support_[at]];
    const auto product = [&](size_t k, size_t l) {
      const double *const a = iterate(k), *const b = iterate(l), *const metric = step_;
      return sum(size_, [=, n = size_](size_t i) DOWNSLOPE_LAMBDA {
        return metric[i] * (a[n + i] - a[i]) * (b[n + i] - b[i]);
      });
    };
    double memory[kDepth * kFactorPadding], shares[kDepth], total = 0;
    static_assert(kDepth < kFactorPadding);
    const Cholesky gram(memory, kDepth);
    const double scale = 1 / product(0, 0);
    for (size_t k = 0; k < kDepth; ++k) {
      for (size_t l = k; l < kDepth; ++l) gram[k][l] = product(k, l) * scale;
      shares[k] = 1;
    }
    gram.factorize();
    gram.solve(shares);
    for (const double share : shares) total += share;
    for (size_t at = 0; at < size_; ++at) {
      const size_t j = support_[at];
      double value = 0;
      for (size_t k = 0; k < kDepth; ++k) value += shares[k] * (iterate(k + 1)[at] - w_[j]);
      target_[at] = clamp(w_[j] + value / total, lowest(j), highest(j));
    }
    try_target();
  }

  // Fills the upper triangle with the support's Hessian, scaled by `units` on both sides.
  [[gnu::noinline]] void measure_hessian(const Cholesky& hessian, const double* units) const {
    double *const weighted = p_.row_scratch, products[kTileRows * kGramBlock];
    each(kGramBlock * p_.rows, [=](size_t i) DOWNSLOPE_LAMBDA { weighted[i] = 0; });
    for (size_t first = 0; first < size_; first += kGramBlock) {
      const size_t width = min(kGramBlock, size_ - first);
      const auto scatter = [&](double factor) {
        for (size_t k = 0; k < width; ++k) {
          column(support_[first + k])
              .each_entry([=, n = p_.rows, h = p_.curvatures](size_t i, double x) DOWNSLOPE_LAMBDA {
                weighted[Entries::kDense ? k * n + i : i * width + k] = factor * h[i] * x;
              });
        }
      };
      scatter(1);
      for (size_t at = first; at < size_; at += kTileRows) {
        const size_t count = min(kTileRows, size_ - at);
        Entries others[kTileRows];
        for (size_t r = 0; r < count; ++r) others[r] = column(support_[at + r]);
        for (size_t i = 0; i < count * width; ++i) products[i] = 0;
        add_scores(others, count, weighted, width, products);
        for (size_t a = first; a < first + width; ++a) {
          for (size_t b = max(at, a + 1); b < at + count; ++b) {
            const double centring = mass_ * means_[support_[a]] * means_[support_[b]];
            hessian[a][b] =
                (products[(b - at) * width + a - first] - centring) * units[a] * units[b];
          }
        }
      }
      if constexpr (!Entries::kDense) scatter(0);
    }
    for (size_t a = 0; a < size_; ++a) hessian[a][a] = 1;
  }

  // Newton's step on the support. A coefficient that reaches zero or a bound on the way stays
  // there, and the step goes on without it (Osborne, Presnell and Turlach, 2000).
  void solve_on_support() {
    double *const units = iterates_, *const descent = units + size_;
    for (size_t at = 0; at < size_; ++at) {
      const size_t j = support_[at];
      units[at] = 1 / sqrt(curvatures_[j] + p_.l2[j]), target_[at] = w_[j];
      descent[at] = -units[at] * (slope(j) + p_.l2[j] * w_[j] + copysign(p_.l1[j], w_[j]));
    }
    const Cholesky hessian(p_.factor, size_);
    measure_hessian(hessian, units);
    hessian.factorize();
    cycles_ += cost_of_solving();
    for (size_t round = 0; round < size_; ++round) {
      copy(descent, size_, step_);
      hessian.solve(step_);
      double length = 1;
      size_t blocking = size_;
      const auto edge = [&](size_t at) {
        return step_[at] < 0 ? lowest(support_[at]) : highest(support_[at]);
      };
      for (size_t at = 0; at < size_; ++at) {
        step_[at] *= units[at];
        const double room = (edge(at) - target_[at]) / step_[at];
        if (step_[at] != 0 && room < length) length = max(room, 0.0), blocking = at;
      }
      for (size_t at = 0; at < size_; ++at) {
        target_[at] =
            clamp(target_[at] + length * step_[at], lowest(support_[at]), highest(support_[at]));
        descent[at] *= 1 - length;
      }
      if (blocking == size_) break;
      target_[blocking] = edge(blocking), descent[blocking] = 0;
      hessian.remove(blocking);
    }
    try_target();
  }

  const Quadratic p_;
  double *w_, *residual_;  // slopes + curvatures · (the change in the scores by w alone).
  size_t *all_, *support_;
  double *start_, *means_, *curvatures_;                   // For each column.
  double *target_, *step_, *iterates_;                     // For each member of the support.
  size_t size_ = 0, entries_ = 0;                          // Of the support.
  double mass_ = 0, inverse_mass_ = 0, residual_sum_ = 0;  // All are 0 without an intercept.
  double cycles_ = 0;
};

}  // namespace

CoordinateProgress descend_coordinates(const Quadratic& problem) {
  const auto with = [&]<class T>(T) {
    return problem.is_sparse ? Descent<T, std::int32_t>(problem).run()
                             : Descent<T, void>(problem).run();
  };
  return problem.is_double ? with(0.0) : with(0.0f);
}

}  // namespace downslope::DOWNSLOPE_ISA
