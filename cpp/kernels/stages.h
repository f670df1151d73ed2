// The stages that run before and after the rule. V is a scalar or a Pack.
#pragma once

#include "kernels/reduce.h"
#include "kernels/storage.h"

namespace downslope::DOWNSLOPE_ISA {

// A finite sum clears all its terms, at one instruction a vector.
template <class T>
DOWNSLOPE_INLINE bool has_nonfinite(const T* x, size_t n) {
  using Two = Pack<T, 2>;
  constexpr size_t kLanes = sizeof(Two) / sizeof(T);
  Two first = 0, second = 0;
  size_t i = 0;
  for (; i + 2 * kLanes <= n; i += 2 * kLanes) {
    first = first + load<Two>(x + i), second = second + load<Two>(x + i + kLanes);
  }
  if (may_be_nonfinite(first + second)) i = 0;
  return i < n && !all_finite(x + i, n - i);
}

// As squared_length, in half the instructions for floats.
template <class T>
[[gnu::noinline]] SumOfSquares squares_of(const T* x, size_t n) {
#if defined(__AVX2__)
  if constexpr (!kIsDouble<T>) {
    constexpr size_t kSums = 8, kLanes = sizeof(Doubles) / sizeof(double);
    Doubles sums[kSums] = {};
    size_t i = 0;
    for (; i + kSums * kLanes <= n; i += kSums * kLanes) {
#pragma GCC unroll 8
      for (size_t k = 0; k < kSums; ++k) {
        const Doubles wide = native::widened(x + i + k * kLanes);
        sums[k] = native::mul_add(wide, wide, sums[k]);
      }
    }
    const Doubles all =
        sums[0] + sums[1] + (sums[2] + sums[3]) + (sums[4] + sums[5] + sums[6] + sums[7]);
    double total = i < n ? squared_length(x + i, n - i).plain : 0;
    for (size_t lane = 0; lane < kLanes; ++lane) total += all[lane];
    return {0, total, 0};
  }
#endif
  return squared_length(x, n);
}

// The stages, as bits.
enum Stage : unsigned {
  kScales = 1,  // `maximize`, and the usual `clip_norm`.
  kClips = 2,
  kDecays = 4,    // The weights join the gradient.
  kAverages = 8,  // In the weights' own type.
  kRare = 16,     // Any other.
};

// `maximize`, both kinds of clipping and coupled weight decay.
template <class T>
class PrepareGradient {
 public:
  PrepareGradient(const Pass& pass, const Group& group)
      : scale_(pass.gradient_norm, pass.clip_norm),
        limit_(group.clip_value),
        decay_(group.weight_decay) {
    if (group.maximize) scale_.first = -scale_.first;
    const bool clips = scale_.second != 1 || limit_ < kInfinity<T>;
    active_ = (scale_.first != 1) * kScales + clips * kClips + (decay_ != 0) * kDecays;
  }

  DOWNSLOPE_INLINE unsigned active() const { return active_; }

  // `stages` are the active ones, and perhaps kScales. As a constant, it costs no test.
  template <class V>
  DOWNSLOPE_INLINE V operator()(V g, V w, unsigned stages) const {
    if (stages & kScales) g = g * scale_.first;
    if (stages & kClips) g = clamp(g * scale_.second, -limit_, limit_);
    if (stages & kDecays) g = mul_add(decay_, w, g);
    return g;
  }

 private:
  Shrink<T> scale_;
  T limit_, decay_;
  unsigned active_;
};

// Projection onto a box, which is the same in every diagonal metric.
template <class T>
class Box {
 public:
  explicit Box(const Bounds& bounds)
      : lowers_(static_cast<const T*>(bounds.lowers)),
        uppers_(static_cast<const T*>(bounds.uppers)),
        lower_(bounds.lower),
        upper_(bounds.upper) {}

  template <class V>
  DOWNSLOPE_INLINE V operator()(size_t at, V x) const {
    if (lowers_) return clamp(x, load<V>(lowers_ + at), load<V>(uppers_ + at));
    return clamp(x, lower_, upper_);
  }

