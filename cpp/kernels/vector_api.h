// The vector arithmetic of `minimize`, on n doubles. Plain data, shared by all builds.
#pragma once

#include <cstddef>

#include "runtime/isa.h"

namespace downslope {

// A box within which f + l1·‖x‖₁ is smooth: the caller's bounds, cut down to one orthant.
struct Face {
  std::size_t n;
  double l1;
  const double* factors;  // They multiply `l1` entry by entry, unless they are null.
  double *floor, *ceiling;
  double* slope;  // The subgradient of least norm at the point for which the face was chosen.
};

// One step of L-BFGS's memory: the change in x and in the gradient, with s·y and y·y. They are
// kept as multiples of their units, so that floats have the range for them.
struct Secant {
  void *s, *y;
  double s_unit, y_unit;
  double sy, yy;
};

struct VectorKernels {
  using Size = std::size_t;
  using In = const double*;

  double (*dot)(Size n, In x, In y);
  double (*distance)(Size n, In x, In y);  // ‖x - y‖₂, or ‖x‖₂ if y is null.
  double (*l1_norm)(Size n, In x);
  // The largest |gᵢ|·max(|xᵢ|, scaleᵢ), or |gᵢ| if x is null. Null scales are all 1.
  double (*peak)(Size n, In g, In x, In scales);
  void (*combine)(Size n, double a, In x, double b, In y, double* out);
  void (*multiply)(Size n, In x, In y, double* out);

  // Completes a pair from its arrays and units: s = x - old_x, and y = g - old_g.
  Secant (*secant)(Size n, bool is_double, Secant pair, In x, In old_x, In g, In old_g);
  // out = -H·g over the entries where `free` is 1 (all, if it is null), with the oldest pair first.
  // The initial matrix is a multiple of `diagonal`, or of the identity if that is null. `pairs` is
  // overwritten, and `scratch` holds `count` numbers. False if no pair was usable.
  bool (*lbfgs)(Size n, bool is_double, Secant* pairs, Size count, In g, In free, In diagonal,
                double* scratch, double* out);

  void (*choose_face)(const Face&, In x, In gradient, In lower, In upper);
  // An entry is free unless the gradient step x - length·scaled_slope takes it to the face's edge.
  void (*mark_free)(const Face&, In x, double length, In scaled_slope, double* free);
  // Sends the other entries to that edge, and stops free ones from leaving the face at once.
  void (*restrict_direction)(const Face&, In x, double length, In scaled_slope, double* direction);
  void (*advance)(const Face&, In x, double t, In direction, double* out);
  double (*path_slope)(const Face&, In x, In gradient, In direction);  // At a point of `advance`.
};

DOWNSLOPE_DISPATCH(VectorKernels, vector_kernels)

}  // namespace downslope
