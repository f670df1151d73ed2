// Mehrotra's predictor-corrector method (1992) for piecewise linear losses, as in Portnoy and
// Koenker (1997) for quantiles, and Ferris and Munson (2002) for the hinge.
//
// The objective is an L2 penalty plus a sum of kinks: each is the largest a·r over an interval of
// slopes a, for a residual r that is linear in the model. A row has one or two kinks, and an L1
// penalty gives each coefficient one. The residual is u - v and the slope is lower + width·s, with
// t = 1 - s. All four stay positive, while u·t and v·s fall to zero together.
#include "linear/cholesky.h"
#include "linear/duals.h"
#include "linear/solvers.h"

namespace downslope::DOWNSLOPE_ISA {
namespace {

constexpr double kToBoundary = 0.995;  // A step goes this share of the way to it.
// Of the normal equations, whose diagonal is 1. The last is one at which only NaN can be to blame.
constexpr double kFirstShift = 1e-15, kShiftGrowth = 100, kLastShift = 1e3;

// The inverse of the longest step that keeps each pair of variables positive.
struct Limits {
  double primal, dual;
};
DOWNSLOPE_INLINE Limits operator+(Limits a, Limits b) {
  return {max(a.primal, b.primal), max(a.dual, b.dual)};
}

// Arrays with an entry for each kink.
struct Kinks {
  double *lower, *width, *s, *t, *u, *v;
  double* compliance;           // How far s moves for a change in the residual.
  double *aim_u, *aim_v;        // What a step aims to make u·t and v·s, over t and over s.
  double *change, *share_step;  // Of the residual and of s. The first also holds factors for rows.

  DOWNSLOPE_INLINE double slope(size_t i) const { return lower[i] + width[i] * s[i]; }
  DOWNSLOPE_INLINE double pull(size_t i) const { return u[i] - v[i] - aim_u[i] + aim_v[i]; }
  DOWNSLOPE_INLINE double step_u(size_t i) const {
    return aim_u[i] + u[i] * (share_step[i] / t[i] - 1);
  }
  DOWNSLOPE_INLINE double step_v(size_t i) const {
    return aim_v[i] - v[i] * (share_step[i] / s[i] + 1);
  }
};

class Interior final : public InteriorPoint {
 public:
  Interior(const DataTerm& data, const Features& features, const double* l1, double* model,
           double scale)
      : data_(data),
        f_(features),
        model_(model),
        rows_(data.rows),
        columns_(data.x.columns),
        side_(columns_ + 1),
        scale_(scale) {
    bool has_l1 = false;
    for (size_t j = 0; j < columns_; ++j) has_l1 |= l1[j] > 0, is_linear_ &= f_.l2[j] == 0;
    each_dual(0, [&](Parabolic dual) { per_row_ = dual.width > 0 ? 2 : 1; });
    of_rows_ = per_row_ * rows_, count_ = of_rows_ + (has_l1 ? columns_ : 0);
    memory_.resize(sizeof(Kinks) / sizeof(double*) * count_);
    double* next = memory_.data();
    const auto take = [&] { return (next += count_) - count_; };
    k_ = {take(), take(), take(), take(), take(), take(), take(), take(), take(), take(), take()};
    workers_ = workers_for(count_ * 4);
    pass_workers_ = int(clamp<size_t>(data.x.stored / (8 * side_), 1,
                                      workers_for((data.x.stored + 8 * rows_) / 8)));
    scratch_.resize(pass_workers_ * (scores_room(data) + side_));
    step_.resize(side_), units_.resize(columns_), factors_.resize(2 * side_);
    matrices_.resize(2 * side_ * side_);
    start(l1);
  }

