// The optimizer step: one sweep that takes each block through every active stage.
#include "kernels/catch_up.h"
#include "kernels/lean_sweep.h"
#include "kernels/reducing_rules.h"
#include "kernels/totals.h"
#include "runtime/float_mode.h"

namespace downslope::DOWNSLOPE_ISA {
namespace {

// Further than this, lines that were prefetched would leave the first cache before their turn.
constexpr size_t kPrefetchBytes = 1024;

void flag_nonfinite(Job& job) { __atomic_store_n(&job.nonfinite, true, __ATOMIC_RELAXED); }

// Any rule, behind a pointer, so that all but the inner loop is compiled once for all rules.
class AnyRule : public Response {
 public:
  const RuleInfo* info = nullptr;
  bool is_adam = false;

  template <class T, class Rule>
  void assign(const Rule& rule) {
    static_assert(sizeof rule <= sizeof bytes_ && std::is_trivially_copyable_v<Rule>);
    __builtin_memcpy(bytes_, &rule, sizeof rule);
    Response::operator=(rule);
    info = &Rule::kInfo;
    is_adam = std::is_same_v<Rule, Adam<float, false>>;
    if constexpr (kIsDouble<T>) {
      sweep_doubles_ = sweep_entries<T, Rule>;
    } else {
      sweep_floats_ = sweep_entries<T, Rule>;
    }
  }

  const void* get() const { return bytes_; }

  template <class T>
  bool sweep(const Stages<T>& stages, const Entries<T>& entries) const {
    if constexpr (kIsDouble<T>) {
      return sweep_doubles_(bytes_, stages, entries);
    } else {
      return sweep_floats_(bytes_, stages, entries);
    }
  }

 private:
  alignas(double) char bytes_[256];
  bool (*sweep_floats_)(const void*, const Stages<float>&, const Entries<float>&);
  bool (*sweep_doubles_)(const void*, const Stages<double>&, const Entries<double>&);
};

// Whether a job's arrays can go through the inner loop as they lie in memory.
bool is_direct(const Pass& pass, const Job& job, const RuleInfo& rule) {
  bool native = job.gradient.storage == Storage::native && job.weights.storage == Storage::native;
  for (const Buffer& state : job.state) native = native && state.storage == Storage::native;
  return native && !job.rows && !job.proposal && rule.factors == Factors::none &&
         !pass.track_step && !pass.track_gradient;
}

// The part that the inner loop's own prefetching comes too late for.
void prefetch_start_of(const Job& job) {
  const void* const arrays[] = {job.gradient.data, job.weights.data, job.state[0].data,
                                job.state[1].data};
  for (const void* array : arrays) {
    for (size_t byte = 0; array && byte < kPrefetchBytes; byte += 64) {
      prefetch(address_of(array, byte));
    }
  }
}

template <class T>
void sweep_directly(Job& job, const AnyRule& rule, const Stages<T>& stages, const Share share) {
  const auto sweep = [&](size_t at, size_t end) {
    const auto start = [=](void* array) { return array ? static_cast<T*>(array) + at : nullptr; };
    Entries<T> e;
    e.at = at, e.n = end - at, e.ahead = at + kPrefetchBytes / sizeof(T);
    e.gradient = start(job.gradient.data), e.weights = start(job.weights.data);
    e.given = start(job.direction), e.metric = nullptr, e.in_cache = share.in_cache;
    e.gradient_ahead = address_of(e.gradient, kPrefetchBytes);
    e.weights_ahead = address_of(e.weights, kPrefetchBytes);
    for (int k = 0; k < kMostStates; ++k) {
      e.state[k] = start(job.state[k].data);
      e.state_ahead[k] = address_of(e.state[k], kPrefetchBytes);
    }
    if (!rule.sweep(stages, e)) flag_nonfinite(job);
  };
  // NumPy aligns to 16 bytes, so wide accesses would straddle cache lines. The head of an array,
  // up to the first line, is therefore stepped alone, and all shares begin that much later.
  const size_t head = job.count < kChunk ? 0 : -address_of(job.weights.data) % 64 / sizeof(T);
  if (share.next) prefetch_start_of(*share.next);
  if (share.first == 0 && head > 0) sweep(0, head);
  sweep(min(job.count, head + share.first * kChunk), min(job.count, head + share.last * kChunk));
}

// Takes one stretch of a job at a time through its codecs and the inner loop.
template <class T>
class StretchSweep {
 public:
  StretchSweep(const Pass& pass, Job& job, const AnyRule& rule, const Stages<T>& stages)
      : pass_(pass), job_(job), rule_(rule), stages_(stages), rounding_(job) {
    if constexpr (!kIsDouble<T>) lean_ = rule.is_adam ? lean_sweep_for(pass, job, stages) : nullptr;
  }

