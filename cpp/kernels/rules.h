// The update rules that treat each entry alone. rule_parts.h says what a rule is.
#pragma once

#include "kernels/rule_parts.h"

namespace downslope::DOWNSLOPE_ISA {

// w -= ηg.
template <class T>
struct Sgd : Response {
  static constexpr RuleInfo kInfo{.name = "sgd", .rests = true};
  T rate;

  Sgd(const double*, double lr, Clock) : Response{lr}, rate(lr) {}

  template <class V>
  DOWNSLOPE_INLINE Move<V> operator()(V g, V&, V&, V&) const {
    return {rate * g};
  }
};

// b = μb + (1 - dampening) g, and w -= ηb, or w -= η(g + μb) for Nesterov. With the rate in the
// velocity, η multiplies g on its way into b instead. The first step is not dampened.
// Settings: μ, dampening, lr_in_velocity.
template <class T, bool Nesterov>
struct Momentum : Response {
  static constexpr RuleInfo kInfo{Nesterov ? "nesterov" : "momentum", 1, false};
  T mu, rate_in, rate_out;

  Momentum(const double* settings, double lr, Clock clock) : mu(settings[0]) {
    const double in = (settings[2] ? lr : 1) * (clock.steps == 0 ? 1 : 1 - settings[1]);
    const double out = settings[2] ? 1 : lr;
    carry = settings[0] * clock.carry + in;
    gain = out * (Nesterov ? settings[0] * carry + in : carry);
    rate_in = T(in);
    rate_out = T(out);
  }

  template <class V>
  DOWNSLOPE_INLINE Move<V> operator()(V g, V& b, V&, V&) const {
    const V push = rate_in * g;
    b = mul_add(mu, b, push);
    return {rate_out * (Nesterov ? mul_add(mu, b, push) : b)};
  }
};

// r += g², and w -= ηg / (√r + ε), with η = lr / (1 + t · lr_decay).
// Settings: lr_decay, ε, eps_inside_sqrt.
template <class T>
struct AdaGrad : Response {
  static constexpr RuleInfo kInfo{.name = "adagrad", .states = 1, .adaptive = true, .rests = true};
  T rate;
  Root<T> root;

  AdaGrad(const double* settings, double lr, Clock clock)
      : Response{lr / (1 + clock.steps * settings[0])},
        rate(gain),
        root(settings[1], settings[2]) {}

  template <class V>
  DOWNSLOPE_INLINE Move<V> operator()(V g, V& r, V&, V&) const {
    r = mul_add(g, g, r);
    const V denominator = root(r);
    return {rate * g / denominator, denominator};
  }
};

// r = ρr + (1 - ρ) g², and w -= ηg / (√r + ε). Centred, r - m² replaces r, with m the running mean
// of g. With momentum, the quotient goes through a buffer. The states are r, [m], [buffer].
// Settings: ρ, ε, eps_inside_sqrt, μ.
template <class T, bool Centered, bool WithMomentum>
struct RmsProp : Response {
  static constexpr RuleInfo kInfo{
      Centered ? (WithMomentum ? "rmsprop_centered_momentum" : "rmsprop_centered")
               : (WithMomentum ? "rmsprop_momentum" : "rmsprop"),
      1 + Centered + WithMomentum, true};
  T rate, mu;
  Decay<T> rho;
  Root<T> root;

  RmsProp(const double* settings, double lr, Clock clock)
      : rate(lr), mu(settings[3]), rho(settings[0]), root(settings[1], settings[2]) {
    carry = settings[3] * clock.carry + 1;
    gain = lr * carry;
  }

