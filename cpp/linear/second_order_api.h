// The kernels that hold a matrix of the features' products. Shared by all builds.
#pragma once

#include "linear/linear_api.h"

namespace downslope {

// The upper triangle of scale · Σ weightᵣ·zᵣ·zᵣᵀ, where z is a row's features, less the centre and
// times `units`; then its extra values; and then 1. Sparse rows cost their entries squared.
struct CrossProducts {
  Matrix x;
  Subset subset;
  const double* weights;  // For each member of the subset. None is negative.
  Centre centre;
  const double* units;  // For each column, or null.
  const double* extra;  // Rows × extras.
  std::size_t extras;
  bool is_single;  // Whether dense products may be taken in single precision.
  double scale;
  double* out;  // The square of columns + extras + 1. The lower triangle is left at zero.
};

// What has been measured of the features, and the penalty's curvature for each.
struct Features {
  bool fit_intercept;
  Centre centre;
  const double *means, *spread, *l2;  // As in the Python class Problem.
};

// How to measure the Hessian of the loss, as a `loss` pass has left it.
struct Measurement {
  const double *slopes, *curvatures;
  // Half of about `count` rows are drawn by their weight in the Hessian, and half by that times
  // their leverage, so that rare features are not missed. With no leverage, all rows are taken.
  const double* leverage;
  double count, offset;  // The offset, from 0 to 1, varies the sample.
  double damping;
  bool keeps_blocks;  // If so, `factorize` must follow. If not, it has been done for all features.
  void (*add_up)(void* context, double* sums, std::size_t n);  // Over the ranks. May be null.
  void* context;
};

// The equations of a Newton step: all of their matrix but the loss's part, and an approximate
// inverse of the whole. Vectors are laid out as models. `free` holds 1 or 0, and may be null.
//
// Damping adds the same curvature to every row, but leaves out the covariances of the features.
class NewtonSystem {
 public:
  virtual ~NewtonSystem();

  // The inverse is that of a diagonal, which undoes the features' scales and means. It counts the
  // loss's part `share` times. `weights` has the mean curvature of each output.
  virtual void use_diagonal(const double* weights, double share, double damping,
                            const double* free) = 0;
  // It is that of one block for each output, which undoes correlation too.
  virtual void measure(const Measurement&) = 0;
  virtual void factorize(double damping, const double* free) = 0;
  // With `is_symmetric`, the result has nothing that is common to all outputs.
  virtual void solve(const double* right, bool is_symmetric, double* out) const = 0;
  // Adds the penalty's and the damping's products with v to `image`, and clears what is fixed.
  virtual void regularize(const double* v, double damping, const double* free,
                          double* image) const = 0;

  virtual bool is_exact() const = 0;  // Whether the blocks have seen all rows.
  // An estimate for the worst block, as a multiple of what has been added to its diagonal.
  virtual double least_eigenvalue() const = 0;
  // Writes a kept block, once the intercept is eliminated, and the means that this subtracts.
  // Returns the intercept's own curvature.
  virtual double block(std::size_t output, double damping, double* matrix, double* means) const = 0;
};

struct InteriorProgress {
  double objective;
  double gap;  // The duality gap, if the dual variables are feasible.
};

// A primal-dual interior-point method, for one output whose loss is piecewise linear.
class InteriorPoint {
 public:
  virtual ~InteriorPoint();

  virtual InteriorProgress advance() = 0;  // Writes to the model that it was made with.
  // Writes each row's dual variable, and zeros for the coefficients that tend to zero. Returns
  // the square of the share of the dual variables that the features can still explain.
  virtual double finish(double* duals) = 0;
};

struct SecondOrderKernels {
  void (*cross_products)(const CrossProducts&);
  // Overwrites `count` vectors with their solutions, and the upper triangle of the matrix, which is
  // all that it reads. Returns an estimate of the least eigenvalue once the diagonal is scaled to
  // 1, or 0 if the matrix is not positive semidefinite.
  double (*solve_positive)(double* matrix, std::size_t n, double* rights, std::size_t count);
  // These keep the pointers that they are given. `scale` is the size of a typical residual.
  NewtonSystem* (*make_newton_system)(const DataTerm&, const Features&);
  InteriorPoint* (*make_interior_point)(const DataTerm&, const Features&, const double* l1,
                                        double* model, double scale);
};

DOWNSLOPE_DISPATCH(SecondOrderKernels, second_order_kernels)

}  // namespace downslope