  InteriorProgress advance() override {
    const Kinks k = k_;
    each_kink([=](size_t i) DOWNSLOPE_LAMBDA {
      k.compliance[i] = k.s[i] * k.t[i] / (k.u[i] * k.s[i] + k.v[i] * k.t[i]);
      k.aim_u[i] = k.aim_v[i] = 0;
    });
    factorize();
    const double before = complementarity({0, 0}), ratio = complementarity(find_step(1)) / before;
    each_kink([=, aim = before / total_width_ / 2 * ratio * ratio * ratio](size_t i)
                  DOWNSLOPE_LAMBDA {
                    const double du = k.step_u(i), dv = k.step_v(i);
                    k.aim_u[i] = (aim + du * k.share_step[i]) / k.t[i];
                    k.aim_v[i] = (aim - dv * k.share_step[i]) / k.s[i];
                  });
    const auto [primal, dual] = find_step(kToBoundary);
    if (!(primal > 0 && dual > 0 && all_finite(step_.data(), side_))) return progress();
    each_kink([=, primal = primal, dual = dual](size_t i) DOWNSLOPE_LAMBDA {
      const double du = k.step_u(i), dv = k.step_v(i);
      k.u[i] += primal * du, k.v[i] += primal * dv;
      k.s[i] += dual * k.share_step[i], k.t[i] -= dual * k.share_step[i];
    });
    for (size_t j = 0; j < side_; ++j) model_[j] += primal * step_[j];
    return progress();
  }

  double finish(double* duals) override {
    const Kinks k = k_;
    each_kink([=](size_t i) DOWNSLOPE_LAMBDA { k.change[i] = k.slope(i); });
    double* const residual = step_.data();
    gradient(residual);
    double squares = 0;
    for (size_t i = 0; i < rows_; ++i) {
      duals[i] = data_.weights[i] > 0 ? k.change[i] / data_.weights[i] : 0;
      each_dual(i, [&](Parabolic dual) { duals[i] = clamp(duals[i], dual.lower, dual.upper); });
      squares += duals[i] * k.change[i];
    }
    const Buffer<double> solution(side_);
    copy(residual, side_, solution.data());
    solve(1, solution.data());
    for (size_t j = 0, i = of_rows_; i < count_; ++j, ++i) {
      if (k.width[i] == 0 || abs(k.u[i] - k.v[i]) >= scale_ * min(k.s[i], k.t[i])) continue;
      model_[columns_] += f_.means[j] * model_[j], model_[j] = 0;
    }
    const double explained = sum(side_, [&](size_t j) { return residual[j] * solution[j]; });
    return explained > 0 ? explained * first_weight_ / squares : explained;
  }

 private:
  template <class Body>
  void each_dual(size_t i, Body body) const {
    visit_loss(data_, [&]<class Loss>(Loss loss) {
      if constexpr (HasEnvelope<Loss>) body(dual_of(loss, i < rows_ ? data_.y[i] : 0));
    });
  }

  template <class Body>
  void each_kink(Body body) const {
    parallel_each(count_, workers_, body);
  }

  template <class Term>
  double total(Term term) const {
    return parallel_total(count_, workers_, [&](size_t begin, size_t end) {
      return sum(end - begin, [=](size_t i) DOWNSLOPE_LAMBDA { return term(begin + i); });
    });
  }

  void pass(PassKind kind, const double* model, double* sums, double* by_row) const {
    row_pass(data_, {kind,
                     {nullptr, rows_},
                     model,
                     sums,
                     by_row,
                     nullptr,
                     0,
                     nullptr,
                     pass_workers_,
                     scratch_.data()});
  }

  // Writes to `change` what a model adds to each residual.
  void multiply(const double* model) const {
    pass(PassKind::scores, model, nullptr, k_.change);
    if (per_row_ == 2) copy(k_.change, rows_, k_.change + rows_);
    for (size_t j = 0; of_rows_ + j < count_; ++j) k_.change[of_rows_ + j] = units_[j] * model[j];
  }

  // Adds the second kink of each row to the first.
  void join_rows(double* values) const {
    if (per_row_ == 2)
      each(rows_, [=, n = rows_](size_t i) DOWNSLOPE_LAMBDA { values[i] += values[n + i]; });
  }

