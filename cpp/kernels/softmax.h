// Cross-entropy of logits, a few rows at a time.
#pragma once

#include "kernels/elementary.h"
#include "kernels/reduce.h"

namespace downslope::DOWNSLOPE_ISA {

constexpr size_t kSoftmaxRows = 64;
constexpr size_t kSoftmaxValues = 2048;

// How many rows one call of `softmax_rows` takes.
DOWNSLOPE_INLINE size_t softmax_tile(size_t classes) {
  return clamp<size_t>(kSoftmaxValues / classes, 1, kSoftmaxRows);
}

// Writes each row's loss, ln Σ exp(z) - z[label], and unless `gradient` is null, scales[row] times
// softmax(z) - onehot(label). `gradient` may be `logits`.
//
// Short rows share one loop over all their exponentials. The label's own term is left out of the
// sum, so a confident, correct row keeps its tiny loss and gradient to full relative precision.
template <class T>
void softmax_rows(const T* logits, const std::int64_t* labels, size_t rows, size_t classes,
                  const T* scales, T* losses, T* gradient) {
  alignas(64) T spare[kSoftmaxValues];
  T top[kSoftmaxRows], own[kSoftmaxRows], others[kSoftmaxRows], own_exp[kSoftmaxRows];
  for (size_t r = 0; r < rows; ++r) {
    const T* const z = logits + r * classes;
    top[r] = largest<T>(classes, [=](size_t k) DOWNSLOPE_LAMBDA { return z[k]; });
    own[r] = z[labels[r]] - top[r];
  }
  double sums[kSoftmaxRows] = {};
  for (size_t first = 0; first < classes; first += kSoftmaxValues) {  // Once, unless rows == 1.
    const size_t width = min(kSoftmaxValues, classes - first);
    T* const e = gradient ? gradient + first : spare;
    for (size_t r = 0; r < rows; ++r) {
      const T *const z = logits + r * classes + first, shift = top[r];
      each(width, [=](size_t k) DOWNSLOPE_LAMBDA { e[r * width + k] = z[k] - shift; });
      if (size_t(labels[r]) - first < width) e[r * width + labels[r] - first] = -kInfinity<T>;
    }
    each(rows * width, [=](size_t i) DOWNSLOPE_LAMBDA { e[i] = exp_finite(e[i]); });
    for (size_t r = 0; r < rows; ++r) {
      sums[r] += sum(width, [=](size_t k) DOWNSLOPE_LAMBDA { return e[r * width + k]; });
    }
  }
  each(rows, [&](size_t r) DOWNSLOPE_LAMBDA {
    others[r] = T(sums[r]);
    own_exp[r] = exp_finite(own[r]);
    // The sum is at least 1, from the largest logit, which is the label's or among the others.
    const T above_one = own[r] == 0 ? others[r] : (others[r] - 1) + own_exp[r];
    losses[r] = log1p_nonnegative(above_one) - own[r];
  });
  for (size_t r = 0; gradient && r < rows; ++r) {
    T* const g = gradient + r * classes;
    const T scale = scales[r] / (others[r] + own_exp[r]);
    const bool ignored = scales[r] == 0;
    each(classes, [=](size_t k) DOWNSLOPE_LAMBDA { g[k] = ignored ? 0 : g[k] * scale; });
    g[labels[r]] = ignored ? 0 : -others[r] * scale;
  }
}

}  // namespace downslope::DOWNSLOPE_ISA
