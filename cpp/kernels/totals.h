// The pass of a rule with Trial::totals, which takes two sums over all of an optimizer's arrays.
#pragma once

#include "kernels/reductions.h"

namespace downslope::DOWNSLOPE_ISA {

// The rule has two arrays of its own for this, with a value for every `stride`th entry. Each tally
// takes the two sums, as its plain parts.
template <class T, class Rule>
void add_up_share(const Pass& pass, const Job& job, const Rule rule, const Share share) {
  const Stream<T> weights{job.weights};
  T *const first = static_cast<T*>(job.inner[0].data), *const second =
                                                           static_cast<T*>(job.inner[1].data);
  PreparedGradient<T> gradient(pass, job);
  Spare<T> spare, terms[2];
  for (size_t chunk = share.first; chunk < share.last; ++chunk) {
    Tally tally{};
    const size_t end = min(job.count, (chunk + 1) * kChunk);
    for (size_t at = chunk * kChunk; at < end; at += kStretch) {
      const Stretch stretch = stretch_at(0, at, end);
      const T* const w = weights.load(stretch, spare.values);
      const T* const g = gradient.load(stretch, w);
      const size_t own = divide_up(at, rule.stride),
                   n = divide_up(at + stretch.n, rule.stride) - own;
      const auto take = [&](auto stride) DOWNSLOPE_LAMBDA {
        if (rule.is_first) {
          for (size_t k = 0; k < n; ++k) second[own + k] = w[(own + k) * stride - at];
        }
        each(n, [&](size_t k) DOWNSLOPE_LAMBDA {
          const size_t i = (own + k) * stride - at;
          rule.add_up(g[i], w[i], first[own + k], second[own + k], terms[0].values[k],
                      terms[1].values[k]);
        });
      };
      rule.stride == 1 ? take(Fixed<1>{}) : take(rule.stride);
      const auto total = [&](const T* x) {
        return sum(n, [=](size_t k) DOWNSLOPE_LAMBDA { return double(x[k]); });
      };
      tally.gradient.plain += total(terms[0].values), tally.step.plain += total(terms[1].values);
    }
    share.tallies[chunk] = tally;
  }
}

}  // namespace downslope::DOWNSLOPE_ISA
