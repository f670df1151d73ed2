// State in one byte a value: a floating-point format whose range each block of 64 chooses.
//
// Take the upper 16 bits of a float32's magnitude as an integer. A code of level k > 0 stands for
// base + (k << shift), and level 0 for zero. A block takes the least shift whose levels span its
// values, so it keeps 5 bits of the mantissa if they are alike, and 2 if they span many orders.
// Signed codes span up to 31 octaves, below which a value becomes zero. Unsigned ones span 63, and
// a smaller value becomes the least level, because a rule divides by it.
//
// The levels of all blocks lie on the same few grids. So a value is rounded only when it changes,
// not whenever its block's largest does, and the errors of a slow average do not add up.
#pragma once

#include "kernels/lookahead.h"

#if defined(__SSE4_1__)
#include <smmintrin.h>
#endif

namespace downslope::DOWNSLOPE_ISA {

#if defined(__AVX512BW__)
constexpr size_t kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr size_t kVectorBytes = 32;
#else
constexpr size_t kVectorBytes = 16;
#endif

template <class T, size_t Bytes>
struct VectorOf {
  using Type [[gnu::vector_size(Bytes)]] = T;
};
using Words = VectorOf<std::uint32_t, kVectorBytes>::Type;
using Halves = VectorOf<std::uint16_t, kVectorBytes>::Type;

template <class Vector>
DOWNSLOPE_INLINE Vector load_vector(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
DOWNSLOPE_INLINE void store_vector(Vector vector, void* to) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

template <class Vector>
DOWNSLOPE_INLINE std::uint16_t least_lane(Vector lanes) {
  if constexpr (sizeof lanes > 16) {
    typename VectorOf<std::uint16_t, sizeof lanes / 2>::Type parts[2];
    store_vector(lanes, parts);
    return least_lane(min(parts[0], parts[1]));
  } else {
#if defined(__SSE4_1__)
    return std::uint16_t(_mm_cvtsi128_si32(_mm_minpos_epu16(__m128i(lanes))));
#else
    std::uint16_t least = lanes[0];
    for (int i = 1; i < 8; ++i) least = min<std::uint16_t>(least, lanes[i]);
    return least;
#endif
  }
}

// The most values that a codec takes at once. Six such stretches stay in the first cache.
constexpr size_t kStretch = 512;

// Each entry of a stretch flips its own bits of the stretch's noise. Its rounding is then unbiased
// and independent from step to step, and the errors of neighbours spread evenly.
struct LaneOffsets {
  alignas(64) std::uint32_t of[kStretch];

  constexpr LaneOffsets() : of() {
    for (size_t i = 0; i < kStretch; ++i) of[i] = std::uint16_t(i * 40503);  // 2¹⁶ / golden ratio
  }
};
constexpr LaneOffsets kLaneOffsets;

enum class Rounding { nearest, stochastic };

// In a whole block, byte 4i + k holds value 16k + i, so that no instruction has to cross lanes. The
// last block of a row may have fewer values, in their own order. The top bit of a signed code is
// its sign. A scale is the base, with the shift in its two lowest bits.
template <bool Signed>
class Codes {
 public:
  // Both take up to kStretch values from the start of a block, up to the end of one.
  static void decode(const std::uint8_t* codes, const std::uint16_t* scales, size_t n, float* out) {
    const size_t whole = n / kBlock * kBlock;
    decode_blocks(codes, scales, n / kBlock, out);
    if (whole == n) return;
    alignas(64) std::uint8_t padded[kBlock] = {};
    alignas(64) float values[kBlock];
    for (size_t i = 0; i < n - whole; ++i) padded[place_of(i)] = codes[whole + i];
    decode_blocks(padded, scales + n / kBlock, 1, values);
    copy(values, n - whole, out + whole);
  }

  template <Rounding How>
  static void encode(const float* values, size_t n, std::uint32_t noise, std::uint8_t* codes,
                     std::uint16_t* scales, Prefetch prefetch) {
    const size_t whole = n / kBlock * kBlock;
    if (whole > 0) encode_blocks<How>(values, n / kBlock, noise, codes, scales, prefetch);
    if (whole == n) return;
    alignas(64) float padded[kBlock] = {};
    alignas(64) std::uint8_t block[kBlock];
    copy(values + whole, n - whole, padded);
    encode_blocks<How>(padded, 1, noise, block, scales + n / kBlock, {});
    prefetch(whole);
    for (size_t i = 0; i < n - whole; ++i) codes[whole + i] = block[place_of(i)];
  }

 private:
  static constexpr std::uint16_t kTop = Signed ? 127 : 255, kSign = 0x8000, kSize = 0x7FFF;
  static constexpr int kLeastShift = 2, kShiftBits = 3;
  static constexpr size_t kQuarter = kBlock / 4, kLanes = kVectorBytes / 4;
  static constexpr size_t kVectors = kQuarter / kLanes, kMostBlocks = kStretch / kBlock;

  static constexpr size_t place_of(size_t i) { return i % kQuarter * 4 + i / kQuarter; }

  DOWNSLOPE_INLINE static void decode_blocks(const std::uint8_t* codes, const std::uint16_t* scales,
                                             size_t blocks, float* out) {
    static constexpr std::uint32_t kSpacings[] = {0x40004, 0x80008, 0x100010, 0x200020};
    for (size_t b = 0; b < blocks; ++b, codes += kBlock, out += kBlock) {
      const Halves base = (Halves{} + scales[b]) & std::uint16_t(~kShiftBits);
      const Halves spacing = Halves(Words{} + kSpacings[scales[b] & kShiftBits]);
#pragma GCC unroll 4
      for (size_t at = 0; at < kQuarter; at += kLanes) {
        const Halves pairs = load_vector<Halves>(codes + 4 * at);
#pragma GCC unroll 2
        for (size_t odd = 0; odd < 2; ++odd) {
          const Halves level = odd && !Signed ? pairs >> 8 : (odd ? pairs >> 8 : pairs) & kTop;
          Halves upper = (level * spacing + base) & ~Halves(level == 0);
          if constexpr (Signed) upper |= (odd ? pairs : pairs << 8) & kSign;
          store_vector(Words(upper) << 16, out + odd * kQuarter + at);
          store_vector(Words(upper) & 0xFFFF0000, out + (odd + 2) * kQuarter + at);
        }
      }
    }
  }

  // It rounds twice, first to 16 bits, and each time with a half of `noise`. Each of its three
  // loops covers all blocks, since one block alone would wait for its scale most of the time.
  template <Rounding How>
  [[gnu::noinline]] static void encode_blocks(const float* values, size_t blocks,
                                              std::uint32_t noise, std::uint8_t* codes,
                                              std::uint16_t* scales, Prefetch prefetch) {
    Words first_carry[kVectors];
    Halves second_carry[kVectors];
    for (size_t v = 0; v < kVectors; ++v) {
      const Words offsets = load_vector<Words>(kLaneOffsets.of + v * kLanes);
      const Words second = offsets ^ (noise >> 16);
      const bool nearest = How == Rounding::nearest;
      first_carry[v] = nearest ? Words{} + kSign : offsets ^ (noise & 0xFFFF);
      second_carry[v] = nearest ? Halves{} + kSign : Halves(second | second << 16);
    }

    Halves upper[kMostBlocks][2 * kVectors];
    std::uint16_t not_largest[kMostBlocks] = {}, below_least[kMostBlocks] = {};
    for (size_t b = 0; b < blocks; ++b) {
      prefetch(b * kBlock);
      Halves most, least;
#pragma GCC unroll 8
      for (size_t k = 0; k < 2 * kVectors; ++k) {
        const float* const first = values + b * kBlock + k % 2 * kQuarter + k / 2 * kLanes;
        const Words low = load_vector<Words>(first) + first_carry[k / 2];
        const Words high = load_vector<Words>(first + 2 * kQuarter) + first_carry[k / 2];
        const Halves both = upper_halves(low, high), size = both & kSize;
        upper[b][k] = Signed ? both : size;
        most = k ? max(most, size) : size;
        least = k ? min(least, size - 1) : size - 1;  // Zeros wrap around.
      }
      not_largest[b] = least_lane(~most);
      below_least[b] = least_lane(least);
    }

    std::int32_t shifts[kMostBlocks], bases[kMostBlocks];
    each(Fixed<kMostBlocks>{}, [&](size_t b) DOWNSLOPE_LAMBDA {
      const std::int32_t largest = 0xFFFF - not_largest[b], span = largest - below_least[b];
      constexpr std::int32_t kReach = (kTop - 2) << kLeastShift;  // Both ends may round outwards.
      shifts[b] = kLeastShift + (span > kReach) + (span > 2 * kReach) + (span > 4 * kReach);
      bases[b] = max(((largest - 1) >> shifts[b]) + 1 - kTop, 0) << shifts[b];
    });

    for (size_t b = 0; b < blocks; ++b) {
      const int shift = shifts[b];
      const Halves base = Halves{} + std::uint16_t(bases[b]);
      scales[b] = std::uint16_t(bases[b] + shift - kLeastShift);
#pragma GCC unroll 4
      for (size_t v = 0; v < kVectors; ++v) {
        const Halves carry = (second_carry[v] >> (16 - shift)) - base;
        const auto level_of = [&](Halves both) DOWNSLOPE_LAMBDA {
          if constexpr (Signed) return (max(both & kSize, base) + carry) >> shift;
          return max((max(both, base) + carry) >> shift, min(both, Halves{} + 1));
        };
        const Halves even = upper[b][2 * v], odd = upper[b][2 * v + 1];
        Halves pairs = level_of(even) | level_of(odd) << 8;
        if constexpr (Signed) pairs |= (even & kSign) >> 8 | (odd & kSign);
        store_vector(pairs, codes + b * kBlock + v * kVectorBytes);
      }
    }
  }

  DOWNSLOPE_INLINE static Halves upper_halves(Words low, Words high) {
    return Halves(low >> 16 | (high & 0xFFFF0000));
  }
};

}  // namespace downslope::DOWNSLOPE_ISA