  // In the coefficients of the centred features, if the kinks had the slopes in `change`.
  void gradient(double* out) const {
    join_rows(k_.change), clear(out, side_);
    pass(PassKind::transpose, nullptr, out, k_.change);
    for (size_t j = 0; j < columns_; ++j) {
      out[j] += f_.l2[j] * model_[j] - (f_.centre.means ? f_.centre.means[j] * out[columns_] : 0);
      if (of_rows_ < count_) out[j] += units_[j] * k_.change[of_rows_ + j];
    }
    if (!f_.fit_intercept) out[columns_] = 0;
  }

  // On the central path, but for the balance of the slopes.
  void start(const double* l1) {
    const Kinks k = k_;
    for (size_t j = 0; j < columns_; ++j) units_[j] = f_.spread[j] > 0 ? sqrt(f_.spread[j]) : 1;
    multiply(model_);
    for (size_t i = 0; i < rows_; ++i) {
      each_dual(i, [&](Parabolic dual) {
        const double weight = data_.weights[i];
        const double r = k.change[i] + (data_.offsets ? data_.offsets[i] : 0) - dual.y;
        const auto set = [&](size_t at, double residual, double lower, double upper) {
          k.change[at] = weight > 0 ? residual : 0;
          k.lower[at] = weight * lower, k.width[at] = weight * (upper - lower);
        };
        if (per_row_ == 1) return set(i, r, dual.lower, dual.upper);
        set(i, r - dual.width, 0, dual.upper), set(rows_ + i, r + dual.width, dual.lower, 0);
      });
    }
    for (size_t j = 0, i = of_rows_; i < count_; ++j, ++i) {
      // The rows' slopes can balance no more than 1, so a larger penalty changes nothing.
      k.lower[i] = -min(l1[j] / units_[j], 2.0), k.width[i] = -2 * k.lower[i];
    }
    each_kink([=, aim = scale_](size_t i) DOWNSLOPE_LAMBDA {
      const double r = k.change[i], half = abs(r) / 2;
      const double less = aim + aim * aim / (sqrt(half * half + aim * aim) + half);
      k.u[i] = less + max(r, 0.0), k.v[i] = less + max(-r, 0.0);
      k.t[i] = aim / k.u[i], k.s[i] = aim / k.v[i], k.share_step[i] = 0;
    });
    total_width_ = total([=](size_t i) DOWNSLOPE_LAMBDA { return k.width[i]; });
  }

  Cholesky factor(size_t which) const {
    return {matrices_.data() + which * side_ * side_, side_, side_};
  }

  // The first factor is kept too, since its rows have nearly equal weights.
  void factorize() {
    const Kinks k = k_;
    const Cholesky cholesky = factor(0);
    each_kink([=](size_t i) DOWNSLOPE_LAMBDA {
      k.change[i] = k.width[i] > 0 ? k.width[i] * k.compliance[i] : 0;
    });
    join_rows(k.change);
    for (; shift_ <= kLastShift; shift_ *= kShiftGrowth) {
      cross_products({data_.x,
                      {nullptr, rows_},
                      k.change,
                      f_.centre,
                      nullptr,
                      nullptr,
                      0,
                      false,
                      1,
                      cholesky[0]});
      const double weight = cholesky[columns_][columns_];
      for (size_t j = 0; j < columns_; ++j) {
        if (f_.spread[j] == 0) cholesky[j][j] = 0;  // What centring has left is rounding error.
        cholesky[j][j] += f_.l2[j];
        if (of_rows_ < count_) cholesky[j][j] += k.change[of_rows_ + j] * units_[j] * units_[j];
      }
      if (!f_.fit_intercept) cholesky[columns_][columns_] = 0;
      cholesky.equilibrate(factors_.data());
      if (!cholesky.factorize(shift_)) continue;
      if (first_weight_ > 0) return;
      first_weight_ = weight;
      copy(cholesky[0], side_ * side_, factor(1)[0]);
      return copy(factors_.data(), side_, factors_.data() + side_);
    }
  }

