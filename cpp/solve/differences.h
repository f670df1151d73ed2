// Derivatives from function values, with a step for each variable that adapts to the function.
//
// A difference over a step h has a truncation error that grows with h, and an error from noise that
// falls with it. Let L be the distance over which the function changes appreciably along a
// variable, and V that change. The two errors balance at h = L·∛(noise / V) for a central
// difference, and at L·√(noise / V) for a forward one (Gill, Murray, Saunders and Wright, 1983).
// Each central difference also gives the curvature, from which L and V follow.
#pragma once

#include <functional>

#include "solve/numbers.h"

namespace downslope::solve {

// x with one variable changed, and where the function's values there belong.
struct Probe {
  size_t variable;
  double target;
  double* values;
};

// The function has m values at x, which are accurate to eps.
struct Sample {
  const double *x, *values;
  size_t m;
  double eps;
  std::function<void(const std::vector<Probe>&)> evaluate;
  // Of a sparse Jacobian: where each variable's entries start, and the value in each entry's row.
  // A probe then gets only the values in its variable's rows.
  const size_t* starts = nullptr;
  const double* by_entry = nullptr;

  size_t first(size_t i) const { return starts ? starts[i] : i * m; }
  size_t count(size_t i) const { return starts ? starts[i + 1] - starts[i] : m; }
  const double* values_of(size_t i) const { return starts ? by_entry + starts[i] : values; }
};

class Differences {
 public:
  // The caller may fix the steps: `absolute` ones, or `relative` to each variable's size.
  Differences(Bounds bounds, bool may_go_forward, const double* absolute, const double* relative);

  // Writes the derivatives for one variable after another.
  void take(const Sample& at, double* rows);

  void set_scales(const double* scales) { scales_ = copy_or_fill(scales, n_, 1); }
  // The standard deviation that was measured where the function had this magnitude.
  void set_noise(double deviation, double magnitude, double eps);
  void go_central() { may_go_forward_ = goes_forward_ = false; }

  size_t size() const { return n_; }
  bool was_forward() const { return was_forward_; }
  // Whether the last differences were not those of a smooth function with the known noise.
  bool suspects_noise() const { return suspects_noise_; }
  const Vector& curvatures() const { return curvatures_; }  // Empty until they are known.
  double length(size_t i, double x) const { return std::min(size_of(i, x), lengths_[i]); }
  double central_step(size_t i, double x, double eps) const;
  double noise(double magnitude, double eps) const;

 private:
  struct Parabola {
    double step, slope, curvature;  // The last two are the largest magnitudes among the values.
    bool is_finite() const { return std::isfinite(slope + curvature); }
    bool is_flat() const { return slope == 0 && curvature == 0; }
  };

  double size_of(size_t i, double x) const { return std::max(std::abs(x), scales_[i]); }
  double forward_step(size_t i, double x, double eps) const;
  double forward_error(const Sample& at) const;
  bool forward(const Sample& at, double* rows);
  void central(const Sample& at, double* rows);
  void fit(const Sample& at, const std::vector<size_t>& which, double* rows);
  void widen_flat_ones(const Sample& at, double* rows);
  void adapt(const Sample& at);

  size_t n_;
  Bounds bounds_;
  Vector absolute_, relative_, scales_;
  Vector lengths_, ratios_, curvatures_;  // L unless the variable's size is less, and h / L.
  std::vector<Parabola> parabolas_;
  std::vector<char> is_one_sided_, has_lower_side_;
  bool may_go_forward_, goes_forward_ = false, was_forward_ = false, suspects_noise_ = false;
  double largest_ = 0;  // Of the function's values so far.
  double deviation_ = 0, deviation_was_at_ = kInfinity;
};

}  // namespace downslope::solve
