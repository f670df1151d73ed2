// The stages that run before and after the rule. Each is one loop over a block.
#pragma once

#include "kernels/reduce.h"
#include "kernels/storage.h"

namespace downslope::DOWNSLOPE_ISA {

// A finite sum clears all its terms, at one instruction a vector.
template <class T, class Count>
DOWNSLOPE_INLINE bool has_nonfinite(const T* x, Count n) {
  const T total = fold<128 / sizeof(T)>(
      n, T(-0.0), [=](size_t i) DOWNSLOPE_LAMBDA { return x[i]; },
      [](T a, T b) DOWNSLOPE_LAMBDA { return a + b; });
  return !is_finite(total) && !all_finite(x, n);
}

// `maximize`, both kinds of clipping and coupled weight decay. The gradient itself is not written.
template <class T>
class PrepareGradient {
 public:
  PrepareGradient(const Pass& pass, const Group& group)
      : scale_(pass.gradient_norm, pass.clip_norm),
        limit_(group.clip_value),
        decay_(group.weight_decay) {
    if (group.maximize) scale_.first = -scale_.first;
    clips_ = scale_.second != 1 || limit_ < kInfinity<T>;
  }

  template <class Count>
  DOWNSLOPE_INLINE const T* operator()(const T* g, const T* w, Count n, T* out) const {
    if (clips_) {
      each(n, [&](size_t i) DOWNSLOPE_LAMBDA { out[i] = clamp(scale_(g[i]), -limit_, limit_); });
      g = out;
    } else if (scale_.first != 1) {  // The usual clip_norm, in a quarter of the arithmetic.
      each(n, [&](size_t i) DOWNSLOPE_LAMBDA { out[i] = scale_.first * g[i]; });
      g = out;
    }
    if (decay_ != 0) {
      each(n, [&](size_t i) DOWNSLOPE_LAMBDA { out[i] = mul_add(decay_, w[i], g[i]); });
      g = out;
    }
    return g;
  }

  bool only_scales() const { return !clips_ && decay_ == 0; }
  T factor() const { return scale_.first; }

 private:
  Shrink<T> scale_;
  T limit_, decay_;
  bool clips_;
};

// The proximal step of `l1`, in the rule's metric.
template <bool Adaptive, class T, class Count>
DOWNSLOPE_INLINE void threshold(T* w, const T* denominator, Count n, T amount) {
  each(n, [=](size_t i) DOWNSLOPE_LAMBDA {
    w[i] = soft_threshold(w[i], Adaptive ? amount / denominator[i] : amount);
  });
}

// Projection onto a box, which is the same in every diagonal metric.
template <class T, class Count>
DOWNSLOPE_INLINE void confine(const Bounds& bounds, size_t at, Count n, const T* x, T* out) {
  if (bounds.lowers) {
    const T* lowers = static_cast<const T*>(bounds.lowers) + at;
    const T* uppers = static_cast<const T*>(bounds.uppers) + at;
    each(n, [=](size_t i) DOWNSLOPE_LAMBDA { out[i] = clamp(x[i], lowers[i], uppers[i]); });
  } else {
    const T lower = T(bounds.lower), upper = T(bounds.upper);
    each(n, [=](size_t i) DOWNSLOPE_LAMBDA { out[i] = clamp(x[i], lower, upper); });
  }
}

// Keeps the metric for a later projection, which divides by it. Entries whose state has overflowed,
// or whose gradient was not finite, get a metric that all but pins them.
template <class T, class Count>
DOWNSLOPE_INLINE void store_metric(const T* denominator, Count n, T* out) {
  constexpr T kLeast = T(kIsDouble<T> ? 1e-150 : 1e-30);
  each(n, [=](size_t i) DOWNSLOPE_LAMBDA {
    const T metric = 1 / denominator[i];
    out[i] = metric > kLeast ? min(metric, 1 / kLeast) : kLeast;
  });
}

// The mean that a rule keeps of the weights. With a weight of 1, it is a copy.
template <class T, class Count>
DOWNSLOPE_INLINE void own_average(T* mean, Count n, const T* w, T weight) {
  if (weight == 1) return copy(w, n, mean);
  each(n, [=](size_t i) DOWNSLOPE_LAMBDA { mean[i] = mul_add(weight, w[i] - mean[i], mean[i]); });
}

// mean += weight · (w - mean). Every kind of average is a sequence of these weights.
template <class T>
class Average {
 public:
  explicit Average(const Job& job)
      : means_(job.group->average_weight == 0 ? nullptr : job.average),
        is_double_(job.average_is_double),
        weight_(job.group->average_weight) {}

  template <class Count>
  DOWNSLOPE_INLINE void operator()(size_t at, Count n, const T* w) const {
    if (!means_) return;
    if (kIsDouble<T> || is_double_) return blend(static_cast<double*>(means_) + at, n, w);
    blend(static_cast<T*>(means_) + at, n, w);
  }

  DOWNSLOPE_INLINE void prefetch(size_t at) const {
    if (!means_) return;
    const Buffer buffer{means_, Storage::native};
    is_double_ ? Stream<double>{buffer}.prefetch(at) : Stream<float>{buffer}.prefetch(at);
  }

  void add_to(Lookahead& lookahead) const { lookahead.add(means_, is_double_ ? 8 : sizeof(T)); }

 private:
  template <class Mean, class Count>
  DOWNSLOPE_INLINE void blend(Mean* mean, Count n, const T* w) const {
    const Mean weight = Mean(weight_);
    each(n, [=](size_t i) DOWNSLOPE_LAMBDA { mean[i] = mul_add(weight, w[i] - mean[i], mean[i]); });
  }

  void* means_;
  bool is_double_;
  double weight_;
};

}  // namespace downslope::DOWNSLOPE_ISA
