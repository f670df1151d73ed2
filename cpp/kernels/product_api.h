// Products of dense matrices in C order, for the rules that precondition with them.
//
// BLAS has no product whose result alone is symmetric, which halves most of these, and its bits
// may depend on its threads. These give the same bits on any number of them.
#pragma once

#include <cstddef>

#include "runtime/isa.h"

namespace downslope {

// out = scale · left · right + keep · addend + shift · I. `out` may be the addend, but no factor.
template <class T>
struct Product {
  T* out;
  const T *left, *right;
  std::size_t rows, depth, columns;
  bool is_symmetric = false;  // Then only half of it is computed.
  T scale = 1;
  const T* addend = nullptr;
  T keep = 0, shift = 0;
};

template <class T>
struct MatrixKernels {
  void (*multiply)(const Product<T>&, int workers);
  void (*transpose)(const T* x, std::size_t rows, std::size_t columns, T* out);
  double (*norm)(const T* x, std::size_t size);  // Frobenius's. It does not overflow on the way.
  void (*divide)(T* x, std::size_t size, double divisor);
};

struct ProductKernels {
  MatrixKernels<float> floats;
  MatrixKernels<double> doubles;
};

DOWNSLOPE_DISPATCH(ProductKernels, product_kernels)

}  // namespace downslope
