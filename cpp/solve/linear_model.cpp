#include "solve/linear_model.h"

#include "kernels/quadratic_api.h"
#include "kernels/triangular_api.h"

namespace downslope::solve {
namespace {

// A block of so many rows fills the second cache at about 1,000 variables.
constexpr size_t kBlockRows = 128;
// The quadratic program squares the condition number, and keeps a few digits at this damping.
constexpr double kLeastBoundedDamping = 1e-13;

}  // namespace

LinearModel::LinearModel(size_t n) : n_(n), lengths_(n), gradient_(n), work_(n) {}

bool LinearModel::measure(const Linearization& at) {
  at_ = at;
  const double* const slopes = at.slopes ? at.slopes : at.residuals;
  norm_ = at.roots ? norm(at.m, [&](size_t k) { return slopes[k] / at.roots[k]; })
                   : norm(at.m, entries(slopes));
  for (size_t j = 0; j < n_; ++j) {
    const double* const column = at.jacobian + j * at.m;
    lengths_[j] = at.roots ? norm(at.m, [&](size_t k) { return column[k] * at.roots[k]; })
                           : norm(at.m, entries(column));
    gradient_[j] = dot(at.m, column, slopes);
  }
  return std::isfinite(norm_ + norm(lengths_) + norm(gradient_));
}

void LinearModel::factorize(const Vector& units) {
  const size_t side = n_ + 1;
  if (norm_ == 0) norm_ = 1;
  units_ = units, factor_.assign(side * side, 0);
  for (size_t first = 0; first < at_.m; first += kBlockRows) {
    const size_t rows = std::min(kBlockRows, at_.m - first);
    block_.resize(std::max(block_.size(), side * rows));
    for (size_t j = 0; j < side; ++j) {
      const double* const from = first + (j < n_       ? at_.jacobian + j * at_.m
                                          : at_.slopes ? at_.slopes
                                                       : at_.residuals);
      double* const to = block_.data() + j * rows;
      const double unit = 1 / (j < n_ ? units[j] : norm_);
      for (size_t k = 0; k < rows; ++k) to[k] = from[k] * unit;
      for (size_t k = 0; at_.roots && k < rows; ++k) {
        to[k] = j < n_ ? to[k] * root(first + k) : to[k] / root(first + k);
      }
    }
    triangular_kernels().add_rows(side, factor_.data(), block_.data(), rows, 0);
  }
}

// The held entries of z go to the right side.
void LinearModel::reduce(double damping, const Vector& z) {
  const size_t count = free_.size(), side = count + 1;
  if (damping == 0 && count == n_) return void(reduced_ = factor_);
  reduced_.assign(side * side, 0);
  for (size_t j = 0; j < count; ++j) reduced_[j * side + j] = std::sqrt(damping);
  for (size_t first = 0; first < n_; first += kBlockRows) {
    const size_t rows = std::min(kBlockRows, n_ - first);
    block_.resize(std::max(block_.size(), side * rows));
    for (size_t k = 0; k < rows; ++k) {
      const double* const row = factor_.data() + (first + k) * (n_ + 1);
      for (size_t j = 0; j < count; ++j) block_[j * rows + k] = row[free_[j]];
      block_[count * rows + k] = row[n_] + (count < n_ ? dot(n_, row, z.data()) : 0);
    }
    const size_t zeros = std::lower_bound(free_.begin(), free_.end(), first) - free_.begin();
    triangular_kernels().add_rows(side, reduced_.data(), block_.data(), rows, zeros);
  }
}

// What the first such column has left in its row is added to the rows below.
bool LinearModel::drop_a_dependent_column() {
  const size_t side = free_.size() + 1;
  for (size_t j = 0; j + 1 < side; ++j) {
    const double least = at_.accuracy * lengths_[free_[j]] / units_[free_[j]];
    if (std::abs(reduced_[j * side + j]) > least) continue;
    block_.resize(std::max(block_.size(), side));
    std::copy_n(reduced_.begin() + j * side, side, block_.begin());
    triangular_kernels().add_rows(side, reduced_.data(), block_.data(), 1, j + 1);
    size_t kept = 0;
    for (size_t row = 0; row < side; ++row) {
      for (size_t column = 0; row != j && column < side; ++column) {
        if (column != j) reduced_[kept++] = reduced_[row * side + column];
      }
    }
    has_dropped_ |= lengths_[free_[j]] > 0;
    free_.erase(free_.begin() + j);
    return true;
  }
  return false;
}

void LinearModel::solve_triangular(double* b) const {
  const size_t count = free_.size();
  for (size_t j = count; j-- > 0;) {
    const double* const row = reduced_.data() + j * (count + 1);
    b[j] = (b[j] - dot(count - j - 1, row + j + 1, b + j + 1)) / row[j];
  }
}

void LinearModel::solve_transposed(double* b) const {
  const size_t count = free_.size();
  for (size_t j = 0; j < count; ++j) {
    const double* const row = reduced_.data() + j * (count + 1);
    const double known = b[j] /= row[j];
    for (size_t k = j + 1; k < count; ++k) b[k] -= known * row[k];
  }
}

void LinearModel::solve(double damping, const std::vector<char>& is_held, Vector& z) {
  free_.clear(), has_dropped_ = false;
  for (size_t j = 0; j < n_; ++j) {
    if (!is_held[j]) free_.push_back(j), z[j] = 0;
  }
  reduce(damping, z);
  while (damping == 0 && drop_a_dependent_column()) {
  }
  const size_t count = free_.size();
  for (size_t j = 0; j < count; ++j) work_[j] = -reduced_[j * (count + 1) + count];
  solve_triangular(work_.data());
  for (size_t j = 0; j < count; ++j) z[free_[j]] = work_[j];
}

// The quadratic program finds which limits hold, and the factorization then gives the step.
bool LinearModel::solve_within(double damping, const Vector& lower, const Vector& upper,
                               Vector& z) {
  damping = std::max(damping, kLeastBoundedDamping);
  Vector hessian(n_ * n_), slopes(n_), multipliers(n_), scratch(quadratic_scratch(n_, 0));
  for (size_t k = 0; k < n_; ++k) {
    const double* const row = factor_.data() + k * (n_ + 1);
    hessian[k * n_ + k] += damping;
    for (size_t i = k; i < n_; ++i) {
      slopes[i] += row[i] * row[n_];
      for (size_t j = k; j < n_; ++j) hessian[i * n_ + j] += row[i] * row[j];
    }
  }
  const Vector hard(n_, kInfinity), exact(n_);
  std::vector<size_t> indices(quadratic_indices(n_, 0));
  const QuadraticProgram program{
      n_,           0,           hessian.data(), slopes.data(), nullptr, lower.data(),
      upper.data(), hard.data(), exact.data()};
  if (!quadratic_kernels().solve(program, z.data(), multipliers.data(), scratch.data(),
                                 indices.data())) {
    return false;
  }
  std::vector<char> is_held(n_);
  for (size_t j = 0; j < n_; ++j) {
    is_held[j] = multipliers[j] != 0 || lower[j] == upper[j];
    z[j] = multipliers[j] > 0 ? upper[j] : lower[j];
  }
  solve(damping, is_held, z);
  for (size_t j = 0; j < n_; ++j) z[j] = std::min(std::max(z[j], lower[j]), upper[j]);
  return true;
}

double LinearModel::shrinking_rate(const Vector& z) {
  const double length = norm(z);
  for (size_t j = 0; j < free_.size(); ++j) work_[j] = z[free_[j]] / length;
  solve_transposed(work_.data());
  return dot(free_.size(), work_.data(), work_.data());
}

void LinearModel::solve_again(const double* residuals, Vector& z) {
  for (size_t j = 0; j < free_.size(); ++j) {
    const double* const column = at_.jacobian + free_[j] * at_.m;
    const double slope =
        at_.roots
            ? total(at_.m, [&](size_t k) { return column[k] * root(k) * root(k) * residuals[k]; })
            : dot(at_.m, column, residuals);
    work_[j] = -slope / units_[free_[j]] / norm_;
  }
  solve_transposed(work_.data());
  solve_triangular(work_.data());
  z.assign(n_, 0);
  for (size_t j = 0; j < free_.size(); ++j) z[free_[j]] = work_[j];
}

double LinearModel::predicted_gain(const Vector& z) const {
  return norm_ * norm_ * total(n_, [&](size_t k) {
           const double* const row = factor_.data() + k * (n_ + 1);
           const double image = dot(n_ - k, row + k, z.data() + k);
           return -image * (row[n_] + image / 2);
         });
}

void LinearModel::invert(double accuracy, double* inverse) {
  at_.accuracy = accuracy;
  Vector column(n_);
  solve(0, std::vector<char>(n_), column);
  if (free_.size() < n_) return void(std::fill_n(inverse, n_ * n_, kInfinity));
  for (size_t i = 0; i < n_; ++i) {
    column.assign(n_, 0), column[i] = 1;
    solve_transposed(column.data());
    solve_triangular(column.data());
    for (size_t j = 0; j <= i; ++j) {
      inverse[i * n_ + j] = inverse[j * n_ + i] = column[j] / units_[i] / units_[j];
    }
  }
}

}  // namespace downslope::solve
