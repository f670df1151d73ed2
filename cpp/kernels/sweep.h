// The step's inner loop: plain values go through the rule and its stages, a cache line at a time.
//
// A line stays in registers through all of them. For the stages that most steps have, the loop is
// chosen beforehand, so that it is straight and keeps its constants in registers too. One more loop
// tests for each stage. It takes the rare ones, tails, and gradients that are not finite.
#pragma once

#include "kernels/rule_parts.h"
#include "kernels/stages.h"

namespace downslope::DOWNSLOPE_ISA {

// What a job does to each entry besides its rule.
template <class T>
struct Stages {
  PrepareGradient<T> prepare;
  Box<T> box;
  Average<T> average;
  T keep, l1, own_average_weight;
  bool guard, thresholds, confines, proposes;

  Stages(const Pass& pass, const Job& job, const Response& rule)
      : prepare(pass, *job.group),
        box(job.bounds),
        average(job),
        keep(share_kept<T>(job, rule)),
        l1(job.threshold_in_sweep ? T(max(rule.gain, 0.0) * job.group->l1) : 0),
        own_average_weight(rule.average_weight),
        guard(pass.guard),
        thresholds(l1 != 0),
        confines(job.bounds.active),
        proposes(job.proposal) {}

  // After the rule has moved them.
  DOWNSLOPE_INLINE bool changes_weights() const { return thresholds || confines || proposes; }

