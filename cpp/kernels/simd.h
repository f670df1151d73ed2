// Scalar helpers that vectorize, and the loops that vectorize them.
//
// Code in this directory is built once per instruction set. It calls no inline function or template
// from outside its own namespace, the standard library's included, because the linker keeps one
// copy of those for all builds and may keep the AVX one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#define DOWNSLOPE_INLINE [[gnu::always_inline]] inline
#define DOWNSLOPE_LAMBDA __attribute__((always_inline))

namespace downslope::DOWNSLOPE_ISA {

using std::size_t;

template <class T>
constexpr bool kIsDouble = std::is_same_v<T, double>;
template <class T>
constexpr T kInfinity = T(__builtin_inf());
template <class T>
constexpr T kEpsilon = T(kIsDouble<T> ? 0x1p-52 : 0x1p-23);

template <class T>
using Bits = std::conditional_t<kIsDouble<T>, std::uint64_t, std::uint32_t>;

template <class T>
DOWNSLOPE_INLINE Bits<T> to_bits(T x) {
  return __builtin_bit_cast(Bits<T>, x);
}
template <class T>
DOWNSLOPE_INLINE T from_bits(Bits<T> bits) {
  return __builtin_bit_cast(T, bits);
}

DOWNSLOPE_INLINE float sqrt(float x) { return __builtin_sqrtf(x); }
DOWNSLOPE_INLINE double sqrt(double x) { return __builtin_sqrt(x); }
DOWNSLOPE_INLINE float abs(float x) { return __builtin_fabsf(x); }
DOWNSLOPE_INLINE double abs(double x) { return __builtin_fabs(x); }
DOWNSLOPE_INLINE float copysign(float x, float sign) { return __builtin_copysignf(x, sign); }
DOWNSLOPE_INLINE double copysign(double x, double sign) { return __builtin_copysign(x, sign); }

// a·b + c, rounded once where the hardware can.
template <class T>
DOWNSLOPE_INLINE T mul_add(T a, T b, T c) {
#if defined(__FMA__) || defined(__aarch64__)
  if constexpr (kIsDouble<T>) {
    return __builtin_fma(a, b, c);
  } else {
    return __builtin_fmaf(a, b, c);
  }
#else
  return a * b + c;
#endif
}

// These three return NaN when their first argument is NaN.
template <class T>
DOWNSLOPE_INLINE T max(T x, T bound) {
  return x < bound ? bound : x;
}
template <class T>
DOWNSLOPE_INLINE T min(T x, T bound) {
  return bound < x ? bound : x;
}
template <class T>
DOWNSLOPE_INLINE T clamp(T x, T lower, T upper) {
  return min(max(x, lower), upper);
}

// Moves x towards zero by `amount`, and stops at exactly zero.
template <class T>
DOWNSLOPE_INLINE T soft_threshold(T x, T amount) {
  return x - clamp(x, -amount, amount);
}

template <class T>
DOWNSLOPE_INLINE bool is_finite(T x) {
  return abs(x) < kInfinity<T>;
}

// A count known at compile time. A loop over one has no tail and unrolls.
template <size_t N>
struct Fixed {
  DOWNSLOPE_INLINE constexpr operator size_t() const { return N; }
};

// Calls body(i) for i in [0, n). The calls must not depend on each other.
template <class Count, class Body>
DOWNSLOPE_INLINE void each(Count n, Body body) {
  const size_t count = n;
#pragma omp simd
  for (size_t i = 0; i < count; ++i) body(i);
}

// Calls body(offset, count) on whole blocks of [begin, end), then on what remains.
template <size_t Block, class Body>
DOWNSLOPE_INLINE void each_block(size_t begin, size_t end, Body body) {
  for (; end - begin >= Block; begin += Block) body(begin, Fixed<Block>{});
  if (begin < end) body(begin, end - begin);
}

template <class T, class Count>
DOWNSLOPE_INLINE void copy(const T* from, Count n, T* to) {
  each(n, [=](size_t i) DOWNSLOPE_LAMBDA { to[i] = from[i]; });
}

template <class T, class Count>
DOWNSLOPE_INLINE bool all_finite(const T* x, Count n) {
  Bits<T> seen = 0;  // x - x is zero or NaN.
  const size_t count = n;
#pragma omp simd reduction(| : seen)
  for (size_t i = 0; i < count; ++i) seen |= to_bits(x[i] - x[i]);
  return Bits<T>(seen << 1) == 0;
}

}  // namespace downslope::DOWNSLOPE_ISA