  void operator()(const Stretch& stretch, Tally& tally) {
    if (!try_lean(stretch)) take_apart(stretch, tally);
  }

 private:
  bool try_lean(const Stretch& stretch) const {
    if constexpr (!kIsDouble<T>) {
      if (!lean_ || stretch.blocks.short_ones || stretch.n % kBlock != 0) return false;
      const size_t at = stretch.at;
      std::uint32_t noise[] = {0, rounding_.of_state(at, 0), rounding_.of_state(at, 1)};
      if (job_.gradient.storage == Storage::bfloat16) {
        const float g = from_bfloat16(static_cast<std::uint16_t*>(job_.gradient.data)[at]);
        noise[0] = rounding_.of_weights(job_.weights, at, stretch.n, g);
      } else if (pass_.guard &&
                 has_nonfinite(static_cast<T*>(job_.gradient.data) + at, stretch.n)) {
        return false;
      }
      lean_(rule_.get(), job_, stages_, stretch, noise);
    }
    return !kIsDouble<T>;
  }

  void take_apart(const Stretch& stretch, Tally& tally) {
    const Stream<T> gradient{job_.gradient}, weights{job_.weights};
    const size_t n = stretch.n;
    const int states = rule_.info->states;
    Entries<T> e;
    e.at = stretch.at, e.n = n, e.ahead = stretch.ahead, e.metric = nullptr;
    e.in_cache = false;
    e.gradient = gradient.load(stretch.in_gradient(), gradient_.values);
    e.gradient_ahead = gradient.ahead_of(stretch.in_gradient(), e.gradient);
    e.weights = weights.load(stretch, weights_.values);
    e.weights_ahead = weights.ahead_of(stretch, e.weights);
    for (int k = 0; k < states; ++k) {
      const Stream<T> state{job_.state[k]};
      e.state[k] = state.load(stretch, state_[k].values);
      e.state_ahead[k] = state.ahead_of(stretch, e.state[k]);
    }
    e.given = Given<T>(job_, rule_.info->factors).load(stretch.from, n, given_.values);
    const bool tracks = pass_.track_step && !job_.proposal;
    if (job_.proposal) {
      T* const proposal = static_cast<T*>(job_.proposal) + stretch.from;
      copy(e.weights, n, proposal);
      e.weights = proposal;
      if (job_.metric) e.metric = static_cast<T*>(job_.metric) + stretch.from;
    } else if (tracks) {
      copy(e.weights, n, old_weights_.values);
    }

    if (!rule_.sweep(stages_, e)) flag_nonfinite(job_);

    if (pass_.track_gradient) tally.gradient = tally.gradient + squares_of(e.gradient, n);
    if (tracks) tally.step = tally.step + squared_distance(e.weights, old_weights_.values, n);
    for (int k = 0; k < states; ++k) {
      Stream<T>{job_.state[k]}.store(stretch, e.state[k], rounding_.of_state(e.at, k));
    }
    if (job_.proposal) return;
    weights.store(stretch, e.weights, rounding_.of_weights(job_.weights, e.at, n, e.gradient[0]));
  }

  const Pass& pass_;
  Job& job_;
  const AnyRule& rule_;
  const Stages<T>& stages_;
  RoundingNoise rounding_;
  LeanSweep lean_ = nullptr;
  Spare<T> gradient_, weights_, state_[kMostStates], given_, old_weights_;
};

template <class T>
[[gnu::noinline]] void sweep_in_stretches(const Pass& pass, Job& job, const AnyRule& rule,
                                          const Stages<T>& stages, const Share share) {
  StretchSweep<T> sweep(pass, job, rule, stages);
  for (size_t chunk = share.first; chunk < share.last; ++chunk) {
    Tally tally{};
    each_stretch_of(job, chunk * kChunk, min(job.count, (chunk + 1) * kChunk),
                    [&](const Stretch& stretch) DOWNSLOPE_LAMBDA { sweep(stretch, tally); });
    if (pass.track_step) share.tallies[chunk] = tally;
  }
}

void record(Job& job, const Response& rule) {
  job.next = {job.clock->steps + 1, rule.carry, {rule.scalars[0], rule.scalars[1]}};
  job.own_average_weight = rule.average_weight;
  job.threshold = max(rule.gain, 0.0) * job.group->l1;
}

[[gnu::noinline]] void sweep_share(const Pass& pass, Job& job, const Share share,
                                   const AnyRule& rule) {
  if (share.first == 0) record(job, rule);
  const auto sweep = [&]<class T>(T) {
    const Stages<T> stages(pass, job, rule);
    if (is_direct(pass, job, *rule.info)) return sweep_directly(job, rule, stages, share);
    sweep_in_stretches(pass, job, rule, stages, share);
  };
  job.is_double ? sweep(0.0) : sweep(0.0f);
}

// Sweeps one share after another. Building a rule takes as long as a few hundred entries do, so it
// is kept for the next job, which most often has the same settings and the same clock.
class ShareSweep {
 public:
  explicit ShareSweep(const Pass& pass) : pass_(pass) {}
  ShareSweep(const ShareSweep& other) : pass_(other.pass_) {}