  unsigned active() const {
    if (changes_weights() || average.is_wider()) return kRare;
    return prepare.active() + average.is_active() * kAverages;
  }
};

// Two loops that are no set of stages. One has none and does not prefetch. The other tests for all.
constexpr unsigned kInCache = 2 * kRare, kTestsAll = kRare;

// A run of n entries as plain values, and for each array the address to prefetch along with it.
template <class T>
struct Entries {
  const T* gradient;
  T *weights, *state[kMostStates];
  const T* given;       // See Site.
  T* metric;            // For a proposal.
  size_t at, n, ahead;  // As in a Stretch.
  std::uintptr_t gradient_ahead, weights_ahead, state_ahead[kMostStates];
  bool in_cache;  // Probably, so that prefetching would only take the CPU's time.
};

// Steps the entries from `i` on that one V holds, whose gradients are `raw`. Returns whether all
// those are finite. If not, kTestsAll has stepped the others, or without a guard all, and any other
// loop has changed nothing.
template <unsigned Has, class V, class T, class Rule>
DOWNSLOPE_INLINE bool step_entries(const Rule& rule, const Stages<T>& stages, const Entries<T>& e,
                                   size_t i, const V raw) {
  constexpr RuleInfo kInfo = Rule::kInfo;
  constexpr int kStates = kInfo.states;
  constexpr bool kAll = Has == kTestsAll;

  // All loads come before the first store, which they might otherwise have to wait for.
  const V old = load<V>(e.weights + i);
  V s[kMostStates] = {};
  each_state<kStates>([&](int k) DOWNSLOPE_LAMBDA { s[k] = load<V>(e.state[k] + i); });
  const Site<V> site{old, kInfo.is_given() ? load<V>(e.given + i) : V(0)};
  const V g = stages.prepare(raw, old, kAll ? stages.prepare.active() : Has);
  const Move<V> move = move_by(rule, g, s[0], s[1], s[2], site);
  V w = mul_add(stages.keep, old, -move.step);
  if (kAll && __builtin_expect(stages.changes_weights(), false)) {
    if (stages.thresholds) {
      w = soft_threshold<V>(w, kInfo.adaptive ? stages.l1 / move.denominator : stages.l1);
    }
    if (stages.confines) w = stages.box(e.at + i, w);
    if (kInfo.adaptive && stages.proposes) store(metric_from<T>(move.denominator), e.metric + i);
  }
  if (kInfo.averages && !stages.proposes) s[0] = own_average(s[0], w, stages.own_average_weight);

  bool all_good = true;
  if (__builtin_expect(may_be_nonfinite(raw), false) && (!kAll || stages.guard)) {
    if constexpr (!kAll) return false;
    const auto good = abs(raw) < kInfinity<T>;
    w = select(good, w, old);
    each_state<kStates>(
        [&](int k) DOWNSLOPE_LAMBDA { s[k] = select(good, s[k], load<V>(e.state[k] + i)); });
    all_good = !may_be_nonfinite(raw - raw);
  }
  if constexpr (Has & kAverages) stages.average.in_own_type(e.at + i, w, e.ahead + i);
  if (kAll && !stages.proposes) stages.average(e.at + i, w, e.ahead + i);
  store(w, e.weights + i);
  each_state<kStates>([&](int k) DOWNSLOPE_LAMBDA { store(s[k], e.state[k] + i); });
  return all_good;
}

template <class Rule, class T>
DOWNSLOPE_INLINE void prefetch_entries(const Entries<T>& e, size_t i) {
  prefetch(e.gradient_ahead + i * sizeof(T));
  prefetch(e.weights_ahead + i * sizeof(T));
  each_state<Rule::kInfo.states>(
      [&](int k) DOWNSLOPE_LAMBDA { prefetch(e.state_ahead[k] + i * sizeof(T)); });
}

// Both loops work on copies of their arguments, which no store can alias.

// It stops before the tail, or at a doubtful gradient, and returns where.
template <unsigned Has, class T, class Rule>
[[gnu::noinline]] size_t sweep_straight(const Rule& given_rule, const Stages<T>& given_stages,
                                        const Entries<T>& entries) {
  constexpr size_t kLanes = sizeof(LinePack<T>) / sizeof(T);
  const Rule rule = given_rule;
  const Stages<T> stages = given_stages;
  const Entries<T> e = entries;
  const size_t end = e.n / kLanes * kLanes;
  if (end == 0) return 0;
  // The gradient is loaded a line early. On Intel's CPUs a load waits for an earlier store whose
  // address has the same low bits, as when malloc has put the weights right after the gradient.
  auto next = load<LinePack<T>>(e.gradient);
  size_t i = 0;
  for (; i < end; i += kLanes) {
    if constexpr (Has != kInCache) prefetch_entries<Rule>(e, i);
    const auto raw = next;
    next = load<LinePack<T>>(e.gradient + (i + kLanes < end ? i + kLanes : i));
    if (!step_entries<Has>(rule, stages, e, i, raw)) break;
  }
  return i;
}

// From entry `i` to the end. Returns false if the guard left one out.
template <class T, class Rule>
[[gnu::noinline]] bool sweep_testing(const Rule& given_rule, const Stages<T>& given_stages,
                                     const Entries<T>& entries, size_t i) {
  constexpr size_t kLanes = sizeof(LinePack<T>) / sizeof(T);
  bool all_good = true;
  if (i + kLanes <= entries.n) {
    const Rule rule = given_rule;
    const Stages<T> stages = given_stages;
    const Entries<T> e = entries;
    for (const size_t last = e.n - kLanes; i <= last; i += kLanes) {
      prefetch_entries<Rule>(e, i);
      if (!step_entries<kTestsAll>(rule, stages, e, i, load<LinePack<T>>(e.gradient + i)))
        all_good = false;
    }
  }
  if (i < entries.n) prefetch_entries<Rule>(entries, i);
  for (; i < entries.n; ++i)
    all_good &= step_entries<kTestsAll>(given_rule, given_stages, entries, i, entries.gradient[i]);
  return all_good;
}

// Runs the first of these loops that has the active stages, and at most a needless scaling.
template <unsigned... Loops, class T, class Rule>
DOWNSLOPE_INLINE size_t sweep_first_of(const Rule& rule, const Stages<T>& stages,
                                       const Entries<T>& entries) {
  const unsigned active = stages.active() == 0 && entries.in_cache ? kInCache : stages.active();
  size_t done = 0;
  (void)(((Loops == active || Loops == (active | kScales)) &&
          (done = sweep_straight<Loops>(rule, stages, entries), true)) ||
         ...);
  return done;
}

// Returns false if the guard left an entry out.
template <class T, class Rule>
bool sweep_entries(const void* any_rule, const Stages<T>& stages, const Entries<T>& entries) {
  const Rule& rule = *static_cast<const Rule*>(any_rule);
  const size_t done =
      sweep_first_of<kInCache, 0, kScales, kScales | kDecays, kScales | kClips, kScales | kAverages,
                     kScales | kDecays | kAverages>(rule, stages, entries);
  return done == entries.n || sweep_testing(rule, stages, entries, done);
}

}  // namespace downslope::DOWNSLOPE_ISA
