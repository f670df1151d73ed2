// A few vectors that act as one number, so that one formula serves a scalar and a whole cache line.
//
// The step's inner loops use these in place of `omp simd`, which cannot vectorize a loop that may
// stop early or skip a stage. Every operation rounds exactly as its scalar namesake in simd.h does.
#pragma once

#include "kernels/simd.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace downslope::DOWNSLOPE_ISA {

#if defined(__AVX512BW__)
#define DOWNSLOPE_X86(name) _mm512_##name
constexpr size_t kVectorBytes = 64;
#elif defined(__AVX2__)
#define DOWNSLOPE_X86(name) _mm256_##name
constexpr size_t kVectorBytes = 32;
#else
#define DOWNSLOPE_X86(name) _mm_##name
constexpr size_t kVectorBytes = 16;
#endif

template <class T, size_t Bytes = kVectorBytes>
struct VectorOf {
  using Type [[gnu::vector_size(Bytes)]] = T;
};
using Floats = VectorOf<float>::Type;
using Doubles = VectorOf<double>::Type;
using Words = VectorOf<std::uint32_t>::Type;
using Halves = VectorOf<std::uint16_t>::Type;

// These two take a scalar, a vector or a Pack, at any alignment.
template <class V>
DOWNSLOPE_INLINE V load(const void* from) {
  V value;
  if constexpr (std::is_class_v<V>) {
    value = V::from([=](size_t k) DOWNSLOPE_LAMBDA {
      return load<typename V::Vector>(static_cast<const char*>(from) + k * kVectorBytes);
    });
  } else {
    __builtin_memcpy(&value, from, sizeof value);
  }
  return value;
}

template <class V>
DOWNSLOPE_INLINE void store(V value, void* to) {
  if constexpr (std::is_class_v<V>) {
    store(value.part[0], to);
    if constexpr (sizeof value > kVectorBytes) {
      store(value.part[1], static_cast<char*>(to) + kVectorBytes);
    }
  } else {
    __builtin_memcpy(to, &value, sizeof value);
  }
}

// What C++'s operators do not offer for one vector.
namespace native {

#if defined(__AVX512BW__)
// With a full mask, since GCC 12 warns of the undefined operand that the plain forms pass.
DOWNSLOPE_INLINE Floats sqrt(Floats x) { return _mm512_maskz_sqrt_ps(0xFFFF, x); }
DOWNSLOPE_INLINE Doubles sqrt(Doubles x) { return _mm512_maskz_sqrt_pd(0xFF, x); }
DOWNSLOPE_INLINE Floats max(Floats x, Floats y) { return _mm512_maskz_max_ps(0xFFFF, y, x); }
DOWNSLOPE_INLINE Doubles max(Doubles x, Doubles y) { return _mm512_maskz_max_pd(0xFF, y, x); }
DOWNSLOPE_INLINE Floats min(Floats x, Floats y) { return _mm512_maskz_min_ps(0xFFFF, y, x); }
DOWNSLOPE_INLINE Doubles min(Doubles x, Doubles y) { return _mm512_maskz_min_pd(0xFF, y, x); }
#elif defined(__x86_64__)
DOWNSLOPE_INLINE Floats sqrt(Floats x) { return DOWNSLOPE_X86(sqrt_ps)(x); }
DOWNSLOPE_INLINE Doubles sqrt(Doubles x) { return DOWNSLOPE_X86(sqrt_pd)(x); }
DOWNSLOPE_INLINE Floats max(Floats x, Floats y) { return DOWNSLOPE_X86(max_ps)(y, x); }
DOWNSLOPE_INLINE Doubles max(Doubles x, Doubles y) { return DOWNSLOPE_X86(max_pd)(y, x); }
DOWNSLOPE_INLINE Floats min(Floats x, Floats y) { return DOWNSLOPE_X86(min_ps)(y, x); }
DOWNSLOPE_INLINE Doubles min(Doubles x, Doubles y) { return DOWNSLOPE_X86(min_pd)(y, x); }
#else
using DOWNSLOPE_ISA::max, DOWNSLOPE_ISA::min;
#if defined(__aarch64__)
DOWNSLOPE_INLINE Floats sqrt(Floats x) { return Floats(vsqrtq_f32(float32x4_t(x))); }
DOWNSLOPE_INLINE Doubles sqrt(Doubles x) { return Doubles(vsqrtq_f64(float64x2_t(x))); }
#else
template <class Vector>
DOWNSLOPE_INLINE Vector sqrt(Vector x) {
  for (size_t i = 0; i < sizeof x / sizeof x[0]; ++i) x[i] = DOWNSLOPE_ISA::sqrt(x[i]);
  return x;
}
#endif
#endif

#if defined(__FMA__)
DOWNSLOPE_INLINE Floats mul_add(Floats a, Floats b, Floats c) {
  return DOWNSLOPE_X86(fmadd_ps)(a, b, c);
}
DOWNSLOPE_INLINE Doubles mul_add(Doubles a, Doubles b, Doubles c) {
  return DOWNSLOPE_X86(fmadd_pd)(a, b, c);
}
#elif defined(__aarch64__)
DOWNSLOPE_INLINE Floats mul_add(Floats a, Floats b, Floats c) {
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}
DOWNSLOPE_INLINE Doubles mul_add(Doubles a, Doubles b, Doubles c) {
  return Doubles(vfmaq_f64(float64x2_t(c), float64x2_t(a), float64x2_t(b)));
}
#else
using DOWNSLOPE_ISA::mul_add;
#endif

#if defined(__AVX512BW__)
DOWNSLOPE_INLINE Doubles widened(const float* x) {
  return _mm512_maskz_cvtps_pd(0xFF, _mm256_loadu_ps(x));
}
#elif defined(__AVX2__)
DOWNSLOPE_INLINE Doubles widened(const float* x) { return _mm256_cvtps_pd(_mm_loadu_ps(x)); }
#endif

template <class Vector>
DOWNSLOPE_INLINE bool any_nonfinite(Vector x) {
#if defined(__AVX512BW__)
  constexpr int kNanOrInfinite = 0x99;
  if constexpr (sizeof x[0] == 4) return _mm512_fpclass_ps_mask(__m512(x), kNanOrInfinite);
  return _mm512_fpclass_pd_mask(__m512d(x), kNanOrInfinite);
#else
  const auto is_nan = x - x != 0;
#if defined(__AVX2__)
  return !_mm256_testz_ps(__m256(is_nan), __m256(is_nan));
#else
  const auto both = VectorOf<std::uint64_t>::Type(is_nan);
  return both[0] | both[1];
#endif
#endif
}

}  // namespace native

