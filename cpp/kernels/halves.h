// The 16-bit floats, in integer arithmetic that vectorizes and never meets a subnormal float32.
#pragma once

#include "kernels/pack.h"

namespace downslope::DOWNSLOPE_ISA {

// The most values that a codec takes at once. The few stretches of a step stay in the first cache.
constexpr size_t kStretch = 1024;

// Each entry of a stretch flips its own bits of the stretch's noise. Its rounding is then unbiased
// and independent from step to step, and the errors of neighbours spread evenly.
struct LaneOffsets {
  alignas(64) std::uint32_t of[kStretch];

  constexpr LaneOffsets() : of() {
    for (size_t i = 0; i < kStretch; ++i) of[i] = std::uint16_t(i * 40503);  // 2¹⁶ / golden ratio
  }
};
constexpr LaneOffsets kLaneOffsets;

// A run is one vector of floats. Two of them narrow to one vector.
constexpr size_t kRun = kVectorBytes / sizeof(float);
using Runs = Pack<float, 2>;

// The rounding functions round away from zero if `noise`, below 2¹⁶, and the fraction that is cut
// off add up to 2¹⁶. So uniform noise makes them unbiased, and this constant rounds to the nearest.
constexpr std::uint32_t kToNearest = 0x8000;

DOWNSLOPE_INLINE float from_bfloat16(std::uint32_t bits) { return from_bits<float>(bits << 16); }

// A NaN that arithmetic made, or that came from a 16-bit float, stays one.
DOWNSLOPE_INLINE std::uint16_t round_to_bfloat16(float x, std::uint32_t noise) {
  return std::uint16_t((to_bits(x) + noise) >> 16);
}

// The same two for a pair of runs that lie `apart`. The compiler's own loops take half as many
// instructions again.
DOWNSLOPE_INLINE Runs load_bfloat16(const std::uint16_t* first, size_t apart) {
  return Runs::from([=](size_t k) DOWNSLOPE_LAMBDA {
    const std::uint16_t* const half = first + k * apart;
#if defined(__AVX512BW__)
    return Floats(Words(_mm512_maskz_cvtepu16_epi32(0xFFFF, load<__m256i>(half))) << 16);
#elif defined(__AVX2__)
    constexpr Words kPlaces = Words{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
    const __m256i twice = _mm256_broadcastsi128_si256(load<__m128i>(half));
    return Floats(_mm256_shuffle_epi8(twice, __m256i(kPlaces)));
#else
    return Floats(__builtin_convertvector(load<VectorOf<std::uint16_t, 8>::Type>(half), Words)
                  << 16);
#endif
  });
}

// `place` is that of the first run in its stretch, and `noise` is below 2¹⁶.
DOWNSLOPE_INLINE void store_bfloat16(Runs runs, size_t place, std::uint32_t noise,
                                     std::uint16_t* first, size_t apart) {
  const auto rounded = [&](size_t k) DOWNSLOPE_LAMBDA {
    return (Words(runs.part[k]) + (load<Words>(kLaneOffsets.of + place + k * apart) ^ noise)) >> 16;
  };
#if defined(__AVX512BW__)
  store(_mm512_maskz_cvtepi32_epi16(0xFFFF, __m512i(rounded(0))), first);
  store(_mm512_maskz_cvtepi32_epi16(0xFFFF, __m512i(rounded(1))), first + apart);
#elif defined(__AVX2__)
  const __m256i mixed = _mm256_packus_epi32(__m256i(rounded(0)), __m256i(rounded(1)));
  const __m256i both = _mm256_permute4x64_epi64(mixed, 0b11'01'10'00);
  if (apart == kRun) return store(both, first);
  store(_mm256_castsi256_si128(both), first);
  store(_mm256_extracti128_si256(both, 1), first + apart);
#else
  store(__builtin_convertvector(rounded(0), VectorOf<std::uint16_t, 8>::Type), first);
  store(__builtin_convertvector(rounded(1), VectorOf<std::uint16_t, 8>::Type), first + apart);
#endif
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
