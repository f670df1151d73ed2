// State in one byte a value: a floating-point format whose range each block of 64 chooses.
//
// Take the upper 16 bits of a float32's magnitude as an integer. A code of level k > 0 stands for
// base + (k << shift), and level 0 for zero. A block takes the least shift whose levels span its
// values, so it keeps 5 bits of the mantissa if they are alike, and 2 if they span many orders.
// Signed codes then span 31 octaves, below which a value becomes zero. Unsigned ones span 63, and
// a smaller value becomes the least level, because a rule divides by it. Beside a huge value, that
// would happen to ordinary ones too, so such a block gives up its last two bits for more range.
//
// The levels of all blocks lie on the same few grids. So a value is rounded only when it changes,
// not whenever its block's largest does, and the errors of a slow average do not add up.
#pragma once

#include "kernels/halves.h"
#include "kernels/step_api.h"

namespace downslope::DOWNSLOPE_ISA {

// The blocks of a stretch of codes. Only the last block of a row can be short.
struct Blocks {
  static constexpr size_t kMost = 64;  // A stretch of rows of 16 has so many.

  size_t first_scale = 0, count = 0, values = 0, short_length = 0;
  std::uint64_t short_ones = 0;  // A bit for each block.

  Blocks() = default;

  // As many as fit in a stretch, from the one that starts at `at` up to `end`.
  DOWNSLOPE_INLINE Blocks(size_t width, size_t at, size_t end) : short_length(width % kBlock) {
    const size_t room = min(kStretch, end - at);
    if (short_length == 0) {
      first_scale = at / kBlock, count = room / kBlock, values = room;
      return;
    }
    if (width < kBlock) {
      first_scale = at / width, count = min(room / width, kMost), values = count * width;
      short_ones = ~std::uint64_t{0};
      return;
    }
    const size_t whole = width / kBlock, column = at % width / kBlock;
    first_scale = at / width * (whole + 1) + column;
    for (size_t left = whole - column;; left = whole) {
      const size_t taken = min(left, (room - values) / kBlock);
      count += taken, values += taken * kBlock;
      if (taken < left || values + short_length > room) return;
      short_ones |= std::uint64_t{1} << count++, values += short_length;
    }
  }

