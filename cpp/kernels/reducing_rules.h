// The update rules that look at a whole row, column or array before they move an entry.
//
// Their RuleInfo says what they need, and reductions.h runs it:
// - With `factors`, `accumulate` takes each row's and column's mean square into a state of its own.
//   `row_factor` and `column_factor` turn those states into the factors of Site::given.
// - With a `trial`, `direction` runs on copies of the state. Then `normalize` is given the norms of
//   the weights and of the direction, or else the caller transforms it into Site::given. A rule
//   with `terms` in place of `direction` gets the norms of those two.
// - With Trial::totals, `add_up` gives two terms, whose sums over all arrays go to the caller. It
//   may change the rule's settings before the sweep.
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

  Muon(double momentum, bool nesterov, double lr)
      : Response{0}, rate(lr), mu(momentum), look_ahead(nesterov ? momentum : 1) {}
  Muon(const double* settings, double lr, Clock) : Muon(settings[0], settings[1], lr) {}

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

// Muon's half of MuonAdamW. Its settings follow Adam's five: μ, and the steps over which it rises.
template <class T>
struct MuonAfterAdam : Muon<T> {
  static constexpr RuleInfo kInfo{
      .name = "muon_after_adam", .states = 1, .trial = Trial::transform};

  // Early gradients go stale fast. Starts from 0.5 to 0.8 of μ trained about equally well.
  static constexpr double kFirstShare = 0.75;

  static double share(double steps, double warmup) {
    return steps < warmup ? kFirstShare + (1 - kFirstShare) * steps / warmup : 1;
  }

  MuonAfterAdam(const double* settings, double lr, Clock clock)
      : Muon<T>(settings[5] * share(clock.steps, settings[6]), true, lr) {}
};

// The caller transforms the gradient itself, with whatever state, and w moves by η times the
// result.
template <class T>
struct Transformed : Response {
  static constexpr RuleInfo kInfo{.name = "transformed", .trial = Trial::transform};
  T rate;

  Transformed(const double*, double lr, Clock) : Response{0}, rate(lr) {}

  DOWNSLOPE_INLINE Move<T> direction(T g, T&, T&, Site<T>) const { return {g}; }

  template <class V>
  DOWNSLOPE_INLINE Move<V> operator()(V, V&, V&, V&, Site<V> site) const {
    return {rate * site.given};
  }
};

// Liang et al.'s mask: an entry whose step would go uphill stays still, and the others make up for
// it, by the inverse of their share of the array.
template <class T>
struct Caution {
  static constexpr double kLeastShare = 1e-3;  // The authors'.
  T boost = 1;

  // The step is compared with the gradient's sign, since their product might underflow.
  template <class V>
  DOWNSLOPE_INLINE static auto agrees(V g, V step) {
    return select(abs(g) > 0, copysign(T(1), g), g) * step > 0;
  }

  void normalize(double agreeing_norm, size_t count) {
    boost = T(1 / max(agreeing_norm * agreeing_norm / double(count), kLeastShare));
  }

  // A NaN stays one.
  template <class V>
  DOWNSLOPE_INLINE V operator()(V g, V step) const {
    return select(agrees(g, step), boost, T(0)) * step;
  }
};

// Adam, cautious or with its update clipped. Clipping divides η, for the decay too, by
// max(1, RMS(g / max(√r̂, ε)) / limit). Settings: Adam's five, cautious, limit, decoupled decay.
template <class T, bool AmsGrad>
struct RestrainedAdam : Response {
  static constexpr RuleInfo kInfo{.name = AmsGrad ? "restrained_amsgrad" : "restrained_adam",
                                  .states = 2 + AmsGrad,
                                  .adaptive = true,
                                  .trial = Trial::norms};
  Adam<T, AmsGrad> adam;  // At a rate of 1.
  Caution<T> caution;
  double limit, decay;
  T rate = 0, correction, least_square;
  bool is_cautious;

  RestrainedAdam(const double* settings, double lr, Clock clock)
      : Response{lr},
        adam(settings, 1, clock),
        limit(settings[6]),
        decay(settings[7]),
        correction(bias_correction(settings[1], clock)),
        least_square(max(settings[3] ? settings[2] : settings[2] * settings[2], kLeastSquare)),
        is_cautious(settings[5]) {}

