// Gives rows the decay, the soft threshold and the averaging of the steps that passed them over.
#pragma once

#include "kernels/chunks.h"
#include "kernels/rule_parts.h"

namespace downslope::DOWNSLOPE_ISA {

// What an entry added to the average before the threshold took it to zero, some time after `stamp`.
// That is what it would have added had it gone on through zero, less the part from there on.
inline double added_until_zero(const CatchUp& rows, std::uint32_t stamp, double size,
                               double metric) {
  const MissedSteps& all = rows.since[stamp];
  const auto left_at = [&](std::uint32_t time) {  // Times the decay that follows.
    return abs(all.keep) * size - (all.threshold - rows.since[time].threshold) * metric;
  };
  std::uint32_t last = stamp;  // At which it was not yet zero.
  for (std::uint32_t gone = rows.now; gone - last > 1;) {
    const std::uint32_t middle = last + (gone - last) / 2;
    (left_at(middle) > 0 ? last : gone) = middle;
  }
  if (last == stamp) return 0;
  const MissedSteps& later = rows.since[last];
  return all.mean_weight * size - later.mean_weight * left_at(last) / later.keep -
         (all.mean_threshold - later.mean_threshold) * metric;
}

template <class Mean, class T>
void catch_up_means(const CatchUp& rows, std::uint32_t stamp, const T* w, const T* metric, size_t n,
                    Mean* mean) {
  const MissedSteps missed = rows.since[stamp];
  if (missed.threshold == 0) {
    return each(n, [=](size_t i) DOWNSLOPE_LAMBDA {
      mean[i] = Mean(missed.mean_keep * mean[i] + missed.mean_weight * w[i]);
    });
  }
  for (size_t i = 0; i < n; ++i) {
    const double decayed = missed.keep * w[i], sign = copysign(1.0, decayed);
    double added = 0;
    if (abs(decayed) > missed.threshold * metric[i]) {
      added = missed.mean_weight * w[i] - sign * missed.mean_threshold * metric[i];
    } else if (w[i] != 0) {
      added = sign * added_until_zero(rows, stamp, abs(w[i]), metric[i]);
    }
    mean[i] = Mean(missed.mean_keep * mean[i] + added);
  }
}

// `metric_at(at, n, out)` gives the rule's metric there, which stood still in those steps.
template <class T, class Metric>
void catch_up_rows(const Job& job, const CatchUp& rows, size_t first, size_t last,
                   Metric metric_at) {
  const Stream<T> weights{job.weights};
  const RoundingNoise rounding(job);
  alignas(64) T spare[kBlock], metric[kBlock];
  for (size_t k = first; k < last; ++k) {
    const size_t row = rows.listed ? size_t(rows.listed[k]) : k;
    if (rows.listed) {
      weights.prefetch_block(rows.listed[min(k + kPrefetchRows, last - 1)] * rows.width);
    }
    const std::uint32_t stamp = rows.stamps[row];
    if (stamp == rows.now) continue;
    rows.stamps[row] = rows.now;
    const MissedSteps missed = rows.since[stamp];
    for (size_t at = row * rows.width, end = at + rows.width; at < end; at += kBlock) {
      const size_t n = min(kBlock, end - at);
      const Stretch stretch{at, at, n, at};
      T* const w = weights.load(stretch, spare);
      if (missed.threshold != 0) metric_at(at, n, metric);
      if (job.average && job.average_is_double) {
        catch_up_means(rows, stamp, w, metric, n, static_cast<double*>(job.average) + at);
      } else if (job.average) {
        catch_up_means(rows, stamp, w, metric, n, static_cast<T*>(job.average) + at);
      }
      if (missed.threshold != 0) {
        each(n, [&](size_t i) DOWNSLOPE_LAMBDA {
          w[i] = T(soft_threshold(missed.keep * w[i], missed.threshold * metric[i]));
        });
      } else {
        each(n, [&](size_t i) DOWNSLOPE_LAMBDA { w[i] = T(missed.keep * w[i]); });
      }
      weights.store(stretch, w, rounding.of_weights(job.weights, at, n, w[0]));
    }
  }
}

template <class T>
DOWNSLOPE_INLINE void fill(T* out, size_t n, T value) {
  each(n, [=](size_t i) DOWNSLOPE_LAMBDA { out[i] = value; });
}

template <class T>
struct UnitMetric {
  void operator()(size_t, size_t n, T* out) const { fill(out, n, T(1)); }
};

template <class T, class Rule>
auto metric_of(const Job& job, const Rule& rule) {
  if constexpr (!Rule::kInfo.rests || !Rule::kInfo.adaptive) {
    return UnitMetric<T>();
  } else if constexpr (Rule::kInfo.factors == Factors::rows) {
    return [&](size_t at, size_t n, T* out) {
      const T state = static_cast<T*>(job.matrices.row_state)[at / job.matrices.width];
      fill(out, n, rule.row_factor(state, 0));
    };
  } else {
    return [&](size_t at, size_t n, T* out) {
      const T* const state =
          Stream<T>{job.state[0]}.load(stretch_at(job.code_width, at, at + n), out);
      each(n, [&](size_t i) DOWNSLOPE_LAMBDA {
        T r = state[i];
        out[i] = 1 / rule(T(0), r, r, r).denominator;
      });
    };
  }
}

}  // namespace downslope::DOWNSLOPE_ISA