  // Calls on_whole(block, offset) or on_short(block, offset) on each, in order.
  template <class Whole, class Short>
  DOWNSLOPE_INLINE void each(Whole on_whole, Short on_short) const {
    std::uint64_t bits = short_ones;
    const size_t blocks = count, length = short_length;
    for (size_t b = 0, offset = 0; b < blocks; ++b, bits >>= 1) {
      if (bits & 1) {
        on_short(b, offset), offset += length;
      } else {
        on_whole(b, offset), offset += kBlock;
      }
    }
  }
};

// A part is what one vector of 16-bit lanes holds: two runs of values, which share its words. In a
// whole block they lie half a block apart, and in a short one they follow each other.
constexpr size_t kQuarter = kBlock / 4, kPart = 2 * kRun, kParts = kBlock / kPart;

DOWNSLOPE_INLINE constexpr size_t start_of(size_t part) {
  return part % 2 * kQuarter + part / 2 * kRun;
}

template <class Body>
DOWNSLOPE_INLINE void each_part(Body body) {
#pragma GCC unroll 8
  for (size_t part = 0; part < kParts; ++part) body(part);
}

DOWNSLOPE_INLINE Runs load_runs(const float* first, size_t apart) {
  return Runs::from([=](size_t k) DOWNSLOPE_LAMBDA { return load<Floats>(first + k * apart); });
}

DOWNSLOPE_INLINE void store_runs(Runs runs, float* first, size_t apart) {
  store(runs.part[0], first);
  store(runs.part[1], first + apart);
}

// Between a short block's bytes and the lanes of a part.
DOWNSLOPE_INLINE Halves spread_bytes(const std::uint8_t* bytes) {
#if defined(__AVX512BW__)
  const auto run = [](const std::uint8_t* first) DOWNSLOPE_LAMBDA {
    return Words(_mm512_maskz_cvtepu8_epi32(0xFFFF, load<__m128i>(first)));
  };
  return Halves(run(bytes) | run(bytes + kRun) << 16);
#elif defined(__AVX2__)
  constexpr Words kPlaces = Words{0, 1, 2, 3, 4, 5, 6, 7} * 0x10001 + 0x80088000;
  const __m256i twice = _mm256_broadcastsi128_si256(load<__m128i>(bytes));
  return Halves(_mm256_shuffle_epi8(twice, __m256i(kPlaces)));
#else
  return Halves{bytes[0], bytes[4], bytes[1], bytes[5], bytes[2], bytes[6], bytes[3], bytes[7]};
#endif
}

DOWNSLOPE_INLINE void gather_bytes(Halves lanes, std::uint8_t* bytes) {
#if defined(__AVX512BW__)
  store(_mm512_maskz_cvtepi32_epi8(0xFFFF, __m512i(lanes)), bytes);
  store(_mm512_maskz_cvtepi32_epi8(0xFFFF, __m512i(Words(lanes) >> 16)), bytes + kRun);
#elif defined(__AVX2__)
  const __m256i runs = _mm256_shuffle_epi8(__m256i(lanes), _mm256_set1_epi64x(0x0E0A0602'0C080400));
  const __m256i joined = _mm256_permutevar8x32_epi32(runs, __m256i(Words{0, 4, 1, 5}));
  store(_mm256_castsi256_si128(joined), bytes);
#else
  for (size_t i = 0; i < kPart; ++i) bytes[i] = std::uint8_t(lanes[i % kRun * 2 + i / kRun]);
#endif
}

// The numbers of so many blocks are worked out together, one in each word.
constexpr size_t kBatch = kVectorBytes == 16 ? 4 : 8;
using Batch = VectorOf<std::int32_t, 4 * kBatch>::Type;
using BatchHalves = VectorOf<std::uint16_t, 4 * kBatch>::Type;

// Pairs of lanes whose first has the largest of some of `a`, and whose second that of some of `b`.
DOWNSLOPE_INLINE BatchHalves paired_maxima(Halves a, Halves b) {
#if defined(__x86_64__)
  using Integers = VectorOf<long long>::Type;
  const Halves pairs = max(Halves(DOWNSLOPE_X86(unpacklo_epi16)(Integers(a), Integers(b))),
                           Halves(DOWNSLOPE_X86(unpackhi_epi16)(Integers(a), Integers(b))));
#else
  const Halves pairs = max(Halves((Words(a) & 0xFFFF) | Words(b) << 16),
                           Halves(Words(a) >> 16 | (Words(b) & 0xFFFF0000)));
#endif
  BatchHalves parts[sizeof pairs / sizeof(BatchHalves)];
  store(pairs, parts);
  return sizeof parts == sizeof *parts ? parts[0] : max(parts[0], parts[sizeof parts > 32]);
}

// Word k has the two maxima of all the pairs in x[k].
DOWNSLOPE_INLINE Batch maxima_of_each(const BatchHalves* x) {
#if defined(__AVX2__)
  const auto two = [&](size_t k) DOWNSLOPE_LAMBDA {
    const __m256i a = __m256i(x[k]), b = __m256i(x[k + 1]);
    return _mm256_max_epu16(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
  };
  const auto four = [&](size_t k) DOWNSLOPE_LAMBDA {
    const __m256i a = two(k), b = two(k + 2);
    return _mm256_max_epu16(_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b));
  };
  const __m256i a = four(0), b = four(4);
  return Batch(
      _mm256_max_epu16(_mm256_blend_epi32(a, b, 0xF0), _mm256_permute2x128_si256(a, b, 0x21)));
#else
  const auto column = [&](int i) DOWNSLOPE_LAMBDA {
    return BatchHalves(Batch{Batch(x[0])[i], Batch(x[1])[i], Batch(x[2])[i], Batch(x[3])[i]});
  };
  return Batch(max(max(column(0), column(1)), max(column(2), column(3))));
#endif
}

DOWNSLOPE_INLINE bool any_lane(Batch x) {
#if defined(__AVX2__)
  return !_mm256_testz_si256(__m256i(x), __m256i(x));
#else
  return x[0] | x[1] | x[2] | x[3];
#endif
}

// Between a batch and so many scales, of which there may be fewer than a whole batch.
DOWNSLOPE_INLINE Batch load_scales(const std::uint16_t* scales, size_t count) {
  if (count < kBatch) {
    alignas(Batch) std::int32_t some[kBatch] = {};
    for (size_t i = 0; i < count; ++i) some[i] = scales[i];
    return load<Batch>(some);
  }
#if defined(__AVX2__)
  return Batch(_mm256_cvtepu16_epi32(load<__m128i>(scales)));
#else
  return Batch{scales[0], scales[1], scales[2], scales[3]};
#endif
}

DOWNSLOPE_INLINE void store_scales(Batch batch, size_t count, std::uint16_t* scales) {
#if defined(__AVX2__)
  if (count >= kBatch) {
    const __m128i upper = _mm256_extracti128_si256(__m256i(batch), 1);
    return store(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(batch)), upper), scales);
  }
#endif
  for (size_t i = 0; i < min(count, kBatch); ++i) scales[i] = std::uint16_t(batch[i]);
}

// A 16-bit number for each block. It stands twice in its word, so that a plain load spreads it.
struct PerBlock {
  alignas(Batch) std::uint32_t twice[Blocks::kMost];