  DOWNSLOPE_INLINE void terms(T g, T s, T r, T largest_r, T& agreement, T& ratio) const {
    adam(g, s, r, largest_r);
    agreement = caution.agrees(g, s) ? 1 : 0;
    ratio = g / sqrt(max((AmsGrad ? largest_r : r) / correction, least_square));
  }

  void normalize(double agreeing, double ratios, size_t count) {
    caution.normalize(agreeing, count);
    const double clipped = gain / max(ratios / sqrt(double(count)) / limit, 1.0);
    shrink = (clipped - gain) * decay;
    rate = T(clipped), gain = clipped * adam.gain;
  }

  template <class V>
  DOWNSLOPE_INLINE Move<V> operator()(V g, V& s, V& r, V& largest_r) const {
    const Move<V> move = adam(g, s, r, largest_r);
    return {rate * (is_cautious ? caution(g, move.step) : move.step), move.denominator};
  }

 private:
  static constexpr double kLeastSquare = kIsDouble<T> ? 1e-300 : 1e-37;  // For an ε of zero.
};

// Settings: Lion's.
template <class T>
struct CautiousLion : Response {
  static constexpr RuleInfo kInfo{.name = "cautious_lion", .states = 1, .trial = Trial::norms};
  Lion<T> lion;  // At a rate of 1.
  Caution<T> caution;
  T rate;

  CautiousLion(const double* settings, double lr, Clock clock)
      : Response{0}, lion(settings, 1, clock), rate(lr) {}

  DOWNSLOPE_INLINE void terms(T g, T s, T unused, T, T& agreement, T& none) const {
    agreement = caution.agrees(g, lion(g, s, unused, unused).step) ? 1 : 0, none = 0;
  }

  void normalize(double agreeing, double, size_t count) { caution.normalize(agreeing, count); }

  template <class V>
  DOWNSLOPE_INLINE Move<V> operator()(V g, V& s, V& unused, V&) const {
    return {rate * caution(g, lion(g, s, unused, unused).step)};
  }
};

// Adam on the gradient times d, without its corrections: w -= ηs / (√r + ε). The caller finds d
// from the totals of g (w₀ - w) and of |z|, where z = β₃z + weight · g, and sets η and ε from it.
// Settings: β₁, β₂, β₃, the stride of those totals, d, weight, ε, whether it adds to them.
template <class T>
struct Prodigy : Response {
  static constexpr RuleInfo kInfo{.name = "prodigy", .states = 2, .trial = Trial::totals};
  size_t stride;
  bool is_first;  // The weights are then w₀.
  T beta3, distance, weight, counts;
  Adam<T, false> adam;

  Prodigy(const double* settings, double lr, Clock clock)
      : Response{0},
        stride(size_t(max(settings[kStrideSetting], 1.0))),
        is_first(clock.steps == 0),
        beta3(settings[2]),
        distance(settings[4]),
        weight(settings[5]),
        counts(settings[7]),
        adam(Settings{{settings[0], settings[1], settings[6]}}.of, lr, 1, 1) {}

  DOWNSLOPE_INLINE void add_up(T g, T w, T& z, T start, T& progress, T& size) const {
    z = mul_add(beta3, z, weight * g);
    progress = counts * (g * (start - w)), size = counts * abs(z);
  }

  template <class V>
  DOWNSLOPE_INLINE Move<V> operator()(V g, V& s, V& r, V& unused) const {
    return {adam(distance * g, s, r, unused).step};
  }

 private:
  struct Settings {
    double of[kMostSettings];
  };
};

template <class T>
using AllRules = typename EntrywiseRules<T>::template With<
    RowwiseAdaGrad<T>, Adafactor<T, true>, Adafactor<T, false>, Lamb<T>, Muon<T>, MuonAfterAdam<T>,
    Transformed<T>, RestrainedAdam<T, false>, RestrainedAdam<T, true>, CautiousLion<T>, Prodigy<T>>;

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