  void operator()(Job& job, const Share share) {
    if (!last_ || last_->group != job.group || last_->rule != job.rule ||
        last_->is_double != job.is_double ||
        __builtin_memcmp(last_->clock, job.clock, sizeof(Clock)) != 0) {
      with_rule_of(job, [&]<class T>(const auto& rule, T) { rule_.assign<T>(rule); });
      last_ = &job;
    }
    sweep_share(pass_, job, share, rule_);
  }

 private:
  const Pass& pass_;
  const Job* last_ = nullptr;
  AnyRule rule_;
};

template <class T>
void measure_share(Job& job, const Share share) {
  const Stream<T> gradient{job.gradient};
  alignas(64) T spare[kChunk];
  for (size_t chunk = share.first; chunk < share.last; ++chunk) {
    const size_t from = chunk * kChunk, n = min(kChunk, job.count - from);
    const T* const g = gradient.load({from, from, n, from + kStretch}, spare);
    const SumOfSquares squares = squares_of(g, n);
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
  Spare<T> spare;
  for (size_t chunk = share.first; chunk < share.last; ++chunk) {
    Tally tally{};
    const size_t begin = chunk * kChunk, end = min(job.count, begin + kChunk);
    each_stretch_of(job, begin, end, [&](const Stretch& stretch) DOWNSLOPE_LAMBDA {
      const size_t at = stretch.at, n = stretch.n;
      T* const w = weights.load(stretch, spare.values);
      if (proposal) {
        const T* const proposed = proposal + stretch.from;
        if (pass.track_step) tally.step = tally.step + squared_distance(proposed, w, n);
        copy(proposed, n, w);
        weights.store(stretch, w, rounding.of_weights(job.weights, at, n, w[0]));
        if (const T weight = T(job.own_average_weight); weight != 0) {
          T* const mean = static_cast<T*>(job.state[0].data) + at;
          each(n, [=](size_t i) DOWNSLOPE_LAMBDA { mean[i] = own_average(mean[i], w[i], weight); });
        }
      }
      if (average.is_active()) average_stretch(average, stretch, w);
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
  if (!any_reduces) return each_share(pass, pass.track_step, ShareSweep(pass));
  return each_job(pass, pass.track_step, [&](Job& job, Tally* tallies, int workers) {
    AnyRule any;
    with_rule_of(job, [&]<class T>(auto rule, T) {
      reduce<T>(pass, job, rule, tallies, workers);
      any.assign<T>(rule);
    });
    each_share_of(job, tallies, workers, [&](Share share) { sweep_share(pass, job, share, any); });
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

Tally add_up(const Pass& pass) {
  const FlushSubnormals flush;
  return each_share(pass, true, [&](Job& job, Share share) {
    with_rule_of(job, [&]<class Rule, class T>(const Rule& rule, T) {
      if constexpr (Rule::kInfo.trial == Trial::totals) add_up_share<T>(pass, job, rule, share);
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

// Calls body(stretch, spare) on each stretch of a whole buffer.
template <class Body>
void each_stretch_in(const Buffer& buffer, size_t count, Body body) {
  Spare<float> spare{};
  for (size_t at = 0; at < count;) {
    const Stretch stretch = stretch_at(buffer.width, at, count);
    body(stretch, spare.values);
    at += stretch.n;
  }
}

void encode(const Buffer& buffer, size_t count, const float* values) {
  each_stretch_in(buffer, count, [&](const Stretch& stretch, float* spare) {
    copy(values + stretch.at, stretch.n, spare);
    Stream<float>{buffer}.store(stretch, spare, 0, Rounding::nearest);
  });
}

void decode(const Buffer& buffer, size_t count, float* values) {
  each_stretch_in(buffer, count, [&](const Stretch& stretch, float* spare) {
    copy(Stream<float>{buffer}.load(stretch, spare), stretch.n, values + stretch.at);
  });
}

}  // namespace

constinit const StepKernels step_kernels_table{AllRules<float>::kInfo,
                                               AllRules<float>::kCount,
                                               measure,
                                               sweep,
                                               settle,
                                               find_directions,
                                               add_up,
                                               catch_up,
                                               decode,
                                               encode};

}  // namespace downslope::DOWNSLOPE_ISA