  DOWNSLOPE_INLINE void set(size_t first, Batch numbers) {
    store(numbers | numbers << 16, twice + first);
  }
  DOWNSLOPE_INLINE Halves operator[](size_t block) const { return Halves(Words{} + twice[block]); }
};

DOWNSLOPE_INLINE Halves upper_halves(Words low, Words high) {
#if defined(__AVX2__) && !defined(__AVX512BW__)
  return Halves(_mm256_blend_epi16(__m256i(low >> 16), __m256i(high), 0xAA));
#else
  return Halves(low >> 16 | (high & 0xFFFF0000));
#endif
}

// x, but zero in the lanes where `other` is, which is below 2¹⁵.
DOWNSLOPE_INLINE Halves zero_with(Halves x, Halves other) {
#if defined(__AVX2__) && !defined(__AVX512BW__)
  return Halves(_mm256_sign_epi16(__m256i(x), __m256i(other)));
#else
  return x & ~Halves(other == 0);
#endif
}

enum class Rounding { nearest, stochastic };

// In a whole block, byte 4i + k holds value 16k + i, so that no instruction has to cross lanes. A
// short block has its values in their own order. The top bit of a signed code is its sign. A scale
// is the base, with the shift's excess over 2 in its two lowest bits, and 4 more in its top bit.
//
// A short block is taken in whole parts, which reach into the next block. So floats need room for
// kPart more, and blocks are written in their order.
template <bool Signed>
class Codes {
  static constexpr std::uint16_t kTop = Signed ? 127 : 255, kSign = 0x8000, kSize = 0x7FFF;
  static constexpr std::uint16_t kBase = 0x7FFC, kInfinite = 0x7F80;
  static constexpr int kLeastShift = 2;
  static constexpr size_t kVectors = kParts / 2;
  // No block widens for values below this. A mean of 2⁻²⁴ beside one of 2⁷ is next to nothing,
  // and the root of 2⁻⁶⁶ is the least ε that any rule has by default.
  static constexpr std::int32_t kNegligible = (127 - (Signed ? 24 : 66)) << 7;

 public:
  // Decodes the blocks of a stretch.
  class Decoder {
   public:
    DOWNSLOPE_INLINE Decoder(const std::uint16_t* scales, size_t blocks) {
      for (size_t first = 0; first < blocks; first += kBatch) {
        const Batch scale = load_scales(scales + first, blocks - first);
        bases_.set(first, scale & kBase);
        spacings_.set(first, (Batch{} + (1 << kLeastShift)) << ((scale & 3) | scale >> 15 << 2));
      }
    }

