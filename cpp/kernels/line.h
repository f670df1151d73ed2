// One contiguous vector to project, and the metric to do it in.
#pragma once

#include "kernels/parallel.h"
#include "kernels/reduce.h"

namespace downslope::DOWNSLOPE_ISA {

struct Euclidean {
  DOWNSLOPE_INLINE double operator[](size_t) const { return 1; }
};

template <class T>
struct Diagonal {
  const T* values;
  DOWNSLOPE_INLINE double operator[](size_t i) const { return values[i]; }
};

template <class Metric>
constexpr bool kIsEuclidean = std::is_same_v<Metric, Euclidean>;

// Newton's method ends by itself in every solver here. The limit guards against rounding cycles.
constexpr int kMostNewtonSteps = 200;

template <class T, class Metric>
struct Line {
  const T* x;
  T* out;
  size_t n;
  Metric metric;
  int workers;

  template <class Term>
  Pair total(Term term) const {
    return parallel_total(n, workers, [=](size_t begin, size_t end) {
      PairSum sums;
      sums.add(begin, end - begin, term);
      return sums.finish();
    });
  }

  template <class Value>
  void write(Value value) const {
    parallel_each(n, workers, [=, to = out](size_t i) DOWNSLOPE_LAMBDA { to[i] = T(value(i)); });
  }

  // For a point that is already in the set.
  void keep() const {
    if (out != x) write([from = x](size_t i) DOWNSLOPE_LAMBDA { return from[i]; });
  }
};

}  // namespace downslope::DOWNSLOPE_ISA