  void solve(size_t which, double* b) const {
    const auto scale = [=, by = factors_.data() + which * side_](size_t j) { b[j] *= by[j]; };
    each(side_, scale), factor(which).solve(b), each(side_, scale);
  }

  // Newton's step towards the aims. Returns its lengths.
  Limits find_step(double to_boundary) const {
    const Kinks k = k_;
    double* const step = step_.data();
    each_kink([=](size_t i) DOWNSLOPE_LAMBDA {
      k.change[i] = k.slope(i) + k.width[i] * k.compliance[i] * k.pull(i);
    });
    gradient(step), solve(0, step);
    for (size_t j = 0; j < side_; ++j) step[j] = -step[j];
    for (size_t j = 0; f_.centre.means && j < columns_; ++j)
      step[columns_] -= f_.centre.means[j] * step[j];
    multiply(step);
    const Limits limits = parallel_total(count_, workers_, [=](size_t begin, size_t end) {
      const auto over = [=](auto term) DOWNSLOPE_LAMBDA {
        return largest<double>(end - begin,
                               [=](size_t i) DOWNSLOPE_LAMBDA { return term(begin + i); });
      };
      each(end - begin, [=](size_t at) DOWNSLOPE_LAMBDA {
        const size_t i = begin + at;
        const double step_of_s = k.compliance[i] * (k.change[i] + k.pull(i));
        k.share_step[i] = k.width[i] > 0 ? step_of_s : 0;
      });
      return Limits{over([=](size_t i) DOWNSLOPE_LAMBDA {
                      const double limit = max(-k.step_u(i) / k.u[i], -k.step_v(i) / k.v[i]);
                      return k.width[i] > 0 ? limit : 0;
                    }),
                    over([=](size_t i) DOWNSLOPE_LAMBDA {
                      return abs(k.share_step[i]) / (k.share_step[i] > 0 ? k.t[i] : k.s[i]);
                    })};
    });
    const double primal = to_boundary / max(limits.primal, to_boundary);
    const double dual = to_boundary / max(limits.dual, to_boundary);
    // An L2 penalty ties the model to the slopes.
    return is_linear_ ? Limits{primal, dual} : Limits{min(primal, dual), min(primal, dual)};
  }

  // Σ width·(u·t + v·s), after steps of these lengths.
  double complementarity(Limits lengths) const {
    return total([k = k_, primal = lengths.primal, dual = lengths.dual](size_t i) DOWNSLOPE_LAMBDA {
      const double move = dual * k.share_step[i];
      const double products = (k.u[i] + primal * k.step_u(i)) * (k.t[i] - move) +
                              (k.v[i] + primal * k.step_v(i)) * (k.s[i] + move);
      return k.width[i] > 0 ? k.width[i] * products : 0;
    });
  }

  InteriorProgress progress() const {
    const Kinks k = k_;
    const double kinks = total([=](size_t i) DOWNSLOPE_LAMBDA {
      const double r = k.u[i] - k.v[i];
      return k.width[i] > 0 ? k.lower[i] * r + k.width[i] * max(r, 0.0) : 0;
    });
    const double penalty =
        sum(columns_, [&](size_t j) { return f_.l2[j] * model_[j] * model_[j]; });
    return {kinks + penalty / 2, complementarity({0, 0})};
  }

  const DataTerm data_;
  const Features f_;
  double* const model_;
  const size_t rows_, columns_, side_;
  const double scale_;
  size_t per_row_ = 1, of_rows_, count_;  // Kinks.
  bool is_linear_ = true;
  int workers_, pass_workers_;
  double total_width_ = 0, first_weight_ = 0, shift_ = kFirstShift;
  Kinks k_;
  Buffer<double> memory_, scratch_, step_, units_, factors_, matrices_;
};

}  // namespace

InteriorPoint* make_interior_point(const DataTerm& data, const Features& features, const double* l1,
                                   double* model, double scale) {
  return new Interior(data, features, l1, model, scale);
}

}  // namespace downslope::DOWNSLOPE_ISA
