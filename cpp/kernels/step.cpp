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

// A finite sum clears all its terms, at one instruction a vector.
template <class T, class Count>
DOWNSLOPE_INLINE bool has_nonfinite(const T* x, Count n) {
  const T total = fold<128 / sizeof(T)>(
      n, T(-0.0), [=](size_t i) DOWNSLOPE_LAMBDA { return x[i]; },
      [](T a, T b) DOWNSLOPE_LAMBDA { return a + b; });
  return !is_finite(total) && !all_finite(x, n);
}

void flag_nonfinite(Job& job) { __atomic_store_n(&job.nonfinite, true, __ATOMIC_RELAXED); }

// Whether a job needs none of the stages that most steps do without.
bool is_plain(const Pass& pass, const Job& job) {
  bool native = job.gradient.storage == Storage::native && job.weights.storage == Storage::native;
  for (const Buffer& state : job.state) native = native && state.storage == Storage::native;
  return native && !job.rows && !job.proposal && !job.bounds.active && job.group->l1 == 0 &&
         !pass.track_step;
}

// Takes blocks of one job through the stages. With `Plain`, the compiler knows that is_plain holds,
// which frees the registers and branches that the other stages would take from the rule.
template <class T, class Rule, bool Plain>
class Sweep {
 public:
  DOWNSLOPE_INLINE Sweep(const Pass& pass, Job& job, const Rule& rule, bool streams)
      : job_(job),
        rule_(rule),
        gradient_(stream(job.gradient)),
        weights_(stream(job.weights)),
        state_{stream(job.state[0]), stream(job.state[1]), stream(job.state[2])},
        prepare_(pass, *job.group),
        average_(job),
        rounding_(job),
        keep_(T(1 - job.group->lr * job.group->decoupled_decay)),
        l1_(!Plain && job.threshold_in_sweep ? T(max(rule.gain, 0.0) * job.group->l1) : 0),
        proposal_(Plain ? nullptr : static_cast<T*>(job.proposal)),
        guard_(pass.guard),
        track_(!Plain && pass.track_step),
        measure_(!Plain && pass.track_gradient),
        prefetch_(streams || job.rows) {}

  template <class Count>
  DOWNSLOPE_INLINE void operator()(size_t at, size_t from, Count n, size_t ahead,
                                   Tally& tally) const {
    alignas(64) T spare_gradient[kBlock], spare_weights[kBlock], spare_state[kMostStates][kBlock];
    alignas(64) T prepared[kBlock], denominator[kBlock];
    Snapshot<T> old_weights, old_state[kMostStates];

    if (prefetch_) {
      gradient_.prefetch(from + kPrefetchBytes / sizeof(T));
      weights_.prefetch(ahead);
      for (int k = 0; k < kStates; ++k) state_[k].prefetch(ahead);
      average_.prefetch(ahead);
    }
    const T* const raw = gradient_.load(from, n, spare_gradient);
    T* w = weights_.load(at, n, spare_weights);
    if (proposal_) {
      copy(w, n, proposal_ + from);
      w = proposal_ + from;
    }
    T* s[] = {spare_state[0], spare_state[1], spare_state[2]};
    for (int k = 0; k < kStates; ++k) s[k] = state_[k].load(at, n, spare_state[k]);

    // Bad entries take the step with the rest, and are put back afterwards.
    const bool bad = __builtin_expect(guard_ && has_nonfinite(raw, n), false);
    if (bad || track_) old_weights.take(w, n);
    if (bad) {
      for (int k = 0; k < kStates; ++k) old_state[k].take(s[k], n);
    }
    if (measure_) tally.gradient = tally.gradient + squared_length(raw, n);

    const T* const g = prepare_(raw, w, n, prepared);
    each(n, [&](size_t i) DOWNSLOPE_LAMBDA {
      const T weight = w[i];
      const Move<T> move = rule_(g[i], s[0][i], s[1][i], s[2][i]);
      w[i] = mul_add(keep_, weight, -move.step);
      if constexpr (kAdaptive && !Plain) denominator[i] = move.denominator;
    });
    if constexpr (!Plain) {
      if (l1_ != 0) threshold<kAdaptive>(w, denominator, n, l1_);
      if (job_.bounds.active) confine(job_.bounds, at, n, w, w);
    }

    if (bad) {
      flag_nonfinite(job_);
      old_weights.restore_where_nonfinite(raw, w, n);
      for (int k = 0; k < kStates; ++k) old_state[k].restore_where_nonfinite(raw, s[k], n);
    }
    const std::uint64_t noise = rounding_.at(at);
    for (int k = 0; k < kStates; ++k) state_[k].store(at, n, s[k], noise >> (16 * (k + 1)));
    if (proposal_) {
      if constexpr (kAdaptive) store_metric(denominator, n, static_cast<T*>(job_.metric) + from);
      return;
    }
    if (track_) tally.step = tally.step + squared_distance(w, old_weights.values, n);
    average_(at, n, w);
    weights_.store(at, n, w, noise);
  }

