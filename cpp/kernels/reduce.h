// Sums, maxima and norms. Each keeps a fixed number of running lanes, which hides the latency of
// the additions and fixes their order.
#pragma once

#include "kernels/norm_api.h"
#include "kernels/simd.h"

namespace downslope::DOWNSLOPE_ISA {

// Combines the first 2·Half lanes pairwise.
template <size_t Half, class T, class Combine>
DOWNSLOPE_INLINE T fold_lanes(T* lanes, Combine combine) {
  each(Fixed<Half>{},
       [=](size_t i) DOWNSLOPE_LAMBDA { lanes[i] = combine(lanes[i], lanes[i + Half]); });
  if constexpr (Half == 1) {
    return lanes[0];
  } else {
    return fold_lanes<Half / 2>(lanes, combine);
  }
}

// Takes term(i) over [0, n) into the lanes with `absorb`, and combines the lanes.
template <size_t Lanes, class T, class Count, class Term, class Absorb, class Combine>
DOWNSLOPE_INLINE T fold(Count n, T neutral, Term term, Absorb absorb, Combine combine) {
  T lanes[Lanes];
  each(Fixed<Lanes>{}, [&](size_t i) DOWNSLOPE_LAMBDA { lanes[i] = neutral; });
  const size_t whole = n / Lanes * Lanes;
  for (size_t at = 0; at < whole; at += Lanes) {
    each(Fixed<Lanes>{},
         [&](size_t i) DOWNSLOPE_LAMBDA { lanes[i] = absorb(lanes[i], term(at + i)); });
  }
  T result = whole ? fold_lanes<Lanes / 2>(lanes, combine) : neutral;
  for (size_t i = whole; i < n; ++i) result = absorb(result, term(i));
  return result;
}

template <size_t Lanes, class T, class Count, class Term, class Combine>
DOWNSLOPE_INLINE T fold(Count n, T neutral, Term term, Combine combine) {
  return fold<Lanes>(n, neutral, term, combine, combine);
}

// Σ term(i), accumulated in double.
template <class Count, class Term>
DOWNSLOPE_INLINE double sum(Count n, Term term) {
  return fold<16>(n, 0.0, term, [](double a, double b) DOWNSLOPE_LAMBDA { return a + b; });
}

// The largest term(i). NaN terms are passed over.
template <class T, class Count, class Term>
DOWNSLOPE_INLINE T largest(Count n, Term term) {
  return fold<64 / sizeof(T)>(n, -kInfinity<T>, term,
                              [](T a, T b) DOWNSLOPE_LAMBDA { return max(a, b); });
}

// Two sums that are taken in one pass.
struct Pair {
  double first, second;
};

DOWNSLOPE_INLINE Pair operator+(Pair a, Pair b) { return {a.first + b.first, a.second + b.second}; }

// Running sums of Pair terms, over any number of ranges.
class PairSum {
 public:
  template <class Count, class Term>
  DOWNSLOPE_INLINE void add(size_t begin, Count n, Term term) {
    const size_t end = begin + n, whole = begin + n / kLanes * kLanes;
    for (size_t at = begin; at < whole; at += kLanes) {
      each(Fixed<kLanes>{}, [&](size_t i) DOWNSLOPE_LAMBDA {
        const Pair terms = term(at + i);
        first_[i] += terms.first;
        second_[i] += terms.second;
      });
    }
    for (size_t i = whole; i < end; ++i) tail_ = tail_ + term(i);
  }

  DOWNSLOPE_INLINE Pair finish() {
    const auto plus = [](double a, double b) DOWNSLOPE_LAMBDA { return a + b; };
    return tail_ +
           Pair{fold_lanes<kLanes / 2>(first_, plus), fold_lanes<kLanes / 2>(second_, plus)};
  }

 private:
  static constexpr size_t kLanes = 8;
  double first_[kLanes] = {}, second_[kLanes] = {};
  Pair tail_ = {};
};

// Σ value(i)², for values of type T. Squares of floats always fit a double. Squares of doubles that
// leave its range are summed a second time, scaled.
template <class T, class Count, class Value>
DOWNSLOPE_INLINE SumOfSquares sum_of_squares(Count n, Value value) {
  const auto scaled = [=](double scale) DOWNSLOPE_LAMBDA {
    return fold<16>(
        n, 0.0, [=](size_t i) DOWNSLOPE_LAMBDA { return scale * double(value(i)); },
        [](double total, double x) DOWNSLOPE_LAMBDA { return mul_add(x, x, total); },
        [](double a, double b) DOWNSLOPE_LAMBDA { return a + b; });
  };
  const double plain = scaled(1);
  if (!kIsDouble<T> || !(plain < 0x1p-800 || plain > 0x1p800)) return {0, plain, 0};
  const bool tiny = plain < 1;
  const double again = scaled(tiny ? kNormScale : 1 / kNormScale);
  return {tiny ? again : 0, 0, tiny ? 0 : again};
}

template <class T, class Count>
[[gnu::noinline]] SumOfSquares squared_length(const T* x, Count n) {
  return sum_of_squares<T>(n, [=](size_t i) DOWNSLOPE_LAMBDA { return x[i]; });
}

template <class T, class Count>
[[gnu::noinline]] SumOfSquares squared_distance(const T* a, const T* b, Count n) {
  return sum_of_squares<T>(n, [=](size_t i) DOWNSLOPE_LAMBDA { return a[i] - b[i]; });
}

// The factor min(1, limit / norm) as a product of two, either of which T holds as a normal number
// even when the product would not be one.
template <class T>
struct Shrink {
  T first = 1, second = 1;

  Shrink(Norm norm, double limit) {
    if (norm.scaled * norm.unit <= limit) return;
    const double factor = limit / norm.scaled / norm.unit;
    if (factor >= 0x1p-100) {
      first = T(factor);
    } else {
      first = second = T(sqrt(limit) / sqrt(norm.scaled) / sqrt(norm.unit));
    }
  }

  DOWNSLOPE_INLINE T operator()(T x) const { return x * first * second; }
};

}  // namespace downslope::DOWNSLOPE_ISA
