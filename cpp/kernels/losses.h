// The scalar losses, each written once for one example with target y and prediction p.
//
// Calling a loss returns its value and its subdifferential with respect to p. To add one, write it
// here and name it in `AllLosses`.
#pragma once

#include "kernels/elementary.h"
#include "kernels/loss_api.h"

namespace downslope::DOWNSLOPE_ISA {

// A caller pays only for the fields that it reads.
template <class T>
struct LossPoint {
  T value;
  T slope;         // The subgradient of least magnitude. NaN if y or p is.
  T lower, upper;  // The ends of the subdifferential.
};

template <class T>
DOWNSLOPE_INLINE LossPoint<T> smooth(T value, T slope) {
  return {value, slope, slope, slope};
}

// A loss of r = p - y that is zero on [-width, width], and has the slopes `down` and `up` outside.
template <class T>
DOWNSLOPE_INLINE LossPoint<T> valley(T r, T width, T down, T up) {
  const T outside = soft_threshold(r, width);
  const T slope = outside > 0 ? up : (outside < 0 ? down : outside);
  return {slope * outside, slope, r == -width ? down : slope, r == width ? up : slope};
}

// max(|r| - ε, 0). With ε = 0 it is the absolute loss.
template <class T>
struct EpsilonInsensitive {
  static constexpr LossInfo kInfo{"epsilon_insensitive", false};
  double epsilon;

  DOWNSLOPE_INLINE LossPoint<T> operator()(T y, T p) const {
    return valley<T>(p - y, T(epsilon), -1, 1);
  }
};

// q (y - p) where p < y, and (1 - q)(p - y) elsewhere.
template <class T>
struct Quantile {
  static constexpr LossInfo kInfo{"quantile", false};
  double q;

  DOWNSLOPE_INLINE LossPoint<T> operator()(T y, T p) const {
    return valley<T>(p - y, 0, T(-q), T(1 - q));
  }
};

// ½r² for |r| ≤ δ, and δ(|r| - ½δ) beyond.
template <class T>
struct Huber {
  static constexpr LossInfo kInfo{"huber", false};
  double delta;

  DOWNSLOPE_INLINE LossPoint<T> operator()(T y, T p) const {
    const T r = p - y, slope = clamp(r, T(-delta), T(delta));
    return smooth(slope * (r - slope / 2), slope);
  }
};

// ½r².
template <class T>
struct Squared {
  static constexpr LossInfo kInfo{"squared", false};

  DOWNSLOPE_INLINE LossPoint<T> operator()(T y, T p) const {
    const T r = p - y;
    return smooth(r / 2 * r, r);
  }
};

// max(1 - yp, 0).
template <class T>
struct Hinge {
  static constexpr LossInfo kInfo{"hinge", true};

  DOWNSLOPE_INLINE LossPoint<T> operator()(T y, T p) const {
    const T gap = 1 - y * p, value = max(gap, T(0));
    const T slope = gap > 0 ? -y : value, other = gap == 0 ? -y : slope;
    return {value, slope, min(slope, other), max(slope, other)};
  }
};

// max(1 - yp, 0)².
template <class T>
struct SquaredHinge {
  static constexpr LossInfo kInfo{"squared_hinge", true};

  DOWNSLOPE_INLINE LossPoint<T> operator()(T y, T p) const {
    const T gap = max(1 - y * p, T(0));
    return smooth(gap * gap, -2 * y * gap);
  }
};

// The squared hinge down to yp = -1, and its tangent below (Zhang, 2004).
template <class T>
struct ModifiedHuber {
  static constexpr LossInfo kInfo{"modified_huber", true};

  DOWNSLOPE_INLINE LossPoint<T> operator()(T y, T p) const {
    const T gap = max(1 - y * p, T(0)), capped = min(gap, T(2));
    return smooth(capped * (2 * gap - capped), -2 * y * capped);
  }
};

// max(|r| - ε, 0)².
template <class T>
struct SquaredEpsilonInsensitive {
  static constexpr LossInfo kInfo{"squared_epsilon_insensitive", false};
  double epsilon;