 private:
  static constexpr int kStates = Rule::kInfo.states;
  static constexpr bool kAdaptive = Rule::kInfo.adaptive;

  DOWNSLOPE_INLINE static Stream<T> stream(Buffer buffer) {
    return {{buffer.data, Plain ? Storage::native : buffer.storage}};
  }

  Job& job_;
  Rule rule_;
  Stream<T> gradient_, weights_, state_[kMostStates];
  PrepareGradient<T> prepare_;
  Average<T> average_;
  RoundingNoise rounding_;
  T keep_, l1_;
  T* proposal_;
  bool guard_, track_, measure_, prefetch_;
};

// Sweeps whole blocks of a plain job, from `begin` towards `end`. Returns where it stopped.
template <class T, class Rule>
[[gnu::noinline]] size_t sweep_plain(const Pass& pass, Job& job, const Rule& rule, bool streams,
                                     size_t begin, size_t end) {
  const Sweep<T, Rule, true> sweep(pass, job, rule, streams);
  Tally unused{};
  for (; end - begin >= kBlock; begin += kBlock) {
    sweep(begin, begin, Fixed<kBlock>{}, begin + kPrefetchBytes / sizeof(T), unused);
  }
  return begin;
}

template <class T, class Rule>
[[gnu::noinline]] void sweep_any(const Pass& pass, Job& job, const Rule& rule, const Share share,
                                 size_t begin, size_t end) {
  const Sweep<T, Rule, false> sweep(pass, job, rule, share.streams);
  for (size_t chunk = begin / kChunk; chunk * kChunk < end; ++chunk) {
    Tally tally{};
    each_block_of<T>(job, max(begin, chunk * kChunk), min(end, (chunk + 1) * kChunk),
                     [&](size_t at, size_t from, auto n, size_t ahead)
                         DOWNSLOPE_LAMBDA { sweep(at, from, n, ahead, tally); });
    if (pass.track_step) share.tallies[chunk] = tally;
  }
}

template <class T, class Rule>
void sweep_share(const Pass& pass, Job& job, const Share share, const Rule& rule) {
  if (share.first == 0) {
    job.carry = rule.carry;
    job.threshold = max(rule.gain, 0.0) * job.group->l1;
  }
  size_t begin = share.first * kChunk;
  const size_t end = min(job.count, share.last * kChunk);
  if (is_plain(pass, job)) {
    // NumPy aligns to 16 bytes, so wide accesses would straddle cache lines. Step up to the first.
    const size_t head = -reinterpret_cast<std::uintptr_t>(job.weights.data) % 64 / sizeof(T);
    if (head > 0 && end - begin >= kChunk) {
      sweep_any<T>(pass, job, rule, share, begin, begin + head);
      begin += head;
    }
    begin = sweep_plain<T>(pass, job, rule, share.streams, begin, end);
  }
  if (begin < end) sweep_any<T>(pass, job, rule, share, begin, end);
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
    const size_t begin = chunk * kChunk, end = min(job.count, begin + kChunk);
    each_block_of<T>(job, begin, end, [&](size_t at, size_t from, auto n, size_t) DOWNSLOPE_LAMBDA {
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
  const FlushSubnormals flush;
  return each_share(pass, pass.track_step, [&](Job& job, Share share) {
    job.is_double ? sweep_with_rule<double>(pass, job, share)
                  : sweep_with_rule<float>(pass, job, share);
  });
}

Tally settle(const Pass& pass) {
  const FlushSubnormals flush;
  return each_share(pass, pass.track_step, [&](Job& job, Share share) {
    job.is_double ? settle_share<double>(pass, job, share) : settle_share<float>(pass, job, share);
  });
}

}  // namespace

constinit const StepKernels step_kernels_table{AllRules<float>::kInfo, AllRules<float>::kCount,
                                               measure, sweep, settle};

}  // namespace downslope::DOWNSLOPE_ISA
