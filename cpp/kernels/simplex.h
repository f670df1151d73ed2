// Projection onto the simplex and the L1 ball, without sorting.
//
// The answer is outᵢ = mᵢ · max(kᵢ - τ, 0) with keys kᵢ = xᵢ / mᵢ (|xᵢ| / mᵢ for the ball), where τ
// makes the entries add up to the total. That sum is convex and piecewise linear in τ, so Newton's
// method from below ends on the root (Michelot, 1986). Each of its steps halves either the excess
// or the slope, which bounds their number on any input.
//
// A first pass keeps the largest key of each block. Later passes skip blocks that lie wholly below
// τ, and the τ of those peaks alone is a lower bound that is close when few entries survive.
#pragma once

#include "kernels/line.h"

namespace downslope::DOWNSLOPE_ISA {

constexpr size_t kPeakBlock = 64;

// Doubles of workspace for a line of n values: its peaks, the peaks of those, and so on.
DOWNSLOPE_INLINE size_t peak_workspace(size_t n) { return n / (kPeakBlock - 1) + 16; }

// τ as the exact sum of two doubles. One alone cannot hold 3e20 - 1.
struct Level {
  double high, low;

  DOWNSLOPE_INLINE double below(double key) const { return (key - high) - low; }

  Level raised(double amount) const {
    const double rest = low + amount, total = high + rest, part = total - high;
    return {total, (high - (total - part)) + (rest - part)};
  }
};

template <bool Magnitudes, class T, class Metric>
class LevelSearch {
 public:
  LevelSearch(const Line<T, Metric>& line, double* workspace) : line_(line), peaks_(workspace) {}

  // Fills the peaks. Returns Σ xᵢ (Σ |xᵢ| for the ball), and 0 or else NaN if an entry is not
  // finite.
  Pair survey() const {
    return parallel_total(line_.n, line_.workers, [this](size_t begin, size_t end) {
      const LevelSearch self = *this;
      const T* const x = self.line_.x;
      each_block<kPeakBlock>(begin, end, [&](size_t at, auto n) DOWNSLOPE_LAMBDA {
        self.peaks_[at / kPeakBlock] =
            largest<Key>(n, [&](size_t i) DOWNSLOPE_LAMBDA { return self.key(at + i); });
      });
      const double mass =
          sum(end - begin, [&](size_t i) DOWNSLOPE_LAMBDA { return self.entry(begin + i); });
      const bool finite = is_finite(mass) || all_finite(x + begin, end - begin);
      return Pair{mass, finite ? 0 : __builtin_nan("")};
    });
  }

  // Finds τ, after `survey` has returned `mass`.
  Level solve(double total, double mass) const {
    Level level = lower_bound(total, mass);
    if constexpr (!kIsEuclidean<Metric>) return solve_in_metric(total, level);
    double last_slope = 0, last_miss = 0;
    for (int step = 0; step < kMostNewtonSteps; ++step) {
      const auto [kept, slope] = mass_above(level);
      if (slope == 0) break;
      level = level.raised((kept - total) / slope);
      const double miss = abs(kept - total), rounding = kEpsilon<double> * total;
      if (miss <= rounding) break;
      if (slope == last_slope && (miss <= 64 * rounding || miss >= last_miss)) break;
      last_slope = slope;
      last_miss = miss;
    }
    return level;
  }

  void write(Level level) const {
    each_segment(line_.n, line_.workers, [=, this](size_t, size_t begin, size_t end) {
      const LevelSearch self = *this;
      const Level tau = level;
      each_block<kPeakBlock>(begin, end, [&](size_t at, auto n) DOWNSLOPE_LAMBDA {
        T* const out = self.line_.out + at;
        if (tau.below(self.peaks_[at / kPeakBlock]) <= 0) {
          return each(n, [=](size_t i) DOWNSLOPE_LAMBDA { out[i] = 0; });
        }
        each(n, [&](size_t i) DOWNSLOPE_LAMBDA {
          const T size = T(self.line_.metric[at + i] * max(tau.below(self.key(at + i)), 0.0));
          out[i] = Magnitudes ? copysign(size, self.line_.x[at + i]) + 0 : size;  // + 0: no -0.0
        });
      });
    });
  }