  template <class V>
  DOWNSLOPE_INLINE Move<V> operator()(V g, V& r, V& second, V& third) const {
    V spread = rho.mean_square(r, g);
    const V old_r = r;
    r = spread;
    if constexpr (Centered) {
      // The new r - m², as a sum of terms that rounding cannot make negative.
      V& m = second;
      spread = rho.keep * mul_add(rho.take * (g - m), g - m, max(mul_add(-m, m, old_r), T(0)));
      m = rho.mean(m, g);
    }
    const V denominator = root(spread);
    if constexpr (WithMomentum) {
      V& buffer = Centered ? third : second;
      buffer = mul_add(mu, buffer, g / denominator);
      return {rate * buffer, denominator};
    }
    return {rate * g / denominator, denominator};
  }
};

// s = β₁s + (1 - β₁) g, r = β₂r + (1 - β₂) g², and w -= ηŝ / (√r̂ + ε), where hats divide by
// 1 - βᵗ. Both corrections are folded into η and ε. AMSGrad divides by the largest r so far.
// Settings: β₁, β₂, ε, eps_inside_sqrt, and whether ε is added to √r rather than to √r̂.
template <class T, bool AmsGrad>
struct Adam : Response {
  static constexpr RuleInfo kInfo{AmsGrad ? "amsgrad" : "adam", 2 + AmsGrad, true};
  T rate;
  Decay<T> beta1, beta2;
  Root<T> root;

  Adam(const double* settings, double lr, Clock clock)
      : Adam(settings, lr, bias_correction(settings[0], clock),
             bias_correction(settings[1], clock)) {}

  Adam(const double* settings, double lr, double correction1, double correction2)
      : Response{lr * sqrt(correction2)},
        rate(gain / correction1),
        beta1(settings[0]),
        beta2(settings[1]),
        root(settings[2], settings[3], settings[4] ? 1 : correction2) {}

  template <class V>
  DOWNSLOPE_INLINE Move<V> operator()(V g, V& s, V& r, V& largest_r) const {
    const V mean = beta1.mean(s, g);
    V square = beta2.mean_square(r, g);
    s = mean;
    r = square;
    if constexpr (AmsGrad) largest_r = square = max(square, largest_r);
    const V denominator = root(square);
    return {rate * mean / denominator, denominator};
  }
};

// r = ρr + (1 - ρ) g², d = g √(u + ε) / √(r + ε), u = ρu + (1 - ρ) d², and w -= ηd.
// Settings: ρ, ε.
template <class T>
struct Adadelta : Response {
  static constexpr RuleInfo kInfo{"adadelta", 2, true};
  T rate, eps;
  Decay<T> rho;

  Adadelta(const double* settings, double lr, Clock)
      : Response{lr}, rate(lr), eps(settings[1]), rho(settings[0]) {}

  template <class V>
  DOWNSLOPE_INLINE Move<V> operator()(V g, V& r, V& u, V&) const {
    const V square = rho.mean_square(r, g), old_u = u;
    const V metric = sqrt(old_u + eps) / sqrt(square + eps), delta = metric * g;
    r = square;
    u = rho.mean_square(old_u, delta);
    return {rate * delta, 1 / metric};
  }
};

// s as in Adam, u = max(β₂u, |g| + ε), and w -= ηŝ / u. Settings: β₁, β₂, ε.
template <class T>
struct Adamax : Response {
  static constexpr RuleInfo kInfo{"adamax", 2, true};
  T rate, beta2, eps;
  Decay<T> beta1;

  Adamax(const double* settings, double lr, Clock clock)
      : Response{lr},
        rate(lr / bias_correction(settings[0], clock)),
        beta2(settings[1]),
        eps(settings[2]),
        beta1(settings[0]) {}

  template <class V>
  DOWNSLOPE_INLINE Move<V> operator()(V g, V& s, V& u, V&) const {
    const V mean = beta1.mean(s, g), peak = max(abs(g) + eps, beta2 * u);
    s = mean;
    u = peak;
    return {rate * mean / peak, peak};
  }
};

// Adam with (1 - μₜ) g / (1 - Πₜ) + μₜ₊₁ s / (1 - Πₜ₊₁) in place of ŝ, where Πₜ = μ₁ ⋯ μₜ and
// μₜ = β₁ (1 - ½ · 0.96^(tψ)). The clock's scalar is Π. Settings: β₁, β₂, ε, eps_inside_sqrt, ψ.
template <class T>
struct NAdam : Response {
  static constexpr RuleInfo kInfo{"nadam", 2, true};
  T of_gradient, of_mean;
  Decay<T> beta1, beta2;
  Root<T> root;

