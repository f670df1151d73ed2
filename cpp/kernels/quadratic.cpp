// The dual active-set method of Goldfarb and Idnani (1983), with a bound on each multiplier.
//
// It starts at the unconstrained minimum. Each round takes the most violated row and moves that
// row's multiplier until the row holds, while the active rows stay satisfied. A multiplier that
// reaches zero or its cap on the way stays there, and its row leaves the active set. The caps turn
// the constraints into an ℓ₁ penalty without any slack variables.
#include "kernels/quadratic_api.h"
#include "kernels/reduce.h"

namespace downslope::DOWNSLOPE_ISA {
namespace {

// A row is spanned by the active ones if the sine of its angle to them is below kDependent, which
// is the rounding of the rotations. Below kNearlyDependent, its tolerance applies.
constexpr double kDependent = 1e-13, kNearlyDependent = 1e-6;
// A violation this small beside the terms of aᵀd is rounding.
constexpr double kRounding = 8 * kEpsilon<double>;
// The unconstrained minimum may be far away, so d loses digits on its way back. Each pass of
// iterative refinement restores them, and may uncover further violated rows.
constexpr int kRefinements = 3;
// Each row enters about once. Many more rounds than rows mean that rounding makes them cycle.
constexpr size_t kRoundsPerRow = 20;

double dot(const double* x, const double* y, size_t n) {
  return sum(n, [=](size_t i) DOWNSLOPE_LAMBDA { return x[i] * y[i]; });
}

void add_multiple(double factor, const double* x, size_t n, double* to) {
  each(n, [=](size_t i) DOWNSLOPE_LAMBDA { to[i] = mul_add(factor, x[i], to[i]); });
}

void set_zero(double* x, size_t n) {
  each(n, [=](size_t i) DOWNSLOPE_LAMBDA { x[i] = 0; });
}

// The Givens rotation that takes (a, b) to (length, 0).
struct Rotation {
  double length, cosine, sine;

  Rotation(double a, double b) : length(__builtin_hypot(a, b)) {
    cosine = length > 0 ? a / length : 1;
    sine = length > 0 ? b / length : 0;
  }
  void apply(double* x, double* y, size_t n) const {
    each(n, [=, c = cosine, s = sine](size_t i) DOWNSLOPE_LAMBDA {
      const double first = x[i], second = y[i];
      x[i] = c * first + s * second;
      y[i] = c * second - s * first;
    });
  }
};

// A row on its way into the active set, or in it: aᵀd = target, with its multiplier in a range.
struct Constraint {
  size_t row;
  double target, least, most;
};

class Solver {
 public:
  Solver(const QuadraticProgram& program, double* step, double* multipliers, double* scratch,
         size_t* indices)
      : p_(program), n_(program.n), rows_(program.m + n_), d_(step), lambda_(multipliers) {
    const auto take = [&](size_t count) { return (scratch += count) - count; };
    basis_ = take(n_ * n_), triangle_ = take(n_ * n_), lengths_ = take(rows_);
    u_ = take(n_), r_ = take(n_), residual_ = take(n_);
    targets_ = take(n_), least_ = take(n_), most_ = take(n_);
    active_ = indices, is_settled_ = indices + n_;
  }

  bool solve() {
    if (!invert_cholesky_factor()) return false;
    start();
    size_t rounds = kRoundsPerRow * rows_;
    for (int pass = 0; pass < kRefinements; ++pass) {
      const size_t before = rounds;
      for (Constraint entering; find_violated(entering);) {
        if (rounds-- == 0 || !add(entering)) return false;
      }
      if (pass > 0 && rounds == before) break;
      refine();
    }
    return all_finite(d_, n_) && all_finite(lambda_, rows_);
  }

 private:
  double* basis(size_t k) const { return basis_ + k * n_; }
  double* triangle(size_t k) const { return triangle_ + k * n_; }
  const double* normal(size_t row) const { return p_.jacobian + row * n_; }
  double row_times(size_t row, const double* x) const {
    return row < p_.m ? dot(normal(row), x, n_) : x[row - p_.m];
  }

  // The basis starts as L⁻¹, where B = L·Lᵀ. Its rows stay orthonormal in the metric B.
  bool invert_cholesky_factor() {
    for (size_t i = 0; i < n_; ++i) {
      double *const factor = triangle(i), *const inverse = basis(i);
      set_zero(inverse, n_);
      inverse[i] = 1;
      for (size_t j = 0; j < i; ++j) {
        factor[j] = (p_.hessian[i * n_ + j] - dot(factor, triangle(j), j)) / triangle(j)[j];
        add_multiple(-factor[j], basis(j), j + 1, inverse);
      }
      const double diagonal = p_.hessian[i * n_ + i], pivot = diagonal - dot(factor, factor, i);
      if (!(pivot > kEpsilon<double> * diagonal && is_finite(pivot))) return false;
      const double root = factor[i] = sqrt(pivot);
      each(i + 1, [=](size_t j) DOWNSLOPE_LAMBDA { inverse[j] /= root; });
    }
    return true;
  }