    struct OfBlock {
      Halves base, spacing;

      DOWNSLOPE_INLINE Runs whole(const std::uint8_t* block, size_t part) const {
        const Halves pairs = load<Halves>(block + part / 2 * kVectorBytes);
        if (part % 2) return runs(Signed ? pairs >> 8 & kTop : pairs >> 8, pairs);
        return runs(pairs & kTop, pairs << 8);
      }

      DOWNSLOPE_INLINE Runs part_of_short(const std::uint8_t* part) const {
        const Halves codes = spread_bytes(part);
        return runs(Signed ? codes & kTop : codes, codes << 8);
      }

      DOWNSLOPE_INLINE Runs runs(Halves level, Halves with_sign) const {
        Halves upper = zero_with(level * spacing + base, level);
        if constexpr (Signed) upper |= with_sign & kSign;
        return Runs::from([=](size_t k) DOWNSLOPE_LAMBDA {
          return Floats(k ? Words(upper) & 0xFFFF0000 : Words(upper) << 16);
        });
      }
    };

    DOWNSLOPE_INLINE OfBlock operator[](size_t b) const { return {bases_[b], spacings_[b]}; }

   private:
    PerBlock bases_, spacings_;
  };

  // The largest of a block's sizes and of their negatives, lane by lane. The latter passes over
  // zeros, since the lanes are unsigned.
  struct Range {
    Halves most, least_negated;
  };

  // Encodes the blocks of a stretch. It rounds twice, first to 16 bits, and each time with a half
  // of `noise`. One block alone would spend most of its time waiting for its scale.
  class Encoder {
   public:
    DOWNSLOPE_INLINE Encoder(Rounding how, std::uint32_t noise) {
      for (size_t v = 0; v < kVectors; ++v) {
        const Words offsets = load<Words>(kLaneOffsets.of + v * kRun);
        const Words second = offsets ^ (noise >> 16);
        const bool nearest = how == Rounding::nearest;
        first_carry_[v] = nearest ? Words{} + kSign : offsets ^ (noise & 0xFFFF);
        second_carry_[v] = nearest ? Halves{} + kSign : Halves(second | second << 16);
      }
    }

    // Takes the parts of a block in order. `used` has ones in the lanes that belong to the block.
    DOWNSLOPE_INLINE void take(size_t block, size_t part, Runs values, Range& range,
                               Halves used = ~Halves{}) {
      const Words carry = first_carry_[part / 2];
      const Halves both =
          upper_halves(Words(values.part[0]) + carry, Words(values.part[1]) + carry);
      const Halves size = both & (used & kSize);
      upper_[block][part] = Signed ? both & used : size;
      range.most = part ? max(range.most, size) : size;
      range.least_negated = part ? max(range.least_negated, -size) : -size;
    }

    DOWNSLOPE_INLINE void close(size_t block, Range range) {
      ranges_[block] = paired_maxima(range.most, range.least_negated);
    }

    DOWNSLOPE_INLINE void choose_scales(const Blocks& all, std::uint16_t* scales) {
      const size_t blocks = all.count;
      for (size_t b = blocks; b % kBatch != 0; ++b) ranges_[b] = BatchHalves{};
      for (size_t first = 0; first < blocks; first += kBatch) {
        const Batch both = maxima_of_each(ranges_ + first);
        const Batch largest = both & 0xFFFF, below_least = ~both >> 16 & 0xFFFF;
        const Batch span = largest - below_least;
        Batch excess =
            -((span > kReach) + (span > 2 * kReach) + (span > 4 * kReach));  // True is -1.
        const Batch may_widen = largest - max(below_least, Batch{} + kNegligible) > 8 * kReach;
        if (any_lane(may_widen)) [[unlikely]] {
          for (size_t b = 0; b < kBatch; ++b) {
            if (may_widen[b]) excess[b] += widening(all, first + b, largest[b]);
          }
        }
        const Batch shift = excess + kLeastShift;
        const Batch base = max(((largest - 1) >> shift) + (1 - kTop), Batch{}) << shift;
        store(shift, shifts_ + first), store(16 - shift, noise_shifts_ + first);
        bases_.set(first, base);
        store_scales(base + (excess & 3) + (excess >> 2 << 15), blocks - first, scales + first);
      }
    }