 private:
  const T *lowers_, *uppers_;
  T lower_, upper_;
};

// Calls body(i, V()) on whole packs of [0, n), and then on each value that is left.
template <class T, class Body>
DOWNSLOPE_INLINE void each_pack(size_t n, Body body) {
  constexpr size_t kLanes = sizeof(LinePack<T>) / sizeof(T);
  size_t i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, LinePack<T>());
  for (; i < n; ++i) body(i, T());
}

template <class T>
DOWNSLOPE_INLINE void confine(const Bounds& bounds, size_t at, size_t n, const T* x, T* out) {
  each_pack<T>(n, [=, box = Box<T>(bounds)]<class V>(size_t i, V)
                      DOWNSLOPE_LAMBDA { store(box(at + i, load<V>(x + i)), out + i); });
}

// The metric that a later projection divides by. Entries whose state has overflowed, or whose
// gradient was not finite, get one that all but pins them.
template <class T, class V>
DOWNSLOPE_INLINE V metric_from(V denominator) {
  constexpr T kLeast = T(kIsDouble<T> ? 1e-150 : 1e-30);
  const V metric = 1 / denominator;
  return select(metric > kLeast, min(metric, 1 / kLeast), kLeast);
}

// Every kind of average is a sequence of these weights.
template <class T, class V>
DOWNSLOPE_INLINE V blended(V mean, V w, T weight) {
  return mul_add(weight, w - mean, mean);
}

// The mean that a rule keeps of the weights. With a weight of 1, it is a copy.
template <class T, class V>
DOWNSLOPE_INLINE V own_average(V mean, V w, T weight) {
  return weight == 1 ? w : blended(mean, w, weight);
}

// The running average that `average=` asks for.
template <class T>
class Average {
 public:
  explicit Average(const Job& job) : weight_(job.group->average_weight), own_weight_(weight_) {
    if (weight_ == 0) return;
    if (job.average_is_double && !kIsDouble<T>) {
      doubles_ = static_cast<double*>(job.average);
    } else {
      means_ = static_cast<T*>(job.average);
    }
  }

  DOWNSLOPE_INLINE bool is_active() const { return means_ || doubles_; }
  DOWNSLOPE_INLINE bool is_wider() const { return doubles_; }

  // Takes in the weights at `at`, and prefetches the means at `ahead`.
  template <class V>
  DOWNSLOPE_INLINE void operator()(size_t at, V w, size_t ahead) const {
    if (means_) {
      in_own_type(at, w, ahead);
    } else if (!kIsDouble<T> && doubles_) {
      constexpr size_t kLanes = sizeof(V) / sizeof(T);
      for (size_t i = 0; i < kLanes; i += 8) prefetch(address_of(doubles_, (ahead + i) * 8));
      T values[kLanes];
      store(w, values);
      each(Fixed<kLanes>{}, [&, means = doubles_ + at](size_t i) DOWNSLOPE_LAMBDA {
        means[i] = blended(means[i], double(values[i]), weight_);
      });
    }
  }

  template <class V>
  DOWNSLOPE_INLINE void in_own_type(size_t at, V w, size_t ahead) const {
    prefetch(address_of(means_, ahead * sizeof(T)));
    store(blended(load<V>(means_ + at), w, own_weight_), means_ + at);
  }

 private:
  T* means_ = nullptr;
  double* doubles_ = nullptr;  // In place of those, where the weights are floats.
  double weight_;
  T own_weight_;
};

template <class T>
[[gnu::noinline]] void average_stretch(const Average<T> average, const Stretch& stretch,
                                       const T* w) {
  each_pack<T>(stretch.n, [&, at = stretch.at, ahead = stretch.ahead]<class V>(size_t i, V)
                              DOWNSLOPE_LAMBDA { average(at + i, load<V>(w + i), ahead + i); });
}

}  // namespace downslope::DOWNSLOPE_ISA