  void start() {
    set_zero(d_, n_);
    set_zero(lambda_, rows_);
    for (size_t k = 0; k < n_; ++k) add_multiple(-dot(basis(k), p_.gradient, n_), basis(k), n_, d_);
    // Violations are compared in the metric of B's diagonal, so that units do not matter.
    double* const weights = lengths_ + p_.m;
    for (size_t j = 0; j < n_; ++j) weights[j] = 1 / sqrt(p_.hessian[j * n_ + j]);
    for (size_t row = 0; row < p_.m; ++row) {
      const double* const a = normal(row);
      lengths_[row] = sum(n_, [=](size_t j) DOWNSLOPE_LAMBDA { return abs(a[j]) * weights[j]; });
    }
    for (size_t row = 0; row < rows_; ++row) is_settled_[row] = false;
  }

  bool find_violated(Constraint& found) const {
    double worst = 0;
    for (size_t row = 0; row < rows_; ++row) {
      if (is_settled_[row]) continue;
      const double value = row_times(row, d_), lambda = lambda_[row], cap = p_.caps[row];
      const double lower = p_.lower[row], upper = p_.upper[row];
      // A multiplier at its cap needs its row to stay beyond that limit.
      const bool is_upper = lambda == 0 ? value > upper : lambda > 0;
      const double target = is_upper ? upper : lower,
                   beyond = (value - target) * (is_upper ? 1 : -1);
      const double violation = abs(lambda) < cap ? (lambda == 0 ? beyond : abs(beyond)) : -beyond;
      if (!(violation > worst * lengths_[row]) || violation <= rounding(row)) continue;
      worst = lengths_[row] > 0 ? violation / lengths_[row] : kInfinity<double>;
      const bool is_equality = lower == upper;
      found = {row, target, is_upper && !is_equality ? 0 : -cap, is_upper || is_equality ? cap : 0};
      if (lengths_[row] == 0) break;
    }
    return worst > 0;
  }

  double rounding(size_t row) const {
    if (row >= p_.m) return kRounding * abs(d_[row - p_.m]);
    const double *const a = normal(row), *const d = d_;
    return kRounding * sum(n_, [=](size_t j) DOWNSLOPE_LAMBDA { return abs(a[j] * d[j]); });
  }

  // Moves this row's multiplier until the row is active, or the multiplier is at an end of its
  // range. False if hard constraints contradict each other.
  bool add(const Constraint& entering) {
    const size_t row = entering.row;
    const double sign = row_times(row, d_) > entering.target ? 1 : -1;
    const double end = sign > 0 ? entering.most : entering.least;
    for (bool is_first = true;; is_first = false) {
      for (size_t k = 0; k < n_; ++k) u_[k] = row_times(row, basis(k));
      const double outside = dot(u_ + count_, u_ + count_, n_ - count_), whole = dot(u_, u_, n_);
      const double violation = max(sign * (row_times(row, d_) - entering.target), 0.0);
      const bool is_nearly_dependent = outside <= kNearlyDependent * kNearlyDependent * whole;
      if (is_first && is_nearly_dependent && violation <= p_.tolerances[row]) {
        is_settled_[row] = true;
        return true;
      }
      const bool is_dependent = outside <= kDependent * kDependent * whole;
      const double to_hold = is_dependent ? kInfinity<double> : violation / outside;
      double t = min(to_hold, abs(end - lambda_[row]));
      solve_triangle(u_, r_);
      size_t leaving = count_;
      for (size_t k = 0; k < count_; ++k) {
        const double rate = -sign * r_[k], limit = rate > 0 ? most_[k] : least_[k];
        const double room = max((limit - lambda_[active_[k]]) / rate, 0.0);
        if (rate != 0 && room < t) t = room, leaving = k;
      }
      if (!is_finite(t)) return false;

      for (size_t k = count_; k < n_ && !is_dependent; ++k) {
        add_multiple(-sign * t * u_[k], basis(k), n_, d_);
      }
      for (size_t k = 0; k < count_; ++k) lambda_[active_[k]] -= sign * t * r_[k];
      lambda_[row] += sign * t;
      if (leaving < count_) {
        lambda_[active_[leaving]] = sign * r_[leaving] < 0 ? most_[leaving] : least_[leaving];
        deactivate(leaving);
      } else if (t == to_hold) {
        activate(entering);
        return true;
      } else {
        lambda_[row] = end;
        return true;
      }
    }
  }

  // The basis times the active normals is an upper triangle R above zeros. This solves R·x = b.
  void solve_triangle(const double* b, double* x) const {
    for (size_t k = count_; k-- > 0;) {
      x[k] = (b[k] - dot(triangle(k) + k + 1, x + k + 1, count_ - k - 1)) / triangle(k)[k];
    }
  }