    DOWNSLOPE_INLINE void write_whole(size_t block, std::uint8_t* codes) const {
      const Halves base = bases_[block];
      const Shift shift(shifts_ + block), noise_shift(noise_shifts_ + block);
#pragma GCC unroll 4
      for (size_t v = 0; v < kVectors; ++v) {
        const Halves carry = noise_shift(second_carry_[v]) - base;
        const Halves even = upper_[block][2 * v], odd = upper_[block][2 * v + 1];
        Halves pairs = level_of(even, base, carry, shift) | level_of(odd, base, carry, shift) << 8;
        if constexpr (Signed) pairs |= (even & kSign) >> 8 | (odd & kSign);
        store(pairs, codes + v * kVectorBytes);
      }
    }

    DOWNSLOPE_INLINE void write_short(size_t block, size_t parts, std::uint8_t* codes) const {
      const Shift shift(shifts_ + block), noise_shift(noise_shifts_ + block);
      const Halves base = bases_[block], carry = noise_shift(second_carry_[0]) - base;
#pragma GCC unroll 4
      for (size_t part = 0; part < parts; ++part) {
        const Halves both = upper_[block][part], level = level_of(both, base, carry, shift);
        gather_bytes(Signed ? level | (both & kSign) >> 8 : level, codes + part * kPart);
      }
    }

   private:
    static constexpr std::int32_t kReach = (kTop - 2) << kLeastShift;  // Both ends may round out.

    // By how many more bits a block must shift to reach its least value that is not negligible.
    [[gnu::noinline]] int widening(const Blocks& all, size_t block, std::int32_t largest) const {
      if (largest > kInfinite) return 0;  // The widest levels would turn a NaN into a number.
      const size_t length = all.short_ones >> block & 1 ? all.short_length : kBlock;
      Halves above = ~Halves{};  // Negligible sizes wrap around.
      for (size_t part = 0; part * kPart < length; ++part) {
        above = min(above, (upper_[block][part] & kSize) - std::uint16_t(kNegligible));
      }
      std::int32_t span = 0;
      for (size_t i = 0; i < kPart; ++i) span = max(span, largest - kNegligible - above[i] + 1);
      return (span > 8 * kReach) + (span > 16 * kReach);
    }

    // To the right. The compiler's own would take the count through an integer register.
    struct Shift {
#if defined(__x86_64__)
      __m128i count;
      DOWNSLOPE_INLINE explicit Shift(const std::int32_t* at) : count(_mm_cvtsi32_si128(*at)) {}
      DOWNSLOPE_INLINE Halves operator()(Halves x) const {
        return Halves(DOWNSLOPE_X86(srl_epi16)(VectorOf<long long>::Type(x), count));
      }
#else
      int count;
      DOWNSLOPE_INLINE explicit Shift(const std::int32_t* at) : count(*at) {}
      DOWNSLOPE_INLINE Halves operator()(Halves x) const { return x >> count; }
#endif
    };

    DOWNSLOPE_INLINE static Halves level_of(Halves both, Halves base, Halves carry, Shift shift) {
      if constexpr (Signed) return shift(max(both & kSize, base) + carry);
      return max(shift(max(both, base) + carry), min(both, Halves{} + 1));
    }

    Words first_carry_[kVectors];
    Halves second_carry_[kVectors], upper_[Blocks::kMost][kParts];
    BatchHalves ranges_[Blocks::kMost];
    std::int32_t shifts_[Blocks::kMost], noise_shifts_[Blocks::kMost];
    PerBlock bases_;
  };

