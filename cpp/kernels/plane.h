// Projection onto the hyperplane a·w = b and the halfspace a·w ≤ b.
//
// The answer is soft_threshold(xᵢ - λmᵢaᵢ, mᵢ · threshold), for the λ that puts it on the plane.
#pragma once

#include "kernels/line.h"

namespace downslope::DOWNSLOPE_ISA {

template <class T, class Metric>
class Plane {
 public:
  Plane(const Line<T, Metric>& line, const double* a, double b) : line_(line), a_(a), b_(b) {}

  // With no threshold, λ has a closed form. From a distant point the subtraction cancels most
  // digits, so the result is projected again until it lies on the plane to its own precision.
  bool project(bool halfspace) {
    for (int round = 0; round < 48; ++round) {
      const auto [dot, size] = line_.total([x = line_.x, a = a_](size_t i) DOWNSLOPE_LAMBDA {
        return Pair{a[i] * x[i], abs(a[i] * x[i])};
      });
      if (!is_finite(size)) return false;
      const double excess = halfspace && round == 0 ? max(dot - b_, 0.0) : dot - b_;
      if (abs(excess) <= 2 * kEpsilon<T> * (size + abs(b_))) break;
      write(excess / full_slope(), 0);
      line_.x = line_.out;
    }
    line_.keep();
    return true;
  }

  // With one, a·w falls piecewise linearly in λ: Newton's method, kept inside a bracket.
  bool project(bool halfspace, double threshold) const {
    double lambda = 0, lower = -kInfinity<double>, upper = kInfinity<double>;
    double last_slope = 0, reach = threshold;
    for (int step = 0; step < kMostNewtonSteps; ++step) {
      const auto [dot, slope] = line_.total([=, self = *this](size_t i) DOWNSLOPE_LAMBDA {
        const double w = self.entry(i, lambda, threshold), a = self.a_[i];
        return Pair{a * w, w != 0 ? self.line_.metric[i] * a * a : 0};
      });
      const double excess = dot - b_;
      if (!is_finite(excess)) return false;
      if (excess == 0 || (halfspace && step == 0 && excess < 0)) break;
      (excess > 0 ? lower : upper) = lambda;
      reach *= 4;
      double next = lambda + (slope > 0 ? excess / slope : copysign(reach, excess));
      if (next == lambda || (slope == last_slope && abs(next - lambda) < 0x1p-46 * abs(lambda))) {
        break;
      }
      if (!(lower < next && next < upper)) next = lower / 2 + upper / 2;
      if (next == lower || next == upper) break;
      lambda = next;
      last_slope = slope;
    }
    write(lambda, threshold);
    return true;
  }

 private:
  DOWNSLOPE_INLINE double entry(size_t i, double lambda, double threshold) const {
    const double m = line_.metric[i];
    return soft_threshold(line_.x[i] - lambda * m * a_[i], m * threshold);
  }

  double full_slope() const {
    const auto term = [a = a_, m = line_.metric](size_t i)
                          DOWNSLOPE_LAMBDA { return Pair{m[i] * a[i] * a[i], 0}; };
    return line_.total(term).first;
  }

  void write(double lambda, double threshold) const {
    line_.write([=, self = *this](size_t i)
                    DOWNSLOPE_LAMBDA { return self.entry(i, lambda, threshold); });
  }

  Line<T, Metric> line_;
  const double* a_;
  double b_;
};

}  // namespace downslope::DOWNSLOPE_ISA
