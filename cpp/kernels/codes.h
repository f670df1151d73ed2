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
#include <immintrin.h>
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

DOWNSLOPE_INLINE Halves upper_halves(Words low, Words high) {
#if defined(__AVX2__) && !defined(__AVX512BW__)
  return Halves(_mm256_blend_epi16(__m256i(low >> 16), __m256i(high), 0xAA));
#else
  return Halves(low >> 16 | (high & 0xFFFF0000));
#endif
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

// A part of a block is what one vector of 16-bit lanes holds: two runs of values, half a block
// apart.
constexpr size_t kQuarter = kBlock / 4, kRun = kVectorBytes / sizeof(float);
constexpr size_t kParts = kBlock / (2 * kRun);

DOWNSLOPE_INLINE constexpr size_t start_of(size_t part) {
  return part % 2 * kQuarter + part / 2 * kRun;
}

template <class Body>
DOWNSLOPE_INLINE void each_part(Body body) {
#pragma GCC unroll 8
  for (size_t part = 0; part < kParts; ++part) body(part);
}

enum class Rounding { nearest, stochastic };

// In a whole block, byte 4i + k holds value 16k + i, so that no instruction has to cross lanes. The
// last block of a row may have fewer values, in their own order. The top bit of a signed code is
// its sign. A scale is the base, with the shift in its two lowest bits.
template <bool Signed>
class Codes {
  static constexpr std::uint16_t kTop = Signed ? 127 : 255, kSign = 0x8000, kSize = 0x7FFF;
  static constexpr int kLeastShift = 2, kShiftBits = 3;
  static constexpr size_t kVectors = kParts / 2, kMostBlocks = kStretch / kBlock;

  static constexpr size_t place_of(size_t i) { return i % kQuarter * 4 + i / kQuarter; }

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

  class Decoder {
   public:
    Decoder() = default;
    DOWNSLOPE_INLINE Decoder(const std::uint8_t* codes, std::uint16_t scale) : codes_(codes) {
      static constexpr std::uint32_t kSpacings[] = {0x40004, 0x80008, 0x100010, 0x200020};
      base_ = (Halves{} + scale) & std::uint16_t(~kShiftBits);
      spacing_ = Halves(Words{} + kSpacings[scale & kShiftBits]);
    }

    // Writes one part into the block `out`.
    DOWNSLOPE_INLINE void operator()(size_t part, float* out) const {
      const bool odd = part % 2;
      const Halves pairs = load_vector<Halves>(codes_ + part / 2 * kVectorBytes);
      const Halves level = odd && !Signed ? pairs >> 8 : (odd ? pairs >> 8 : pairs) & kTop;
      Halves upper = (level * spacing_ + base_) & ~Halves(level == 0);
      if constexpr (Signed) upper |= (odd ? pairs : pairs << 8) & kSign;
      store_vector(Words(upper) << 16, out + start_of(part));
      store_vector(Words(upper) & 0xFFFF0000, out + start_of(part) + kBlock / 2);
    }

   private:
    const std::uint8_t* codes_;
    Halves base_, spacing_;
  };

  // Encodes the whole blocks of a stretch. It rounds twice, first to 16 bits, and each time with a
  // half of `noise`. One block alone would spend most of its time waiting for its scale.
  class Encoder {
   public:
    DOWNSLOPE_INLINE Encoder(Rounding how, std::uint32_t noise) {
      for (size_t v = 0; v < kVectors; ++v) {
        const Words offsets = load_vector<Words>(kLaneOffsets.of + v * kRun);
        const Words second = offsets ^ (noise >> 16);
        const bool nearest = how == Rounding::nearest;
        first_carry_[v] = nearest ? Words{} + kSign : offsets ^ (noise & 0xFFFF);
        second_carry_[v] = nearest ? Halves{} + kSign : Halves(second | second << 16);
      }
    }

    // Takes one part of the block `values`. The parts of a block must come in order.
    DOWNSLOPE_INLINE void take(size_t block, size_t part, const float* values) {
      const float* const first = values + start_of(part);
      const Words low = load_vector<Words>(first) + first_carry_[part / 2];
      const Words high = load_vector<Words>(first + kBlock / 2) + first_carry_[part / 2];
      const Halves both = upper_halves(low, high), size = both & kSize;
      upper_[block][part] = Signed ? both : size;
      most_ = part ? max(most_, size) : size;
      least_ = part ? min(least_, size - 1) : size - 1;  // Zeros wrap around.
      if (part + 1 < kParts) return;
      not_largest_[block] = least_lane(~most_);
      below_least_[block] = least_lane(least_);
    }

    DOWNSLOPE_INLINE void finish(size_t blocks, std::uint8_t* codes, std::uint16_t* scales) const {
      std::int32_t shifts[kMostBlocks], bases[kMostBlocks];
      each(Fixed<kMostBlocks>{}, [&](size_t b) DOWNSLOPE_LAMBDA {
        const std::int32_t largest = 0xFFFF - not_largest_[b], span = largest - below_least_[b];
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
          const Halves carry = (second_carry_[v] >> (16 - shift)) - base;
          const auto level_of = [&](Halves both) DOWNSLOPE_LAMBDA {
            if constexpr (Signed) return (max(both & kSize, base) + carry) >> shift;
            return max((max(both, base) + carry) >> shift, min(both, Halves{} + 1));
          };
          const Halves even = upper_[b][2 * v], odd = upper_[b][2 * v + 1];
          Halves pairs = level_of(even) | level_of(odd) << 8;
          if constexpr (Signed) pairs |= (even & kSign) >> 8 | (odd & kSign);
          store_vector(pairs, codes + b * kBlock + v * kVectorBytes);
        }
      }
    }

   private:
    Words first_carry_[kVectors];
    Halves second_carry_[kVectors], upper_[kMostBlocks][kParts], most_{}, least_{};
    std::uint16_t not_largest_[kMostBlocks] = {}, below_least_[kMostBlocks] = {};
  };

 private:
  DOWNSLOPE_INLINE static void decode_blocks(const std::uint8_t* codes, const std::uint16_t* scales,
                                             size_t blocks, float* out) {
    for (size_t b = 0; b < blocks; ++b) {
      const Decoder decoder(codes + b * kBlock, scales[b]);
      each_part([&](size_t part) DOWNSLOPE_LAMBDA { decoder(part, out + b * kBlock); });
    }
  }

  template <Rounding How>
  [[gnu::noinline]] static void encode_blocks(const float* values, size_t blocks,
                                              std::uint32_t noise, std::uint8_t* codes,
                                              std::uint16_t* scales, Prefetch prefetch) {
    Encoder encoder(How, noise);
    for (size_t b = 0; b < blocks; ++b) {
      prefetch(b * kBlock);
      each_part([&](size_t part) DOWNSLOPE_LAMBDA { encoder.take(b, part, values + b * kBlock); });
    }
    encoder.finish(blocks, codes, scales);
  }
};

}  // namespace downslope::DOWNSLOPE_ISA
