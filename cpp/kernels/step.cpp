// The optimizer step: one sweep that takes each block through every active stage.
#include "kernels/catch_up.h"
#include "kernels/lean_sweep.h"
#include "kernels/reducing_rules.h"
#include "kernels/reductions.h"
#include "runtime/float_mode.h"

namespace downslope::DOWNSLOPE_ISA {
namespace {

// A copy of a part of one stream.
template <class T, size_t Length>
struct Snapshot {
  alignas(64) T values[Length];

  [[gnu::noinline]] void take(const T* x, size_t n) { copy(x, n, values); }

  [[gnu::noinline]] void restore_where_nonfinite(const T* gradient, T* x, size_t n) const {
    for (size_t i = 0; i < n; ++i) x[i] = is_finite(gradient[i]) ? x[i] : values[i];
  }
};

void flag_nonfinite(Job& job) { __atomic_store_n(&job.nonfinite, true, __ATOMIC_RELAXED); }

// Whether a job needs none of the stages that most steps do without.
bool has_usual_stages(const Pass& pass, const Job& job) {
  return !job.rows && !job.proposal && !job.bounds.active && job.group->l1 == 0 && !pass.track_step;
}

bool is_plain(const Pass& pass, const Job& job) {
  bool native = job.gradient.storage == Storage::native && job.weights.storage == Storage::native;
  for (const Buffer& state : job.state) native = native && state.storage == Storage::native;
  return native && has_usual_stages(pass, job);
}

// The rule's own stage: some weights and their state take their move.
template <bool KeepsDenominator, class T, class Rule, class Count>
DOWNSLOPE_INLINE void move_block(const Rule& rule, const Given<T, Rule>& source, size_t from,
                                 Count n, T keep, const T* g, T* w, T* const* state,
                                 T* denominator) {
  alignas(64) T spare[kBlock];
  const T* const given = source.load(from, n, spare);
  T *const first = state[0], *const second = state[1], *const third = state[2];
  each(n, [&](size_t i) DOWNSLOPE_LAMBDA {
    const T weight = w[i];
    const Site<T> site{weight, Given<T, Rule>::kExists ? given[i] : 0};
    const Move<T> move = move_by(rule, g[i], first[i], second[i], third[i], site);
    w[i] = mul_add(keep, weight, -move.step);
    if constexpr (KeepsDenominator) denominator[i] = move.denominator;
  });
}

// Any rule, behind a pointer. The stages that most steps do without are then compiled once, and not
// once for each rule, at the price of a call for each stretch.
template <class T>
struct AnyRule : Response {
  static constexpr RuleInfo kInfo{"any"};
  RuleInfo info;
  const void* rule;
  void (*move)(const void* rule, const Job&, size_t from, size_t n, T keep, const T* g, T* w,
               T* const* state, T* denominator, Prefetch);

  template <class Rule>
  explicit AnyRule(const Rule* own)
      : Response(*own), info(Rule::kInfo), rule(own), move(move_as<Rule>) {}

  template <class Rule>
  static void move_as(const void* rule, const Job& job, size_t from, size_t n, T keep, const T* g,
                      T* w, T* const* state, T* denominator, Prefetch prefetch) {
    const Rule own = *static_cast<const Rule*>(rule);  // A copy, which no store can alias.
    const Given<T, Rule> given(job);
    each_block<kBlock>(0, n, [&](size_t at, auto count) DOWNSLOPE_LAMBDA {
      prefetch(at);
      T* const part[] = {state[0] + at, state[1] + at, state[2] + at};
      move_block<Rule::kInfo.adaptive>(own, given, from + at, count, keep, g + at, w + at, part,
                                       denominator + at);
    });
  }
};

// Takes parts of one job through the stages. With a rule other than AnyRule, the compiler knows
// that is_plain holds, which frees the registers and branches that other stages would take, and
// the parts are single blocks. Otherwise they are stretches, which repay the choice of each stage.
template <class T, class Rule>
class Sweep {
  static constexpr bool kPlain = !std::is_same_v<Rule, AnyRule<T>>;
  static constexpr size_t kLength = kPlain ? kBlock : kStretch;

