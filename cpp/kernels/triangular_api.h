// Updating the triangular factor of a least-squares problem. Plain data, shared by all builds.
#pragma once

#include <cstddef>

#include "runtime/isa.h"

namespace downslope {

struct TriangularKernels {
  // Replaces R, which is upper triangular of side n and lies by rows, with the factor of R above a
  // block of further rows. The block lies by columns, is zero before column `first`, and is used
  // up.
  void (*add_rows)(std::size_t n, double* factor, double* block, std::size_t rows,
                   std::size_t first);
};

DOWNSLOPE_DISPATCH(TriangularKernels, triangular_kernels)

}  // namespace downslope