  void activate(const Constraint& entering) {
    for (size_t k = n_ - 1; k > count_; --k) {
      if (u_[k] == 0) continue;
      const Rotation rotation(u_[k - 1], u_[k]);
      rotation.apply(basis(k - 1), basis(k), n_);
      u_[k - 1] = rotation.length;
    }
    for (size_t k = 0; k <= count_; ++k) triangle(k)[count_] = u_[k];
    active_[count_] = entering.row, targets_[count_] = entering.target;
    least_[count_] = entering.least, most_[count_] = entering.most;
    is_settled_[entering.row] = true;
    ++count_;
  }

  void deactivate(size_t at) {
    --count_;
    for (size_t k = at; k < count_; ++k) {
      active_[k] = active_[k + 1], targets_[k] = targets_[k + 1];
      least_[k] = least_[k + 1], most_[k] = most_[k + 1];
      for (size_t i = 0; i <= k + 1; ++i) triangle(i)[k] = triangle(i)[k + 1];
    }
    for (size_t k = at; k < count_; ++k) {
      const Rotation rotation(triangle(k)[k], triangle(k + 1)[k]);
      rotation.apply(triangle(k) + k, triangle(k + 1) + k, count_ - k);
      rotation.apply(basis(k), basis(k + 1), n_);
    }
    // A row that was passed over as dependent may not be so any more.
    for (size_t row = 0; row < rows_; ++row) is_settled_[row] = false;
    for (size_t k = 0; k < count_; ++k) is_settled_[active_[k]] = true;
  }

  // One Newton step on the optimality conditions of the active set.
  void refine() {
    for (size_t j = 0; j < n_; ++j) {
      residual_[j] = dot(p_.hessian + j * n_, d_, n_) + p_.gradient[j] + lambda_[p_.m + j];
    }
    for (size_t row = 0; row < p_.m; ++row) {
      if (lambda_[row] != 0) add_multiple(lambda_[row], normal(row), n_, residual_);
    }
    for (size_t k = 0; k < n_; ++k) u_[k] = dot(basis(k), residual_, n_);
    for (size_t k = count_; k < n_; ++k) add_multiple(-u_[k], basis(k), n_, d_);
    for (size_t k = 0; k < count_; ++k) r_[k] = targets_[k] - row_times(active_[k], d_);
    for (size_t k = 0; k < count_; ++k) {
      const double move = r_[k] / triangle(k)[k];
      add_multiple(-move, triangle(k) + k + 1, count_ - k - 1, r_ + k + 1);
      add_multiple(move, basis(k), n_, d_);
      u_[k] += move;
    }
    solve_triangle(u_, r_);
    for (size_t k = 0; k < count_; ++k) {
      lambda_[active_[k]] = clamp(lambda_[active_[k]] - r_[k], least_[k], most_[k]);
      if (active_[k] >= p_.m) d_[active_[k] - p_.m] = targets_[k];
    }
  }

  const QuadraticProgram& p_;
  const size_t n_, rows_;
  double *const d_, *const lambda_;
  double *basis_, *triangle_, *lengths_, *u_, *r_, *residual_;
  size_t count_ = 0;  // Of the active rows, which the next four arrays describe.
  size_t* active_;
  double *targets_, *least_, *most_;
  size_t* is_settled_;  // By row: it is active, or was passed over as dependent.
};

bool solve(const QuadraticProgram& program, double* step, double* multipliers, double* scratch,
           size_t* indices) {
  return Solver(program, step, multipliers, scratch, indices).solve();
}

// Procedure 18.2 of Nocedal and Wright. Powell's damping keeps at least kLeastCurvature of the
// model's curvature along each step, and so keeps the matrix positive definite.
void update_hessian(size_t n, size_t count, const double* steps, const double* changes,
                    double* hessian, double* scratch) {
  constexpr double kLeastCurvature = 0.2;
  double *const image = scratch, *const damped = scratch + n;
  for (size_t k = 0; k < count; ++k) {
    const double *const s = steps + k * n, *const y = changes + k * n;
    for (size_t i = 0; i < n; ++i) image[i] = dot(hessian + i * n, s, n);
    const double modelled = dot(s, image, n), measured = dot(s, y, n);
    if (!(modelled > 0 && is_finite(modelled) && is_finite(measured))) continue;
    const double curvature = max(measured, kLeastCurvature * modelled);
    const double share = curvature == measured ? 1 : (modelled - curvature) / (modelled - measured);
    each(n,
         [=, gained = 1 / sqrt(curvature), lost = 1 / sqrt(modelled)](size_t i) DOWNSLOPE_LAMBDA {
           damped[i] = (share * y[i] + (1 - share) * image[i]) * gained;
           image[i] *= lost;
         });
    for (size_t i = 0; i < n; ++i) {
      each(n, [=, row = hessian + i * n, a = damped[i], b = image[i]](size_t j)
                  DOWNSLOPE_LAMBDA { row[j] += a * damped[j] - b * image[j]; });
    }
  }
}

}  // namespace

constinit const QuadraticKernels quadratic_kernels_table{solve, update_hessian};

}  // namespace downslope::DOWNSLOPE_ISA
