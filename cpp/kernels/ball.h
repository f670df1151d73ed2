// Projection onto the Euclidean ball.
#pragma once

#include "kernels/line.h"

namespace downslope::DOWNSLOPE_ISA {

// In a diagonal metric the answer is xᵢ / (1 + λmᵢ), for the λ that puts it on the sphere. One over
// its norm is concave and nearly linear in λ, so Newton's method on that rises to the root from
// λ = 0 (Moré and Sorensen, 1983). Here x is scaled onto the sphere first, u = ρx, which gives
// outᵢ = uᵢ / (ρ + μmᵢ) and keeps every sum in range.
template <class T>
void shrink_in_metric(const Line<T, Diagonal<T>>& line, Shrink<double> shrink, double radius) {
  const double rho = max(shrink(1), 1e-100);
  const auto entry = [=, x = line.x, m = line.metric](size_t i, double mu)
                         DOWNSLOPE_LAMBDA { return shrink(x[i]) / (rho + mu * m[i]); };
  double mu = 0, excess = 1;
  for (int step = 0;; ++step) {
    const auto [square, slope] = line.total([=, m = line.metric](size_t i) DOWNSLOPE_LAMBDA {
      const double u = entry(i, mu) / radius * (mu == 0 ? rho : 1);
      return Pair{u * u, u * u * m[i] / (rho + mu * m[i])};
    });
    const double length = sqrt(square) / (mu == 0 ? rho : 1);
    const double next = mu + (length - 1) * (square / slope);
    if (!(next > mu) || step == kMostNewtonSteps) {
      excess = max(length, 1.0);  // A metric that spans hundreds of decades can stall the method.
      break;
    }
    mu = next;
    if (length - 1 <= 0x1p-40) break;  // That last step squared the error.
  }
  line.write([=](size_t i) DOWNSLOPE_LAMBDA { return entry(i, mu) / excess; });
}

template <class T, class Metric>
bool project_l2_ball(const Line<T, Metric>& line, double radius) {
  const T* const x = line.x;
  const Norm norm = square_root(parallel_total(line.n, line.workers, [=](size_t begin, size_t end) {
    return squared_length(x + begin, end - begin);
  }));
  if (!is_finite(norm.scaled)) return false;
  if (norm.scaled * norm.unit <= radius) {
    line.keep();
    return true;
  }
  if constexpr (!kIsEuclidean<Metric>) {
    if (radius > 0) {
      shrink_in_metric(line, Shrink<double>(norm, radius), radius);
      return true;
    }
  }
  line.write([=, shrink = Shrink<T>(norm, radius)](size_t i)
                 DOWNSLOPE_LAMBDA { return shrink(x[i]); });
  return true;
}

}  // namespace downslope::DOWNSLOPE_ISA