  DOWNSLOPE_INLINE LossPoint<T> operator()(T y, T p) const {
    const T outside = soft_threshold(p - y, T(epsilon));
    return smooth(outside * outside, 2 * outside);
  }
};

// ln(1 + exp(-yp)), from exp(-|yp|), which cannot overflow.
template <class T>
struct Logistic {
  static constexpr LossInfo kInfo{"logistic", true};

  DOWNSLOPE_INLINE LossPoint<T> operator()(T y, T p) const {
    const T margin = y * p, e = exp_finite(-abs(margin));
    return smooth(max(-margin, T(0)) + log1p_nonnegative(e), -y * (margin < 0 ? 1 : e) / (1 + e));
  }
};

// Half the Tweedie deviance of y from the mean μ = exp(p), whose slope is μ^(2-power) -
// y·μ^(1-power). A power of 1 is Poisson's, and 2 is the gamma's. It is computed from r = ln(μ /
// y), so that a close fit keeps its digits, and neither of those powers is a special case.
template <class T>
struct Tweedie {
  static constexpr LossInfo kInfo{"tweedie", false};
  double power;

  // The loss is factor · (e^(αr) / α - share · e^(βr) / β) and a constant, with α = 2 - power and
  // β = 1 - power. `share` is 1 for a positive y, and otherwise y.
  struct Terms {
    T r, factor, share, exp_alpha, exp_beta;
  };

  // A trial step may overshoot by any amount. The product of two such values is still finite.
  DOWNSLOPE_INLINE static T capped_exp(T x) {
    return exp_finite(min(x, T(kIsDouble<T> ? 300 : 40)));
  }
  DOWNSLOPE_INLINE static T log_of(T y) {
    return log_positive(y > 0 ? max(y, T(kIsDouble<T> ? 1e-300 : 1e-37)) : 1);
  }
  DOWNSLOPE_INLINE T alpha() const { return T(2 - power); }
  DOWNSLOPE_INLINE T beta() const { return T(1 - power); }

  DOWNSLOPE_INLINE Terms terms(T y, T p) const {
    const T log_y = log_of(y), r = p - log_y;
    return {r, capped_exp(alpha() * log_y), y > 0 ? 1 : y, capped_exp(alpha() * r),
            capped_exp(beta() * r)};
  }

  DOWNSLOPE_INLINE LossPoint<T> operator()(T y, T p) const {
    const auto [r, factor, share, a, b] = terms(y, p);
    const T positive = r * (exprel(alpha() * r, a) - exprel(beta() * r, b));
    const T other = a * (1 / alpha()) - (y < 0 ? y * b * (1 / beta()) : 0);
    return smooth(factor * (y > 0 ? positive : other), factor * (a - share * b));
  }

  // The second derivative. Outside the powers from 1 to 2 it can be negative, and its expected
  // value stands in (Fisher's scoring).
  DOWNSLOPE_INLINE T curvature(T y, T p) const {
    const Terms t = terms(y, p);
    const T own = abs(power - 1.5) <= 0.5 ? beta() : 0;
    return t.factor * ((1 + own) * t.exp_alpha - own * t.share * t.exp_beta);
  }
};

// 1 where yp ≤ 0. It has no useful slope.
template <class T>
struct ZeroOne {
  static constexpr LossInfo kInfo{"zero_one", true};

  DOWNSLOPE_INLINE LossPoint<T> operator()(T y, T p) const {
    return smooth<T>(p != p ? p : (y * p > 0 ? 0 : 1), 0);
  }
};

template <class Loss>
Loss make_loss(double parameter) {
  if constexpr (std::is_empty_v<Loss>) {
    return {};
  } else {
    return {parameter};
  }
}

template <class T, template <class> class... Losses>
struct LossList {
  static constexpr LossInfo kInfo[] = {Losses<T>::kInfo...};
  static constexpr int kCount = sizeof...(Losses);

  template <class Visitor>
  static void visit(int loss, double parameter, Visitor visitor) {
    int index = 0;
    (void)((index++ == loss && (visitor(make_loss<Losses<T>>(parameter)), true)) || ...);
  }
};

template <class T>
using AllLosses = LossList<T, EpsilonInsensitive, Quantile, Huber, Squared, Hinge, SquaredHinge,
                           Logistic, Tweedie, ZeroOne, ModifiedHuber, SquaredEpsilonInsensitive>;

}  // namespace downslope::DOWNSLOPE_ISA