 public:
  DOWNSLOPE_INLINE Sweep(const Pass& pass, Job& job, const Rule& rule, bool streams)
      : job_(job),
        rule_(rule),
        gradient_(stream(job.gradient)),
        weights_(stream(job.weights)),
        state_{stream(job.state[0]), stream(job.state[1]), stream(job.state[2])},
        given_(job),
        prepare_(pass, *job.group),
        average_(job),
        rounding_(job),
        keep_(share_kept<T>(job, rule)),
        l1_(!kPlain && job.threshold_in_sweep ? T(max(rule.gain, 0.0) * job.group->l1) : 0),
        proposal_(kPlain ? nullptr : static_cast<T*>(job.proposal)),
        guard_(pass.guard),
        track_(!kPlain && pass.track_step),
        measure_(!kPlain && pass.track_gradient),
        prefetch_(streams || job.rows) {}

  // For a sweep that is not plain, before it starts. The stages are the rule and each codec's
  // store.
  void look_ahead_with(Lookahead& lookahead) {
    lookahead_ = &lookahead;
    if (!prefetch_) return;
    int stages = 1 + has_codec(weights_);
    if (!job_.rows) gradient_.add_to(lookahead);
    weights_.add_to(lookahead);
    for (int k = 0; k < info().states; ++k) {
      state_[k].add_to(lookahead);
      stages += has_codec(state_[k]);
    }
    average_.add_to(lookahead);
    lookahead.divide_among(stages);
  }

  template <class Count>
  DOWNSLOPE_INLINE void operator()(size_t at, size_t from, Count n, size_t ahead,
                                   Tally& tally) const {
    alignas(64) T spare_gradient[kLength], spare_weights[kLength],
        spare_state[kMostStates][kLength];
    alignas(64) T prepared[kLength], denominator[kLength];
    Snapshot<T, kLength> old_weights, old_state[kMostStates];

    if (kPlain && prefetch_) {
      gradient_.prefetch(ahead);
      weights_.prefetch(ahead);
      for (int k = 0; k < info().states; ++k) state_[k].prefetch(ahead);
      average_.prefetch(ahead);
    }
    int stage = 0;
    const auto next_prefetch = [&](const Stream<T>& stream) DOWNSLOPE_LAMBDA {
      return has_codec(stream) ? lookahead_->part(++stage, ahead) : Prefetch{};
    };
    const T* const raw = gradient_.load(from, n, spare_gradient);
    T* w = weights_.load(at, n, spare_weights);
    if (!kPlain && proposal_) {
      copy(w, n, proposal_ + from);
      w = proposal_ + from;
    }
    T* s[] = {spare_state[0], spare_state[1], spare_state[2]};
    for (int k = 0; k < info().states; ++k) s[k] = state_[k].load(at, n, spare_state[k]);

    // Bad entries take the step with the rest, and are put back afterwards.
    const bool bad = __builtin_expect(guard_ && has_nonfinite(raw, n), false);
    if (bad || track_) old_weights.take(w, n);
    if (bad) {
      for (int k = 0; k < info().states; ++k) old_state[k].take(s[k], n);
    }
    if (measure_) tally.gradient = tally.gradient + squared_length(raw, n);

    const T* const g = prepare_(raw, w, n, prepared);
    if constexpr (kPlain) {
      move_block<false>(rule_, given_, from, n, keep_, g, w, s, denominator);
    } else {
      rule_.move(rule_.rule, job_, from, n, keep_, g, w, s, denominator,
                 lookahead_->part(0, ahead));
      if (l1_ != 0) {
        info().adaptive ? threshold<true>(w, denominator, n, l1_)
                        : threshold<false>(w, denominator, n, l1_);
      }
      if (job_.bounds.active) confine(job_.bounds, at, n, w, w);
    }
    if (info().averages && !proposal_) own_average(s[0], n, w, T(rule_.average_weight));

    if (bad) {
      flag_nonfinite(job_);
      old_weights.restore_where_nonfinite(raw, w, n);
      for (int k = 0; k < info().states; ++k) old_state[k].restore_where_nonfinite(raw, s[k], n);
    }
    const std::uint64_t noise = rounding_.at(at);
    for (int k = 0; k < info().states; ++k) {
      state_[k].store(at, n, s[k], RoundingNoise::of_state(noise, k), next_prefetch(state_[k]));
    }
    if (!kPlain && proposal_) {
      if (info().adaptive) store_metric(denominator, n, static_cast<T*>(job_.metric) + from);
      return;
    }
    if (track_) tally.step = tally.step + squared_distance(w, old_weights.values, n);
    average_(at, n, w);
    weights_.store(at, n, w, noise, next_prefetch(weights_));
  }

