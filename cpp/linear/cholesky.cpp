#include "linear/cholesky.h"

#include "linear/panel.h"
#include "linear/solvers.h"

namespace downslope::DOWNSLOPE_ISA {
namespace {

constexpr size_t kBlockRowsOfFactor = 64;  // Their corner stays in the first cache.
using FactorPanel = Panel<double, kBlockRowsOfFactor>;

// Solves for one strip of the block's rows of R, and leaves it in the panel too.
void solve_strip(const Cholesky& r, size_t first, size_t left, size_t width, double* strip) {
  using Piece = FactorPanel::Piece;
  constexpr size_t kStrip = FactorPanel::kStrip, kGroup = 4;
  for (size_t i = 0; i < kBlockRowsOfFactor; ++i) {
    clear(strip + i * kStrip, kStrip);
    copy(r[first + i] + left, width, strip + i * kStrip);
  }
  for (size_t top = 0; top < kBlockRowsOfFactor; top += kGroup) {
    Piece rows[kGroup];
    unrolled<kGroup>([&](size_t i)
                         DOWNSLOPE_LAMBDA { rows[i] = load<Piece>(strip + (top + i) * kStrip); });
    for (size_t k = 0; k < top; ++k) {
      const Piece known = load<Piece>(strip + k * kStrip);
      const double* const factors = r[first + k] + first + top;
      unrolled<kGroup>([&](size_t i) DOWNSLOPE_LAMBDA { rows[i] = rows[i] - factors[i] * known; });
    }
    unrolled<kGroup>([&](size_t k) DOWNSLOPE_LAMBDA {
      const double* const factors = r[first + top + k] + first + top;
      store(rows[k] = rows[k] * (1 / factors[k]), strip + (top + k) * kStrip);
      for (size_t i = k + 1; i < kGroup; ++i) rows[i] = rows[i] - factors[i] * rows[k];
    });
  }
  for (size_t i = 0; i < kBlockRowsOfFactor; ++i)
    copy(strip + i * kStrip, width, r[first + i] + left);
}

}  // namespace

void Cholesky::equilibrate(double* factors) const {
  for (size_t i = 0; i < n_; ++i) factors[i] = (*this)[i][i] > 0 ? 1 / sqrt((*this)[i][i]) : 0;
  each_range(n_, workers_for(n_ * n_ / 2), n_ * n_ / 2, [&](size_t i, size_t end) {
    for (; i < end; ++i) {
      each(n_ - i, [row = (*this)[i] + i, own = factors[i], others = factors + i](size_t j)
                       DOWNSLOPE_LAMBDA { row[j] = row[j] * own * others[j]; });
      (*this)[i][i] = 1;
    }
  });
}

bool Cholesky::factorize_corner(size_t first, size_t last, double shift) const {
  bool is_positive = true;
  for (size_t i = first; i < last; ++i) {
    double* const row = (*this)[i] + i;
    const size_t width = last - i;
    size_t k = first;
    for (; k + 4 <= i; k += 4) {  // Four earlier rows share each load and store of this one.
      const double *const a = (*this)[k] + i, *const b = a + stride_, *const c = b + stride_,
                          *const d = c + stride_;
      each(width, [=, p = *a, q = *b, r = *c, s = *d](size_t j) DOWNSLOPE_LAMBDA {
        row[j] -= (p * a[j] + q * b[j]) + (r * c[j] + s * d[j]);
      });
    }
    for (; k < i; ++k) {
      const double* const a = (*this)[k] + i;
      each(width, [=, p = *a](size_t j) DOWNSLOPE_LAMBDA { row[j] -= p * a[j]; });
    }
    is_positive &= *row + shift > 0;
    const double pivot = sqrt(max(*row, 0.0) + shift);
    each(width, [=, inverse = 1 / pivot](size_t j) DOWNSLOPE_LAMBDA { row[j] *= inverse; });
    *row = pivot;
  }
  return is_positive;
}

bool Cholesky::factorize(double shift) const {
  constexpr size_t kStrip = FactorPanel::kStrip;
  const FactorPanel panel(n_ - min(n_, kBlockRowsOfFactor));
  for (size_t first = 0, last; first < n_; first = last) {
    last = min(n_, first + kBlockRowsOfFactor);
    if (!factorize_corner(first, last, shift)) return false;
    const size_t rest = n_ - last, work = rest * kBlockRowsOfFactor * 4;
    if (rest == 0) break;
    each_range(divide_up(rest, kStrip), workers_for(work), work, [&](size_t k, size_t end) {
      for (size_t left = k * kStrip; left < end * kStrip; left += kStrip) {
        solve_strip(*this, first, last + left, min(kStrip, rest - left), panel.at(0, left));
      }
    });
    panel.add_product(kBlockRowsOfFactor, rest, -1, (*this)[last] + last, stride_,
                      workers_for(rest * rest));
  }
  return true;
}

// Givens rotations fold its row into the rest.
void Cholesky::remove(size_t v) const {
  double* const gone = (*this)[v];
  for (size_t i = 0; i < v; ++i) (*this)[i][v] = 0;
  for (size_t i = v + 1; i < n_; ++i) {
    double* const row = (*this)[i];
    const double length = sqrt(row[i] * row[i] + gone[i] * gone[i]);
    each(n_ - i, [a = row + i, b = gone + i, c = row[i] / length, s = gone[i] / length](size_t j)
                     DOWNSLOPE_LAMBDA {
                       const double kept = c * a[j] + s * b[j];
                       b[j] = c * b[j] - s * a[j], a[j] = kept;
                     });
    gone[i] = 0;
  }
  gone[v] = 1;
}

double solve_positive(double* matrix, size_t n, double* rights, size_t count) {
  const Cholesky cholesky(matrix, n, n);
  const Buffer<double> factors(n);
  cholesky.equilibrate(factors.data());
  if (!cholesky.factorize(kRoundingShift)) return 0;
  each_range(count, workers_for(count * n * n), count * n * n, [&](size_t k, size_t end) {
    for (; k < end; ++k) {
      const auto scale = [b = rights + k * n, by = factors.data()](size_t j)
                             DOWNSLOPE_LAMBDA { b[j] *= by[j]; };
      each(n, scale), cholesky.solve(rights + k * n), each(n, scale);
    }
  });
  return least_eigenvalue_of(n, cholesky.diagonal());
}

}  // namespace downslope::DOWNSLOPE_ISA
