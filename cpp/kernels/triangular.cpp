// Householder's QR factorization, a block of rows at a time, so that it works in the cache.
#include "kernels/reduce.h"
#include "kernels/triangular_api.h"

namespace downslope::DOWNSLOPE_ISA {
namespace {

// The columns have about unit length. The reciprocal of a smaller square might overflow.
constexpr double kNegligibleSquare = 1e-280;

DOWNSLOPE_INLINE double inner_product(const double* x, const double* y, size_t n) {
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (size_t i = 0; i < n; ++i) total += x[i] * y[i];
  return total;
}

void add_rows(size_t n, double* factor, double* block, size_t rows, size_t first) {
  for (size_t j = first; j < n; ++j) {
    const double* const tail = block + j * rows;
    const double squares = inner_product(tail, tail, rows);
    if (squares < kNegligibleSquare) continue;
    double* const row = factor + j * n;
    const double diagonal = -__builtin_copysign(sqrt(row[j] * row[j] + squares), row[j]);
    const double head = row[j] - diagonal, weight = 1 / (diagonal * head);
    row[j] = diagonal;
    for (size_t k = j + 1; k < n; ++k) {
      double* const column = block + k * rows;
      const double share = weight * (head * row[k] + inner_product(tail, column, rows));
      row[k] += share * head;
      each(rows,
           [=](size_t i) DOWNSLOPE_LAMBDA { column[i] = mul_add(share, tail[i], column[i]); });
    }
  }
}

}  // namespace

constinit const TriangularKernels triangular_kernels_table{add_rows};

}  // namespace downslope::DOWNSLOPE_ISA