  NAdam(const double* settings, double lr, Clock clock)
      : beta1(settings[0]),
        beta2(settings[1]),
        root(settings[2], settings[3], bias_correction(settings[1], clock)) {
    const auto mu_at = [&](double t) {
      return settings[0] * (1 - 0.5 * __builtin_pow(0.96, t * settings[4]));
    };
    const double mu = mu_at(clock.steps + 1), next = mu_at(clock.steps + 2);
    const double product = scalars[0] = clock.scalars[0] * mu;
    const double rate = lr * sqrt(bias_correction(settings[1], clock));
    const double now = rate * (1 - mu) / (1 - product), ahead = rate * next / (1 - product * next);
    gain = now + ahead * bias_correction(settings[0], clock);
    of_gradient = T(now);
    of_mean = T(ahead);
  }

  template <class V>
  DOWNSLOPE_INLINE Move<V> operator()(V g, V& s, V& r, V&) const {
    const V mean = beta1.mean(s, g), square = beta2.mean_square(r, g);
    s = mean;
    r = square;
    const V denominator = root(square);
    return {mul_add(of_gradient, g, of_mean * mean) / denominator, denominator};
  }
};

// Adam, with its rate cut while r rests on few gradients. With too few for the variance of the
// adaptive rate to be finite, w -= ηŝ. Settings: β₁, β₂, ε, eps_inside_sqrt.
template <class T>
struct RAdam : Response {
  static constexpr RuleInfo kInfo{"radam", 2, true};
  static constexpr double kLeastLength = 5;  // PyTorch's. The paper has 4.
  T rate, rectified;
  Decay<T> beta1, beta2;
  Root<T> root;

  RAdam(const double* settings, double lr, Clock clock)
      : beta1(settings[0]), beta2(settings[1]), root(settings[2], settings[3]) {
    // The lengths of the simple moving average that resembles r: in the limit, and now.
    const double t = clock.steps + 1, correction = bias_correction(settings[1], clock);
    const double limit = 2 / (1 - settings[1]) - 1;
    const double length = limit - 2 * t * __builtin_pow(settings[1], t) / correction;
    const auto precision = [](double rho) { return (rho - 4) * (rho - 2) / rho; };
    rectified = length > kLeastLength;
    gain = rectified ? lr * sqrt(correction * precision(length) / precision(limit)) : lr;
    rate = T(gain / bias_correction(settings[0], clock));
  }

  template <class V>
  DOWNSLOPE_INLINE Move<V> operator()(V g, V& s, V& r, V&) const {
    const V mean = beta1.mean(s, g), square = beta2.mean_square(r, g);
    s = mean;
    r = square;
    const V adaptive = root(square), denominator = rectified != 0 ? adaptive : V(1);
    return {rate * mean / denominator, denominator};
  }
};

// w = (1 - λη) w - ηg, with η = lr / (1 + λ·lr·t)^α. The state is the mean of the weights after
// step t₀. The clock's scalars are η and the weight in that mean, which PyTorch computes a step
// ahead. Settings: λ, α, t₀.
template <class T>
struct Asgd : Sgd<T> {
  static constexpr RuleInfo kInfo{.name = "asgd", .states = 1, .averages = true};

  Asgd(const double* settings, double lr, Clock clock)
      : Sgd<T>(settings, clock.steps == 0 ? lr : clock.scalars[0], clock) {
    const double t = clock.steps + 1;
    this->shrink = settings[0] * this->gain;
    this->average_weight = clock.scalars[1];
    this->scalars[0] = lr / __builtin_pow(1 + settings[0] * lr * t, settings[1]);
    this->scalars[1] = 1 / max(t - settings[2], 1.0);
  }
};

// Each entry moves against its gradient's sign by a size of its own, which grows while the sign
// holds. When it turns, the size shrinks and the entry sits out one step.
// Settings: the factors to shrink and to grow by, and the least and the greatest size.
template <class T>
struct Rprop : Response {
  static constexpr RuleInfo kInfo{"rprop", 2, false};
  T down, up, least, most;

