// The update rules that look at a whole row, column or array before they move an entry.
//
// Their RuleInfo says what they need, and reductions.h runs it:
// - With `factors`, `accumulate` takes each row's and column's mean square into a state of its own.
//   `row_factor` and `column_factor` turn those states into the factors of Site::given.
// - With a `trial`, `direction` runs on copies of the state. Then `normalize` is given the norms of
//   the weights and of the direction, or else the caller transforms it into Site::given.
#pragma once

#include "kernels/rules.h"

namespace downslope::DOWNSLOPE_ISA {

// AdaGrad with one r for each row, which adds the mean of the row's g². Settings: AdaGrad's.
template <class T>
struct RowwiseAdaGrad : Response {
  static constexpr RuleInfo kInfo{
      .name = "rowwise_adagrad", .adaptive = true, .rests = true, .factors = Factors::rows};
  AdaGrad<T> plain;

  RowwiseAdaGrad(const double* settings, double lr, Clock clock) : plain(settings, lr, clock) {
    gain = plain.gain;
  }

  DOWNSLOPE_INLINE T accumulate(T r, double mean_square) const { return T(r + mean_square); }
  DOWNSLOPE_INLINE T row_factor(T r, double) const { return 1 / plain.root(r); }

  template <class V>
  DOWNSLOPE_INLINE Move<V> operator()(V g, V&, V&, V&, Site<V> site) const {
    return {plain.rate * (g * site.given), 1 / site.given};
  }
};

// d = g / max(√r, ε₁), where r is a running mean of g² that takes a share t^decay of each. For
// matrices, r is the outer product of such means of the rows and of the columns, over the mean of
// the former. Then w -= max(ε₂, RMS w) · min(η, 1 / √t) · d / max(1, RMS d / limit).
// Settings: decay, ε₁ (negative for the type's own), ε₂, limit.
template <class T, bool Factored>
struct Adafactor : Response {
  static constexpr RuleInfo kInfo{.name = Factored ? "adafactor" : "adafactor_vector",
                                  .states = !Factored,
                                  .adaptive = true,
                                  .factors = Factored ? Factors::rows_and_columns : Factors::none,
                                  .trial = Trial::norms};
  double share, eps1, eps2, limit;
  Decay<T> beta2;
  T rate = 0, most_metric;

  Adafactor(const double* settings, double lr, Clock clock)
      : Response{min(lr, 1 / sqrt(clock.steps + 1))},
        share(__builtin_pow(clock.steps + 1, settings[0])),
        eps1(settings[1] < 0 ? kEpsilon<T> : settings[1]),
        eps2(settings[2]),
        limit(settings[3]),
        beta2(1 - share),
        most_metric(T(1 / eps1)) {}

  DOWNSLOPE_INLINE T accumulate(T r, double mean_square) const {
    return T((1 - share) * r + share * mean_square);
  }
  DOWNSLOPE_INLINE T row_factor(T r, double mean) const { return T(sqrt(max(mean, eps1) / r)); }
  template <class V>
  DOWNSLOPE_INLINE V column_factor(V r) const {
    return 1 / sqrt(r);
  }

  template <class V>
  DOWNSLOPE_INLINE Move<V> direction(V g, V& r, V&, Site<V> site) const {
    if constexpr (!Factored) site.given = column_factor(r = beta2.mean_square(r, g));
    const V metric = min(site.given, most_metric);
    return {g * metric, 1 / metric};
  }

  void normalize(double weights, double direction, size_t count) {
    const double root = sqrt(double(count));
    gain *= max(weights / root, eps2) / max(direction / root / limit, 1.0);
    rate = T(gain);
  }

  template <class V>
  DOWNSLOPE_INLINE Move<V> operator()(V g, V& r, V& unused, V&, Site<V> site) const {
    const Move<V> move = direction(g, r, unused, site);
    return {rate * move.step, move.denominator};
  }
};

// d = Adam's ŝ / (√r̂ + ε), plus λw. Then w -= ηd ‖w‖ / ‖d‖, or ηd if either norm is zero.
// Settings: Adam's five, and λ.
template <class T>
struct Lamb : Response {
  static constexpr RuleInfo kInfo{
      .name = "lamb", .states = 2, .adaptive = true, .trial = Trial::norms};
  Adam<T, false> adam;
  T rate = 0, decay;

  Lamb(const double* settings, double lr, Clock clock)
      : Response{lr}, adam(settings, 1, clock), decay(settings[5]) {}

  template <class V>
  DOWNSLOPE_INLINE Move<V> direction(V g, V& s, V& r, Site<V> site) const {
    V unused;
    const Move<V> move = adam(g, s, r, unused);
    return {mul_add(decay, site.weight, move.step), move.denominator};
  }

  void normalize(double weights, double direction, size_t) {
    const double trusted = weights == 0 || direction == 0 ? gain : gain * (weights / direction);
    rate = T(trusted);
    gain = trusted * adam.gain;
  }

  template <class V>
  DOWNSLOPE_INLINE Move<V> operator()(V g, V& s, V& r, V&, Site<V> site) const {
    const Move<V> move = direction(g, s, r, site);
    return {rate * move.step, move.denominator};
  }
};

// b = μb + (1 - μ) g. The caller orthogonalizes b, or μb + (1 - μ) g for Nesterov, and w moves by η
// times the result. Settings: μ, nesterov.
template <class T>
struct Muon : Response {
  static constexpr RuleInfo kInfo{.name = "muon", .states = 1, .trial = Trial::transform};
  T rate;
  Decay<T> mu, look_ahead;

  Muon(const double* settings, double lr, Clock)
      : Response{0}, rate(lr), mu(settings[0]), look_ahead(settings[1] ? settings[0] : 1) {}

  template <class V>
  DOWNSLOPE_INLINE Move<V> direction(V g, V& b, V&, Site<V>) const {
    b = mu.mean(b, g);
    return {look_ahead.mean(b, g)};
  }

  template <class V>
  DOWNSLOPE_INLINE Move<V> operator()(V g, V& b, V& unused, V&, Site<V> site) const {
    direction(g, b, unused, site);
    return {rate * site.given};
  }
};

template <class T>
using AllRules = typename EntrywiseRules<T>::template With<RowwiseAdaGrad<T>, Adafactor<T, true>,
                                                           Adafactor<T, false>, Lamb<T>, Muon<T>>;

// Calls visitor(rule, T()) with the job's rule, in the job's type T.
template <class Visitor>
void with_rule_of(const Job& job, Visitor visitor) {
  const auto visit = [&]<class T>(T zero) {
    AllRules<T>::visit(job.rule, *job.group, *job.clock,
                       [&](const auto& rule) { visitor(rule, zero); });
  };
  job.is_double ? visit(0.0) : visit(0.0f);
}

}  // namespace downslope::DOWNSLOPE_ISA
