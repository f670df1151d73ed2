// Cholesky factorizations of matrices with a diagonal of about 1.
#pragma once

#include "kernels/reduce.h"
#include "linear/buffer.h"

namespace downslope::DOWNSLOPE_ISA {

// Added to the diagonal. It is above the rounding of the factorization, so dependent columns give a
// long step in a finite direction.
constexpr double kRoundingShift = 1e-13;

// Overwrites b with (RᵀR)⁻¹b. diagonal(i) points at that entry of R, which the row's others follow.
template <class Diagonal>
void solve_factored(size_t n, Diagonal diagonal, double* b) {
  for (size_t i = 0; i < n; ++i) {
    const auto* const row = diagonal(i);
    each(n - i - 1, [=, factor = b[i] /= row[0], later = b + i + 1](size_t j)
                        DOWNSLOPE_LAMBDA { later[j] -= factor * row[j + 1]; });
  }
  for (size_t i = n; i-- > 0;) {
    const auto* const row = diagonal(i);
    const double* const later = b + i + 1;
    b[i] -= sum(n - i - 1, [=](size_t j) DOWNSLOPE_LAMBDA { return row[j + 1] * later[j]; });
    b[i] /= row[0];
  }
}

// Of RᵀR, from above, by inverse iteration. It is within a small factor.
template <class Diagonal>
double least_eigenvalue_of(size_t n, Diagonal diagonal) {
  constexpr int kSteps = 3;
  const Buffer<double> vector(n);
  double* const v = vector.data();
  std::uint64_t random = 1;  // Knuth's generator. Any start will do that has no pattern.
  for (size_t i = 0; i < n; ++i) {
    v[i] = double(std::int64_t(random = random * 6364136223846793005u + 1442695040888963407u));
  }
  const auto normalize = [=] {
    const double length = sqrt(sum(n, [=](size_t i) DOWNSLOPE_LAMBDA { return v[i] * v[i]; }));
    each(n, [=](size_t i) DOWNSLOPE_LAMBDA { v[i] /= length; });
    return length;
  };
  double growth = normalize();
  for (int step = 0; step < kSteps; ++step) solve_factored(n, diagonal, v), growth = normalize();
  return 1 / growth;
}

// A = RᵀR, in the upper triangle of the caller's memory. The lower one is left alone.
class Cholesky {
 public:
  Cholesky(double* memory, size_t n, size_t stride) : memory_(memory), n_(n), stride_(stride) {}

  DOWNSLOPE_INLINE double* operator[](size_t i) const { return memory_ + i * stride_; }
  DOWNSLOPE_INLINE auto diagonal() const {
    return [memory = memory_, step = stride_ + 1](size_t i) { return memory + i * step; };
  }

  // Scales the matrix on both sides to a diagonal of ones, and writes the factors that do so.
  void equilibrate(double* factors) const;
  // Of the matrix plus `shift` times the identity. Returns false if that is not positive definite.
  bool factorize(double shift) const;
  void solve(double* b) const { solve_factored(n_, diagonal(), b); }
  // Gives variable v the row and column of the identity, for an active-set method.
  void remove(size_t v) const;

 private:
  bool factorize_corner(size_t first, size_t last, double shift) const;

  double* memory_;
  size_t n_, stride_;
};

}  // namespace downslope::DOWNSLOPE_ISA