 private:
  // A step that is far longer than the answer is wide stops this much short, which covers the
  // rounding of its sums. Past the root it could pass every entry of large metric, and the slope
  // that is left would throw the next step back to the start.
  static constexpr double kShortfall = 0x1p-36, kLongStep = 64;

  // A metric may span hundreds of orders, so that a last small step can change the sum by any
  // amount. This therefore returns the best level whose sum it has taken.
  Level solve_in_metric(double total, Level level) const {
    Level best = level;
    double least_miss = kInfinity<double>;
    for (int step = 0; step < kMostNewtonSteps; ++step) {
      const auto [kept, slope] = mass_above(level);
      const double miss = abs(kept - total), rounding = kEpsilon<double> * total;
      const bool improved = miss < least_miss;
      if (improved) best = level, least_miss = miss;
      if (miss <= 4 * rounding || (!improved && least_miss <= 1024 * rounding)) break;
      if (!(slope > 0)) break;
      level =
          level.raised((kept - total) / slope * (kept > kLongStep * total ? 1 - kShortfall : 1));
    }
    return best;
  }

  using Key = std::conditional_t<kIsEuclidean<Metric>, T, double>;

  DOWNSLOPE_INLINE T entry(size_t i) const { return Magnitudes ? abs(line_.x[i]) : line_.x[i]; }

  DOWNSLOPE_INLINE Key key(size_t i) const {
    if constexpr (kIsEuclidean<Metric>) return entry(i);
    return Key(entry(i) / line_.metric[i]);
  }

  // The τ of any subset of the entries is at most the τ of all.
  Level lower_bound(double total, double mass) const {
    const size_t blocks = divide_up(line_.n, kPeakBlock);
    const double* const peaks = peaks_;
    const double top = largest<double>(blocks, [=](size_t b) DOWNSLOPE_LAMBDA { return peaks[b]; });
    Level level{top, -total};
    if constexpr (kIsEuclidean<Metric>) {
      if (blocks > 1) {
        const LevelSearch<false, double, Euclidean> coarse({peaks, nullptr, blocks, {}, 1},
                                                           peaks_ + blocks);
        level = coarse.solve(total, coarse.survey().first);
      }
      // The same holds with every entry counted, kept or not. The margin covers its rounding.
      const double mean = (mass - total) / double(line_.n);
      const double safe = mean - 0x1p-40 * (abs(mean) + abs(top));
      if (is_finite(safe) && level.below(safe) > 0) level = {safe, 0};
    } else {
      size_t i = 0;
      while (peaks[i / kPeakBlock] != top) i += kPeakBlock;
      while (key(i) != top) ++i;
      level.low /= line_.metric[i];
    }
    return level;
  }

  // The sum of the answer's entries at this level, and minus its derivative.
  Pair mass_above(Level level) const {
    return parallel_total(line_.n, line_.workers, [=, this](size_t begin, size_t end) {
      const LevelSearch self = *this;
      const Level tau = level;
      PairSum sums;
      each_block<kPeakBlock>(begin, end, [&](size_t at, auto n) DOWNSLOPE_LAMBDA {
        if (tau.below(self.peaks_[at / kPeakBlock]) <= 0) return;
        sums.add(at, n, [&](size_t i) DOWNSLOPE_LAMBDA {
          const double height = tau.below(self.key(i)), m = self.line_.metric[i];
          return Pair{height > 0 ? m * height : 0, height > 0 ? m : 0};
        });
      });
      return sums.finish();
    });
  }

  Line<T, Metric> line_;
  double* peaks_;
};

// Onto {w ≥ 0, Σw = total}, or onto {‖w‖₁ ≤ total} if `Ball`.
template <bool Ball, class T, class Metric>
bool project_by_level(const Line<T, Metric>& line, double total, double* workspace) {
  const LevelSearch<Ball, T, Metric> search(line, workspace);
  const auto [mass, defect] = search.survey();
  if (defect != 0) return false;
  if (Ball && mass <= total) {
    line.keep();
  } else if (total == 0) {
    line.write([](size_t) DOWNSLOPE_LAMBDA { return 0; });
  } else {
    search.write(search.solve(total, mass));
  }
  return true;
}

}  // namespace downslope::DOWNSLOPE_ISA