 private:
  DOWNSLOPE_INLINE const RuleInfo& info() const {
    if constexpr (kPlain) {
      return Rule::kInfo;
    } else {
      return rule_.info;
    }
  }

  DOWNSLOPE_INLINE static bool has_codec(const Stream<T>& stream) {
    return stream.buffer.storage > Storage::unaligned;
  }

  DOWNSLOPE_INLINE static Stream<T> stream(Buffer buffer) {
    return {kPlain ? Buffer{buffer.data} : buffer};
  }

  Job& job_;
  Rule rule_;
  Stream<T> gradient_, weights_, state_[kMostStates];
  Given<T, Rule> given_;
  PrepareGradient<T> prepare_;
  Average<T> average_;
  RoundingNoise rounding_;
  T keep_, l1_;
  T* proposal_;
  bool guard_, track_, measure_, prefetch_;
  const Lookahead* lookahead_ = nullptr;
};

// Sweeps whole blocks of a plain job, from `begin` towards `end`. Returns where it stopped.
template <class T, class Rule>
[[gnu::noinline]] size_t sweep_plain(const Pass& pass, Job& job, const Rule& rule, bool streams,
                                     size_t begin, size_t end) {
  const Sweep<T, Rule> sweep(pass, job, rule, streams);
  Tally unused{};
  for (; end - begin >= kBlock; begin += kBlock) {
    sweep(begin, begin, Fixed<kBlock>{}, begin + kPrefetchBytes / sizeof(T), unused);
  }
  return begin;
}

template <class T>
[[gnu::noinline]] void sweep_any(const Pass& pass, Job& job, const AnyRule<T>& rule,
                                 const Share share, size_t begin, size_t end) {
  Sweep<T, AnyRule<T>> sweep(pass, job, rule, share.streams);
  Lookahead lookahead;
  sweep.look_ahead_with(lookahead);
  for (size_t chunk = begin / kChunk; chunk * kChunk < end; ++chunk) {
    Tally tally{};
    each_stretch_of(job, max(begin, chunk * kChunk), min(end, (chunk + 1) * kChunk),
                    [&](size_t at, size_t from, size_t n, size_t ahead)
                        DOWNSLOPE_LAMBDA { sweep(at, from, n, ahead, tally); });
    if (pass.track_step) share.tallies[chunk] = tally;
  }
}

void record(Job& job, const Response& rule) {
  job.next = {job.clock->steps + 1, rule.carry, {rule.scalars[0], rule.scalars[1]}};
  job.own_average_weight = rule.average_weight;
  job.threshold = max(rule.gain, 0.0) * job.group->l1;
}

template <class T, class Rule>
[[gnu::noinline]] void sweep_share(const Pass& pass, Job& job, const Share share,
                                   const Rule& rule) {
  if (share.first == 0) record(job, rule);
  size_t begin = share.first * kChunk;
  const size_t end = min(job.count, share.last * kChunk);
  if (is_plain(pass, job)) {
    // NumPy aligns to 16 bytes, so wide accesses would straddle cache lines. Step up to the first.
    const size_t head = -reinterpret_cast<std::uintptr_t>(job.weights.data) % 64 / sizeof(T);
    if (head > 0 && end - begin >= kChunk) {
      sweep_any(pass, job, AnyRule<T>(&rule), share, begin, begin + head);
      begin += head;
    }
    begin = sweep_plain<T>(pass, job, rule, share.streams, begin, end);
  } else if constexpr (std::is_same_v<Rule, Adam<float, false>>) {
    if (has_usual_stages(pass, job)) begin = sweep_lean(pass, job, rule, begin, end);
  }
  if (begin < end) sweep_any(pass, job, AnyRule<T>(&rule), share, begin, end);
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
  alignas(64) T spare[kStretch];
  for (size_t chunk = share.first; chunk < share.last; ++chunk) {
    Tally tally{};
    const size_t begin = chunk * kChunk, end = min(job.count, begin + kChunk);
    each_stretch_of(job, begin, end,
                    [&](size_t at, size_t from, size_t n, size_t) DOWNSLOPE_LAMBDA {
                      T* const w = weights.load(at, n, spare);
                      if (proposal) {
                        if (pass.track_step)
                          tally.step = tally.step + squared_distance(proposal + from, w, n);
                        copy(proposal + from, n, w);
                        weights.store(at, n, w, rounding.at(at));
                        if (const T weight = T(job.own_average_weight); weight != 0) {
                          own_average(static_cast<T*>(job.state[0].data) + at, n, w, weight);
                        }
                      }
                      average(at, n, w);
                    });
    share.tallies[chunk] = tally;
  }
}

constexpr bool reduces(const RuleInfo& rule) {
  return rule.factors != Factors::none || rule.trial == Trial::norms;
}

Tally measure(const Pass& pass) {
  return each_share(pass, true, [](Job& job, Share share) {
    job.is_double ? measure_share<double>(job, share) : measure_share<float>(job, share);
  });
}

Tally sweep(const Pass& pass) {
  const FlushSubnormals flush;
  bool any_reduces = false;
  for (size_t j = 0; j < pass.job_count; ++j) {
    Job& job = *pass.jobs[j];
    any_reduces = any_reduces || reduces(AllRules<float>::kInfo[job.rule]);
    if (job.count == 0) with_rule_of(job, [&](const Response& rule, auto) { record(job, rule); });
  }
  if (!any_reduces) {
    return each_share(pass, pass.track_step, [&](Job& job, Share share) {
      with_rule_of(job,
                   [&]<class T>(const auto& rule, T) { sweep_share<T>(pass, job, share, rule); });
    });
  }
  return each_job(pass, pass.track_step, [&](Job& job, Tally* tallies, int workers) {
    with_rule_of(job, [&]<class T>(auto rule, T) {
      reduce<T>(pass, job, rule, tallies, workers);
      each_share_of(job, tallies, workers,
                    [&](Share share) { sweep_share<T>(pass, job, share, rule); });
    });
  });
}

void find_directions(const Pass& pass) {
  const FlushSubnormals flush;
  each_share(pass, false, [&](Job& job, Share share) {
    with_rule_of(job, [&]<class Rule, class T>(const Rule& rule, T) {
      if constexpr (Rule::kInfo.trial == Trial::transform) try_share<T>(pass, job, rule, share);
    });
  });
}

void catch_up(const Job& job, const CatchUp& rows) {
  const FlushSubnormals flush;
  const size_t values = rows.count * rows.width;
  each_range(rows.count, workers_for(values), values, [&](size_t first, size_t last) {
    with_rule_of(job, [&]<class T>(const auto& rule, T) {
      catch_up_rows<T>(job, rows, first, last, metric_of<T>(job, rule));
    });
  });
}

Tally settle(const Pass& pass) {
  const FlushSubnormals flush;
  return each_share(pass, pass.track_step, [&](Job& job, Share share) {
    job.is_double ? settle_share<double>(pass, job, share) : settle_share<float>(pass, job, share);
  });
}

void encode(const Buffer& buffer, size_t count, const float* values) {
  const size_t width = buffer.width ? buffer.width : count;
  for (size_t row = 0; row < count; row += width) {
    each_block<kStretch>(row, row + width, [&](size_t at, size_t n) {
      buffer.width ? encode_codes<Rounding::nearest>(buffer, at, n, values + at, 0)
                   : Stream<float>{buffer}.store(at, n, values + at, 0);
    });
  }
}

void decode(const Buffer& buffer, size_t count, float* values) {
  Stream<float>{buffer}.load(0, count, values);
}

}  // namespace

constinit const StepKernels step_kernels_table{AllRules<float>::kInfo,
                                               AllRules<float>::kCount,
                                               measure,
                                               sweep,
                                               settle,
                                               find_directions,
                                               catch_up,
                                               decode,
                                               encode};

}  // namespace downslope::DOWNSLOPE_ISA
