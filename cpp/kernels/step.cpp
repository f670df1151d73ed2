// The optimizer step: one sweep that takes each block through every active stage.
#include "kernels/chunks.h"
#include "kernels/rules.h"
#include "kernels/stages.h"
#include "runtime/float_mode.h"

namespace downslope::DOWNSLOPE_ISA {
namespace {

// A copy of one block of one stream.
template <class T>
struct Snapshot {
  alignas(64) T values[kBlock];

  [[gnu::noinline]] void take(const T* x, size_t n) { copy(x, n, values); }

  [[gnu::noinline]] void restore_where_nonfinite(const T* gradient, T* x, size_t n) const {
    for (size_t i = 0; i < n; ++i) x[i] = is_finite(gradient[i]) ? x[i] : values[i];
  }
};

void flag_nonfinite(Job& job) { __atomic_store_n(&job.nonfinite, true, __ATOMIC_RELAXED); }

template <class T, class Rule>
[[gnu::noinline]] void sweep_share(const Pass& shared_pass, Job& shared_job, const Share share,
                                   const Rule rule) {
  constexpr int kStates = Rule::kInfo.states;
  constexpr bool kAdaptive = Rule::kInfo.adaptive;
  // Local copies cannot alias the arrays, so they stay in registers.
  const Pass pass = shared_pass;
  const Job& job = shared_job;
  const Group& group = *job.group;
  const Stream<T> gradient{job.gradient}, weights{job.weights};
  const Stream<T> state[] = {{job.state[0]}, {job.state[1]}, {job.state[2]}};
  const PrepareGradient<T> prepare(pass, group);
  const T keep = T(1 - group.lr * group.decoupled_decay);
  const T l1 = job.threshold_in_sweep ? T(rule.gain * group.l1) : 0;
  const Bounds bounds = job.bounds;
  T* const proposal = static_cast<T*>(job.proposal);
  const Average<T> average(job);
  const RoundingNoise rounding(job);
  const bool narrow =
      job.state[0].storage != Storage::native || job.weights.storage != Storage::native;
  const bool prefetch = share.streams || job.rows;
  if (share.first == 0) {
    shared_job.carry = rule.carry;
    shared_job.threshold = rule.gain * group.l1;
  }

  alignas(64) T spare_gradient[kBlock], spare_weights[kBlock], spare_state[kMostStates][kBlock];
  alignas(64) T prepared[kBlock], metric[kBlock];
  Snapshot<T> old_weights, old_state[kMostStates];

  for (size_t chunk = share.first; chunk < share.last; ++chunk) {
    Tally tally{};
    each_block_of<T>(job, chunk,
                     [&](size_t at, size_t from, auto n, size_t ahead) DOWNSLOPE_LAMBDA {
                       if (prefetch) {
                         gradient.prefetch(from + kPrefetchBytes / sizeof(T));
                         weights.prefetch(ahead);
                         for (int k = 0; k < kStates; ++k) state[k].prefetch(ahead);
                         average.prefetch(ahead);
                       }
                       const T* const raw = gradient.load(from, n, spare_gradient);
                       T* w = weights.load(at, n, spare_weights);
                       if (proposal) {
                         copy(w, n, proposal + from);
                         w = proposal + from;
                       }
                       T* s[] = {spare_state[0], spare_state[1], spare_state[2]};
                       for (int k = 0; k < kStates; ++k)
                         s[k] = state[k].load(at, n, spare_state[k]);

                       // Bad entries take the step with the rest, and are put back afterwards.
                       const bool bad = pass.guard && !all_finite(raw, n);
                       if (bad || pass.track_step) old_weights.take(w, n);
                       if (bad) [[unlikely]] {
                         for (int k = 0; k < kStates; ++k) old_state[k].take(s[k], n);
                       }
                       if (pass.track_gradient)
                         tally.gradient = tally.gradient + squared_length(raw, n);

                       const T* const g = prepare(raw, w, n, prepared);
                       each(n, [&](size_t i) DOWNSLOPE_LAMBDA {
                         const T weight = w[i];
                         const Move<T> move = rule(g[i], s[0][i], s[1][i], s[2][i]);
                         w[i] = mul_add(keep, weight, -move.step);
                         if constexpr (kAdaptive) metric[i] = move.metric;
                       });
                       if (l1 != 0) threshold<kAdaptive>(w, metric, n, l1);
                       if (bounds.active) confine(bounds, at, n, w, w);

                       if (bad) [[unlikely]] {
                         flag_nonfinite(shared_job);
                         old_weights.restore_where_nonfinite(raw, w, n);
                         for (int k = 0; k < kStates; ++k)
                           old_state[k].restore_where_nonfinite(raw, s[k], n);
                       }
                       const std::uint64_t noise = narrow ? rounding.at(at) : 0;
                       for (int k = 0; k < kStates; ++k)
                         state[k].store(at, n, s[k], noise >> (16 * (k + 1)));
                       if (proposal) {
                         if constexpr (kAdaptive)
                           store_metric(metric, n, static_cast<T*>(job.metric) + from);
                         return;
                       }
                       if (pass.track_step)
                         tally.step = tally.step + squared_distance(w, old_weights.values, n);
                       average(at, n, w);
                       weights.store(at, n, w, noise);
                     });
    if (pass.track_step) share.tallies[chunk] = tally;
  }
}

template <class T>
void measure_share(Job& job, const Share share) {
  const Stream<T> gradient{job.gradient};
  alignas(64) T spare[kChunk];
  for (size_t chunk = share.first; chunk < share.last; ++chunk) {
    const size_t from = chunk * kChunk, n = min(kChunk, job.count - from);
    const SumOfSquares squares = squared_length(gradient.load(from, n, spare), n);
    if (!is_finite(squares.plain + squares.huge)) flag_nonfinite(job);
    share.tallies[chunk] = {squares, {}};
  }
}

template <class T>
void settle_share(const Pass& pass, const Job& job, const Share share) {
  const Stream<T> weights{job.weights};
  const T* const proposal = job.gradient.data ? static_cast<T*>(job.proposal) : nullptr;
  const Average<T> average(job);
  const RoundingNoise rounding(job);
  alignas(64) T spare[kBlock];
  for (size_t chunk = share.first; chunk < share.last; ++chunk) {
    Tally tally{};
    each_block_of<T>(job, chunk, [&](size_t at, size_t from, auto n, size_t) DOWNSLOPE_LAMBDA {
      T* const w = weights.load(at, n, spare);
      if (proposal) {
        if (pass.track_step) tally.step = tally.step + squared_distance(proposal + from, w, n);
        copy(proposal + from, n, w);
        weights.store(at, n, w, rounding.at(at));
      }
      average(at, n, w);
    });
    share.tallies[chunk] = tally;
  }
}

template <class T>
void sweep_with_rule(const Pass& pass, Job& job, const Share share) {
  AllRules<T>::visit(*job.group, *job.clock,
                     [&](const auto& rule) { sweep_share<T>(pass, job, share, rule); });
}

Tally measure(const Pass& pass) {
  return each_share(pass, true, [](Job& job, Share share) {
    job.is_double ? measure_share<double>(job, share) : measure_share<float>(job, share);
  });
}

Tally sweep(const Pass& pass) {
  return each_share(pass, pass.track_step, [&](Job& job, Share share) {
    const FlushSubnormals flush;
    job.is_double ? sweep_with_rule<double>(pass, job, share)
                  : sweep_with_rule<float>(pass, job, share);
  });
}

Tally settle(const Pass& pass) {
  return each_share(pass, pass.track_step, [&](Job& job, Share share) {
    const FlushSubnormals flush;
    job.is_double ? settle_share<double>(pass, job, share) : settle_share<float>(pass, job, share);
  });
}

}  // namespace

constinit const StepKernels step_kernels_table{AllRules<float>::kInfo, AllRules<float>::kCount,
                                               measure, sweep, settle};

}  // namespace downslope::DOWNSLOPE_ISA