  Rprop(const double* settings, double, Clock)
      : Response{0}, down(settings[0]), up(settings[1]), least(settings[2]), most(settings[3]) {}

  template <class V>
  DOWNSLOPE_INLINE Move<V> operator()(V g, V& previous, V& size, V&) const {
    const V agreement = g * previous, kept = select(agreement < 0, T(0), g);
    const V factor = select(agreement < 0, down, select(agreement > 0, up, T(1)));
    const V length = clamp(size * factor, least, most);
    previous = kept;
    size = length;
    return {select(abs(kept) > 0, copysign(length, kept), T(0))};
  }
};

// c = β₁s + (1 - β₁) g, w -= η sign(c), and then s = β₂s + (1 - β₂) g. Settings: β₁, β₂.
template <class T>
struct Lion : Response {
  static constexpr RuleInfo kInfo{"lion", 1, true};
  T rate;
  Decay<T> beta1, beta2;

  Lion(const double* settings, double lr, Clock clock)
      : Response{lr * (1 - settings[0] * __builtin_pow(settings[1], clock.steps))},
        rate(lr),
        beta1(settings[0]),
        beta2(settings[1]) {}

  template <class V>
  DOWNSLOPE_INLINE Move<V> operator()(V g, V& s, V&, V&) const {
    const V blend = beta1.mean(s, g);
    s = beta2.mean(s, g);
    return {rate * select(abs(blend) > 0, copysign(T(1), blend), blend), abs(blend)};
  }
};

// With d = g / (√r̂ + ε) + λw: z -= ηd, and the average x takes a share c of z. The weights are
// β₁x + (1 - β₁) z, so x needs no array. Settings: β₁, β₂, ε, λ, the group's steps so far, c.
template <class T>
struct ScheduleFree : Response {
  static constexpr RuleInfo kInfo{"schedule_free", 2, false};
  T rate, through_z, share, decay, begun, scale;
  Decay<T> beta2;
  Root<T> root;

  ScheduleFree(const double* settings, double lr, Clock clock)
      : ScheduleFree(settings, lr, clock, bias_correction(settings[1], {settings[4], 0, {}})) {}

  ScheduleFree(const double* settings, double lr, Clock clock, double correction)
      : Response{0},
        rate(lr),
        through_z(lr * (1 - settings[0] * (1 - settings[5]))),
        share(settings[5]),
        decay(settings[3]),
        begun(clock.steps > 0),
        scale(sqrt(correction)),
        beta2(settings[1]),
        root(settings[2], false, correction) {}

  template <class V>
  DOWNSLOPE_INLINE Move<V> operator()(V g, V& z, V& r, V&, Site<V> site) const {
    const V w = site.weight, stored = z, old_z = begun != 0 ? stored : w;
    const V square = beta2.mean_square(r, g), d = mul_add(decay, w, scale * g / root(square));
    r = square;
    z = mul_add(-rate, d, old_z);
    return {mul_add(share, w - old_z, through_z * d)};
  }
};

// Those that the linear models are built with.
template <class T>
using BasicRules =
    RuleList<Sgd<T>, Momentum<T, false>, Momentum<T, true>, AdaGrad<T>, RmsProp<T, false, false>,
             RmsProp<T, false, true>, RmsProp<T, true, false>, RmsProp<T, true, true>,
             Adam<T, false>, Adam<T, true>>;

template <class T>
using EntrywiseRules =
    typename BasicRules<T>::template With<Adadelta<T>, Adamax<T>, NAdam<T>, RAdam<T>, Asgd<T>,
                                          Rprop<T>, Lion<T>, ScheduleFree<T>>;

}  // namespace downslope::DOWNSLOPE_ISA
