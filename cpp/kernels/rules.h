// The update rules, each written once for one value.
//
// A rule is built for one step from its settings, the learning rate and the array's clock. Called
// with a gradient and that entry's state, it updates the state and returns a Move. To add one,
// write it here and name it in `AllRules`.
#pragma once

#include "kernels/simd.h"
#include "kernels/step_api.h"

namespace downslope::DOWNSLOPE_ISA {

template <class T>
struct Move {
  T step;             // Subtracted from the weight.
  T denominator = 1;  // An adaptive rule's, for this entry. Its metric is one over that.
};

// Under a constant gradient g, a rule steps by gain · g / denominator. The soft threshold of `l1`
// is scaled in the same way, so the two balance exactly where g = ∓l1.
struct Response {
  double gain;
  double carry = 0;  // See Clock.
};

// √(r + inside) + outside. One of the two terms is zero.
template <class T>
struct Root {
  T inside, outside;

  Root(double eps, bool eps_inside, double r_scale = 1)
      : inside(eps_inside ? eps * r_scale : 0), outside(eps_inside ? 0 : eps * sqrt(r_scale)) {}

  DOWNSLOPE_INLINE T operator()(T r) const { return sqrt(r + inside) + outside; }
};

// r ← decay · r + (1 - decay) · x, for x = g or g².
template <class T>
struct Decay {
  T keep, take;

  explicit Decay(double decay) : keep(decay), take(1 - decay) {}

  DOWNSLOPE_INLINE T mean(T r, T g) const { return mul_add(keep, r, take * g); }
  DOWNSLOPE_INLINE T mean_square(T r, T g) const { return mul_add(take * g, g, keep * r); }
};

// w -= ηg.
template <class T>
struct Sgd : Response {
  static constexpr RuleInfo kInfo{"sgd", 0, false};
  T rate;

  Sgd(const double*, double lr, Clock) : Response{lr}, rate(lr) {}

  DOWNSLOPE_INLINE Move<T> operator()(T g, T&, T&, T&) const { return {rate * g}; }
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

  DOWNSLOPE_INLINE Move<T> operator()(T g, T& b, T&, T&) const {
    const T push = rate_in * g;
    b = mul_add(mu, b, push);
    return {rate_out * (Nesterov ? mul_add(mu, b, push) : b)};
  }
};

// r += g², and w -= ηg / (√r + ε), with η = lr / (1 + t · lr_decay).
// Settings: lr_decay, ε, eps_inside_sqrt.
template <class T>
struct AdaGrad : Response {
  static constexpr RuleInfo kInfo{"adagrad", 1, true};
  T rate;
  Root<T> root;

  AdaGrad(const double* settings, double lr, Clock clock)
      : Response{lr / (1 + clock.steps * settings[0])},
        rate(gain),
        root(settings[1], settings[2]) {}

  DOWNSLOPE_INLINE Move<T> operator()(T g, T& r, T&, T&) const {
    r = mul_add(g, g, r);
    const T denominator = root(r);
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

  DOWNSLOPE_INLINE Move<T> operator()(T g, T& r, T& second, T& third) const {
    T spread = rho.mean_square(r, g);
    const T old_r = r;
    r = spread;
    if constexpr (Centered) {
      // The new r - m², as a sum of terms that rounding cannot make negative.
      T& m = second;
      spread = rho.keep * mul_add(rho.take * (g - m), g - m, max(mul_add(-m, m, old_r), T(0)));
      m = rho.mean(m, g);
    }
    const T denominator = root(spread);
    if constexpr (WithMomentum) {
      T& buffer = Centered ? third : second;
      buffer = mul_add(mu, buffer, g / denominator);
      return {rate * buffer, denominator};
    }
    return {rate * g / denominator, denominator};
  }
};

// s = β₁s + (1 - β₁) g, r = β₂r + (1 - β₂) g², and w -= ηŝ / (√r̂ + ε), where hats divide by
// 1 - βᵗ. Both corrections are folded into η and ε. AMSGrad divides by the largest r so far.
// Settings: β₁, β₂, ε, eps_inside_sqrt.
template <class T, bool AmsGrad>
struct Adam : Response {
  static constexpr RuleInfo kInfo{AmsGrad ? "amsgrad" : "adam", 2 + AmsGrad, true};
  T rate;
  Decay<T> beta1, beta2;
  Root<T> root;

  Adam(const double* settings, double lr, Clock clock)
      : Adam(settings, lr, 1 - __builtin_pow(settings[0], clock.steps + 1),
             1 - __builtin_pow(settings[1], clock.steps + 1)) {}

  Adam(const double* settings, double lr, double correction1, double correction2)
      : Response{lr * sqrt(correction2)},
        rate(gain / correction1),
        beta1(settings[0]),
        beta2(settings[1]),
        root(settings[2], settings[3], correction2) {}

  DOWNSLOPE_INLINE Move<T> operator()(T g, T& s, T& r, T& largest_r) const {
    const T mean = beta1.mean(s, g);
    T square = beta2.mean_square(r, g);
    s = mean;
    r = square;
    if constexpr (AmsGrad) largest_r = square = max(square, largest_r);
    const T denominator = root(square);
    return {rate * mean / denominator, denominator};
  }
};

template <class... Rules>
struct RuleList {
  static constexpr RuleInfo kInfo[] = {Rules::kInfo...};
  static constexpr int kCount = sizeof...(Rules);

  // Calls visitor(rule) with the group's rule, built for the step that follows `clock`.
  template <class Visitor>
  static void visit(const Group& group, Clock clock, Visitor visitor) {
    int index = 0;
    (void)((index++ == group.rule && (visitor(Rules(group.settings, group.lr, clock)), true)) ||
           ...);
  }
};

template <class T>
using AllRules =
    RuleList<Sgd<T>, Momentum<T, false>, Momentum<T, true>, AdaGrad<T>, RmsProp<T, false, false>,
             RmsProp<T, false, true>, RmsProp<T, true, false>, RmsProp<T, true, true>,
             Adam<T, false>, Adam<T, true>>;

}  // namespace downslope::DOWNSLOPE_ISA
