// A Cholesky factorization from which variables can be taken out, for an active-set method.
#pragma once

#include "kernels/reduce.h"
#include "linear/linear_api.h"

namespace downslope::DOWNSLOPE_ISA {

// A = RᵀR, for a matrix with a diagonal of about 1. The caller fills the upper triangle.
class Cholesky {
 public:
  // Added to the diagonal. It is above the rounding of the factorization, so dependent columns give
  // a long step in a finite direction.
  static constexpr double kShift = 1e-13;

  Cholesky(double* memory, size_t n)
      : memory_(memory), n_(n), stride_((n / kFactorPadding + 1) * kFactorPadding) {
    each(n * stride_, [=](size_t i) DOWNSLOPE_LAMBDA { memory[i] = 0; });
  }

  DOWNSLOPE_INLINE double* operator[](size_t i) const { return memory_ + i * stride_; }

  void factorize() const {
    for (size_t i = 0; i < n_; ++i) {
      const size_t first = i / kFactorPadding * kFactorPadding, width = stride_ - first;
      double* const row = (*this)[i] + first;
      const size_t at = i - first;
      size_t k = 0;
      for (; k + 4 <= i; k += 4) {  // Four earlier rows share each load and store of this one.
        const double *const a = (*this)[k] + first, *const b = a + stride_, *const c = b + stride_,
                            *const d = c + stride_;
        each(width, [=, p = a[at], q = b[at], r = c[at], s = d[at]](size_t j) DOWNSLOPE_LAMBDA {
          row[j] -= (p * a[j] + q * b[j]) + (r * c[j] + s * d[j]);
        });
      }
      for (; k < i; ++k) subtract(width, (*this)[k][i], (*this)[k] + first, row);
      const double pivot = sqrt(max(row[at], 0.0) + kShift);
      each(width, [=, inverse = 1 / pivot](size_t j)
                      DOWNSLOPE_LAMBDA { row[j] = j > at ? row[j] * inverse : 0; });
      row[at] = pivot;
    }
  }

  // Overwrites b with A⁻¹b.
  void solve(double* b) const {
    for (size_t i = 0; i < n_; ++i)
      subtract(n_ - i - 1, b[i] /= (*this)[i][i], (*this)[i] + i + 1, b + i + 1);
    for (size_t i = n_; i-- > 0;) {
      const double *const row = (*this)[i] + i + 1, *const later = b + i + 1;
      b[i] =
          (b[i] - sum(n_ - i - 1, [=](size_t j) DOWNSLOPE_LAMBDA { return row[j] * later[j]; })) /
          row[-1];
    }
  }

  // Gives variable v the row and column of the identity. Givens rotations fold its row into the
  // rest.
  void remove(size_t v) const {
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

 private:
  DOWNSLOPE_INLINE static void subtract(size_t n, double factor, const double* x, double* from) {
    each(n, [=](size_t j) DOWNSLOPE_LAMBDA { from[j] -= factor * x[j]; });
  }

  double* memory_;
  size_t n_, stride_;
};

}  // namespace downslope::DOWNSLOPE_ISA
