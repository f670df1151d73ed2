// The 16-bit floats, in integer arithmetic that vectorizes and never meets a subnormal float32.
#pragma once

#include "kernels/simd.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace downslope::DOWNSLOPE_ISA {

// The rounding functions round away from zero if `noise`, below 2¹⁶, and the fraction that is cut
// off add up to 2¹⁶. So uniform noise makes them unbiased, and this constant rounds to the nearest.
constexpr std::uint32_t kToNearest = 0x8000;

DOWNSLOPE_INLINE float from_bfloat16(std::uint32_t bits) { return from_bits<float>(bits << 16); }

template <class T>
DOWNSLOPE_INLINE void widen_bfloat16(const std::uint16_t* half, size_t n, T* out) {
  size_t done = 0;
#if defined(__AVX2__) && !defined(__AVX512F__)
  // One shuffle for eight values, where the compiler's loop takes nearly three instructions.
  constexpr long long kLow = 0x0302'8080'0100'8080, kNext = 0x0404'0000'0404'0000;
  const __m256i places = _mm256_setr_epi64x(kLow, kLow + kNext, kLow + 2 * kNext, kLow + 3 * kNext);
  if constexpr (!kIsDouble<T>) {
#pragma GCC unroll 4
    for (; done < n / 8 * 8; done += 8) {
      const __m128i eight = _mm_loadu_si128(reinterpret_cast<const __m128i*>(half + done));
      const __m256i wide = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(eight), places);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + done), wide);
    }
  }
#endif
  each(n - done, [=](size_t i) DOWNSLOPE_LAMBDA { out[done + i] = from_bfloat16(half[done + i]); });
}

// A NaN that arithmetic made, or that came from a 16-bit float, stays one.
DOWNSLOPE_INLINE std::uint16_t round_to_bfloat16(float x, std::uint32_t noise) {
  return std::uint16_t((to_bits(x) + noise) >> 16);
}

constexpr std::int32_t kFloat16Infinity = 0x7C00, kFloat16Nan = 0x7E00, kFloat16Normal = 0x400;
constexpr std::int32_t kFloat16Rebias = (127 - 15) << 23;

DOWNSLOPE_INLINE float from_float16(std::uint32_t bits) {
  const std::int32_t size = bits & 0x7FFF;
  const float normal = from_bits<float>((size << 13) + kFloat16Rebias);
  const float finite = size < kFloat16Normal ? float(size) * 0x1p-24f : normal;
  const float other = size == kFloat16Infinity ? kInfinity<float> : __builtin_nanf("");
  return from_bits<float>(to_bits(size < kFloat16Infinity ? finite : other) | (bits & 0x8000)
                                                                                  << 16);
}

DOWNSLOPE_INLINE std::uint32_t round_to_float16(float x, std::uint32_t noise) {
  const float size = abs(x), bounded = size < 0x1p16f ? size : 0x1p16f;
  const std::int32_t normal =
      (std::int32_t(to_bits(bounded) + (noise >> 3)) - kFloat16Rebias) >> 13;
  const std::int32_t fixed = std::int32_t(min(bounded, 0x1p-14f) * 0x1p40f);
  const std::int32_t rounded = size < 0x1p-14f ? (fixed + std::int32_t(noise)) >> 16 : normal;
  return std::uint32_t(size != size ? kFloat16Nan : rounded) | (to_bits(x) >> 16 & 0x8000);
}

}  // namespace downslope::DOWNSLOPE_ISA