template <class T, size_t Parts>
struct Pack {
  static_assert(Parts == 1 || Parts == 2);
  using Vector = typename VectorOf<T>::Type;
  using Integers = decltype(Vector() < Vector());
  struct Mask {
    Integers part[Parts];
  };

  Vector part[Parts];

  Pack() = default;
  DOWNSLOPE_INLINE Pack(T x) {
    part[0] = x - Vector{};
    part[Parts - 1] = x - Vector{};
  }

  // Part k is make(k).
  template <class Result = Pack, class Make>
  DOWNSLOPE_INLINE static Result from(Make make) {
    Result result;
    result.part[0] = make(0);
    if constexpr (Parts == 2) result.part[1] = make(1);
    return result;
  }

#define DOWNSLOPE_PARTWISE(Result, signature, value)                         \
  DOWNSLOPE_INLINE friend Result signature {                                 \
    return from<Result>([&](size_t k) DOWNSLOPE_LAMBDA { return (value); }); \
  }
  // clang-format off
  DOWNSLOPE_PARTWISE(Pack, operator-(Pack a), -a.part[k])
  DOWNSLOPE_PARTWISE(Pack, operator+(Pack a, Pack b), a.part[k] + b.part[k])
  DOWNSLOPE_PARTWISE(Pack, operator-(Pack a, Pack b), a.part[k] - b.part[k])
  DOWNSLOPE_PARTWISE(Pack, operator*(Pack a, Pack b), a.part[k] * b.part[k])
  DOWNSLOPE_PARTWISE(Pack, operator/(Pack a, Pack b), a.part[k] / b.part[k])
  DOWNSLOPE_PARTWISE(Mask, operator<(Pack a, Pack b), a.part[k] < b.part[k])
  DOWNSLOPE_PARTWISE(Mask, operator>(Pack a, Pack b), a.part[k] > b.part[k])
  DOWNSLOPE_PARTWISE(Pack, select(Mask m, Pack a, Pack b), m.part[k] ? a.part[k] : b.part[k])
  DOWNSLOPE_PARTWISE(Pack, sqrt(Pack a), native::sqrt(a.part[k]))
  DOWNSLOPE_PARTWISE(Pack, max(Pack a, Pack b), native::max(a.part[k], b.part[k]))
  DOWNSLOPE_PARTWISE(Pack, min(Pack a, Pack b), native::min(a.part[k], b.part[k]))
  DOWNSLOPE_PARTWISE(Pack, abs(Pack a), Vector(Integers(a.part[k]) & ~signs()))
  DOWNSLOPE_PARTWISE(Pack, copysign(Pack a, Pack b),
                     Vector((Integers(a.part[k]) & ~signs()) | (Integers(b.part[k]) & signs())))
  DOWNSLOPE_PARTWISE(Pack, mul_add(Pack a, Pack b, Pack c),
                     native::mul_add(a.part[k], b.part[k], c.part[k]))
  // clang-format on
#undef DOWNSLOPE_PARTWISE

  DOWNSLOPE_INLINE friend Pack clamp(Pack x, Pack lower, Pack upper) {
    return min(max(x, lower), upper);
  }

  // False if all values are finite, unless two of them add up to an infinity.
  DOWNSLOPE_INLINE friend bool may_be_nonfinite(Pack x) {
    return native::any_nonfinite(Parts == 1 ? x.part[0] : x.part[0] + x.part[Parts - 1]);
  }

 private:
  DOWNSLOPE_INLINE static Integers signs() { return Integers(-Vector{}); }
};

template <class T>
DOWNSLOPE_INLINE T select(bool condition, T a, T b) {
  return condition ? a : b;
}

template <class T>
DOWNSLOPE_INLINE bool may_be_nonfinite(T x) {
  return !is_finite(x);
}

// What the step's loops take at once: a cache line on x86 with AVX, and otherwise half of one.
template <class T>
using LinePack = Pack<T, kVectorBytes == 64 ? 1 : 2>;

// Asks for the cache line at an address, which may lie outside any array.
DOWNSLOPE_INLINE void prefetch(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

DOWNSLOPE_INLINE std::uintptr_t address_of(const void* array, size_t bytes = 0) {
  return reinterpret_cast<std::uintptr_t>(array) + bytes;
}

}  // namespace downslope::DOWNSLOPE_ISA