  // In both, `codes` is where the stretch starts. `ahead` is what to prefetch along the way.
  [[gnu::noinline]] static void decode(const std::uint8_t* codes, const std::uint16_t* scales,
                                       const Blocks blocks, float* out, std::uintptr_t ahead) {
    const Decoder decoders(scales + blocks.first_scale, blocks.count);
    with_short_parts(blocks, [&]<size_t Parts>(Fixed<Parts>) DOWNSLOPE_LAMBDA {
      const auto whole = [&](size_t b, size_t offset) DOWNSLOPE_LAMBDA {
        prefetch(ahead + offset);
        const auto decoder = decoders[b];
        each_part([&](size_t part) DOWNSLOPE_LAMBDA {
          store_runs(decoder.whole(codes + offset, part), out + offset + start_of(part),
                     kBlock / 2);
        });
      };
      blocks.each(whole, [&](size_t b, size_t offset) DOWNSLOPE_LAMBDA {
        prefetch(ahead + offset);
        std::uint8_t last[kBlock];
        const std::uint8_t* from = codes + offset;
        if (offset + Parts * kPart > blocks.values) [[unlikely]] {  // The array may end there.
          __builtin_memset(last, 0, sizeof last);
          from = static_cast<std::uint8_t*>(__builtin_memcpy(last, from, blocks.short_length));
        }
        const auto decoder = decoders[b];
#pragma GCC unroll 4
        for (size_t at = 0; at < Parts * kPart; at += kPart) {
          store(decoder.part_of_short(from + at), out + offset + at);
        }
      });
    });
  }

  [[gnu::noinline]] static void encode(const float* values, const Blocks blocks, Rounding how,
                                       std::uint32_t noise, std::uint8_t* codes,
                                       std::uint16_t* scales) {
    Encoder encoder(how, noise);
    with_short_parts(blocks, [&]<size_t Parts>(Fixed<Parts>) DOWNSLOPE_LAMBDA {
      const Halves used = first_lanes(blocks.short_length - (Parts - 1) * kPart);
      blocks.each(
          [&](size_t b, size_t offset) DOWNSLOPE_LAMBDA {
            Range range{};
            each_part([&](size_t part) DOWNSLOPE_LAMBDA {
              const Runs runs = load_runs(values + offset + start_of(part), kBlock / 2);
              encoder.take(b, part, runs, range);
            });
            encoder.close(b, range);
          },
          [&](size_t b, size_t offset) DOWNSLOPE_LAMBDA {
            Range range{};
#pragma GCC unroll 4
            for (size_t part = 0; part < Parts; ++part) {
              encoder.take(b, part, load<Runs>(values + offset + part * kPart), range,
                           part + 1 == Parts ? used : ~Halves{});
            }
            encoder.close(b, range);
          });
      encoder.choose_scales(blocks, scales + blocks.first_scale);
      blocks.each([&](size_t b, size_t offset)
                      DOWNSLOPE_LAMBDA { encoder.write_whole(b, codes + offset); },
                  [&](size_t b, size_t offset) DOWNSLOPE_LAMBDA {
                    std::uint8_t last[kBlock];
                    const bool overruns = offset + Parts * kPart > blocks.values;
                    encoder.write_short(b, Parts, overruns ? last : codes + offset);
                    if (overruns) [[unlikely]] {
                      __builtin_memcpy(codes + offset, last, blocks.short_length);
                    }
                  });
    });
  }

 private:
  // Calls body(Fixed<the parts of a short block>), so that the loops over them unroll.
  template <size_t N = 1, class Body>
  DOWNSLOPE_INLINE static void with_short_parts(const Blocks& blocks, Body body) {
    if constexpr (N < kParts) {
      if (blocks.short_length > N * kPart) return with_short_parts<N + 1>(blocks, body);
    }
    body(Fixed<N>{});
  }

  // Ones in the lanes of a short part's first n values.
  DOWNSLOPE_INLINE static Halves first_lanes(size_t n) {
    static constexpr auto kPlaces = [] {
      struct {
        std::uint16_t of[kPart];
      } places{};
      for (size_t i = 0; i < kPart; ++i) places.of[i] = std::uint16_t(i / 2 + i % 2 * kRun);
      return places;
    }();
    return Halves(load<Halves>(kPlaces.of) < std::uint16_t(n));
  }
};

}  // namespace downslope::DOWNSLOPE_ISA
