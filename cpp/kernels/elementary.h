// exp and log over the ranges that the losses need, in a form that vectorizes.
#pragma once

#include "kernels/simd.h"

namespace downslope::DOWNSLOPE_ISA {

template <class T>
constexpr int kMantissaBits = kIsDouble<T> ? 52 : 23;

// ln 2 in two parts. The first is short, so its product with an exponent is exact.
template <class T>
constexpr T kLn2High = T(kIsDouble<T> ? 0x1.62e42feep-1 : 0x1.62e4p-1);
template <class T>
constexpr T kLn2Low = T(kIsDouble<T> ? 0x1.a39ef35793c76p-33 : 0x1.7f7d1cf79abcap-20);

// 1 + x/K (1 + x/(K+1) (1 + ...)) up to the term of degree Last, divided by (K-1)!.
template <int K, int Last, class T>
DOWNSLOPE_INLINE T exp_series(T x, double coefficient = 1) {
  if constexpr (K > Last) {
    return T(coefficient);
  } else {
    return mul_add(exp_series<K + 1, Last>(x, coefficient / K), x, T(coefficient));
  }
}

// 1/K + z/(K+2) + z²/(K+4) + ... + z^j/Last.
template <int K, int Last, class T>
DOWNSLOPE_INLINE T atanh_series(T z) {
  if constexpr (K == Last) {
    return T(1.0 / K);
  } else {
    return mul_add(atanh_series<K + 2, Last>(z), z, T(1.0 / K));
  }
}

// eˣ for x up to 709, as 2ᵏ·eʳ with |r| ≤ ½ ln 2. It is 0 where the result would be about
// subnormal.
template <class T>
DOWNSLOPE_INLINE T exp_finite(T x) {
  constexpr T kLowest = T(kIsDouble<T> ? -708 : -87);
  constexpr T kRounder = T(kIsDouble<T> ? 0x1.8p52 : 0x1.8p23);  // Its last bits take round(·).
  const T bounded = max(x, kLowest);
  const T shifted = mul_add(bounded, T(1.4426950408889634), kRounder);
  const T k = shifted - kRounder;
  const T r = mul_add(-k, kLn2Low<T>, mul_add(-k, kLn2High<T>, bounded));
  const T power = from_bits<T>((to_bits(shifted) << kMantissaBits<T>)+to_bits(T(1)));
  return x < kLowest ? 0 : exp_series<1, (kIsDouble<T> ? 13 : 7)>(r) * power;
}

// (eˣ - 1) / x, given eˣ.
template <class T>
DOWNSLOPE_INLINE T exprel(T x, T exp_x) {
  const T near = exp_series<2, 8>(x), far = (exp_x - 1) / x;
  return abs(x) < T(0x1p-6) ? near : far;
}

// ln(1 + u) for finite u ≥ 0. With 1 + u = 2ᵏ(1 + f) and s = f / (2 + f), it is k ln 2 + 2 atanh s.
template <class T>
DOWNSLOPE_INLINE T log1p_nonnegative(T u) {
  constexpr T kWhole = T(kIsDouble<T> ? 0x1p52 : 0x1p23);  // Its last bits read as an integer.
  const Bits<T> k_bits = (to_bits(1 + u) - to_bits(T(0.70710678118654752))) >> kMantissaBits<T>;
  const T k = from_bits<T>(k_bits | to_bits(kWhole)) - kWhole;
  const T inverse = from_bits<T>(to_bits(T(1)) - (k_bits << kMantissaBits<T>));
  const T f = mul_add(u, inverse, inverse - 1);  // From u itself: 1 + u has lost its last bits.
  const T s = f / (2 + f), z = s * s;
  const T rest = 2 * z * atanh_series<3, (kIsDouble<T> ? 21 : 9)>(z);
  return mul_add(k, kLn2High<T>, f - mul_add(s, f - rest, -k * kLn2Low<T>));  // 2s = f - sf
}

// ln x, for finite x > 0 whose reciprocal is finite.
template <class T>
DOWNSLOPE_INLINE T log_positive(T x) {
  const T size = log1p_nonnegative(x < 1 ? (1 - x) / x : x - 1);
  return x < 1 ? -size : size;
}

}  // namespace downslope::DOWNSLOPE_ISA
