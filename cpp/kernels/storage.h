// Presents a stretch of any Buffer as plain values of type T.
#pragma once

#include "kernels/codes.h"

namespace downslope::DOWNSLOPE_ISA {

// Up to kStretch values. `at` is their place in the weights and the state, and `from` in the
// gradient. `ahead` is a place in the weights that is worth prefetching.
struct Stretch {
  size_t at, from, n, ahead;
  Blocks blocks = {};  // If the job has codes.

  DOWNSLOPE_INLINE Stretch in_gradient() const { return {from, from, n, from + kStretch}; }
};

// Room for a stretch that has to be converted.
template <class T>
struct Spare {
  alignas(64) T values[kStretch + kPart];
};

// Random bits for rounding one stretch: a hash (SplitMix64's finalizer) of the array, the step and
// the place, so they need no state. Each stream starts at other bits.
class RoundingNoise {
 public:
  explicit RoundingNoise(const Job& job)
      : key_(mix(mix(job.seed + 1) + static_cast<std::uint64_t>(job.clock->steps))) {}

  DOWNSLOPE_INLINE std::uint32_t of_state(size_t at, int state) const {
    return std::uint32_t(mix(key_ + at) >> 16 * state);
  }

  // Weights outlive an optimizer, and a new one counts its steps from zero again. With the same
  // noise, the same few weights would move each time. So their own bits enter the hash, and so does
  // `salt`, which is any number that the step's gradient decides.
  template <class T>
  DOWNSLOPE_INLINE std::uint32_t of_weights(const Buffer& weights, size_t at, size_t n,
                                            T salt) const {
    if (weights.storage != Storage::bfloat16 && weights.storage != Storage::float16) return 0;
    const std::uint16_t* const half = static_cast<const std::uint16_t*>(weights.data) + at;
    std::uint16_t total = 0;
#pragma omp simd reduction(+ : total)
    for (size_t i = 0; i < n; ++i) total += half[i];
    return std::uint32_t(mix(mix(key_ + at) + (std::uint64_t{total} << 32) + to_bits(salt)));
  }

 private:
  DOWNSLOPE_INLINE static std::uint64_t mix(std::uint64_t x) {
    x *= 0x9E3779B97F4A7C15;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    return x ^ (x >> 31);
  }

  std::uint64_t key_;
};

// Calls visit(Codes<Signed>()) for a buffer of codes.
template <class Visit>
DOWNSLOPE_INLINE void with_codes(const Buffer& buffer, Visit visit) {
  buffer.storage == Storage::signed_codes ? visit(Codes<true>()) : visit(Codes<false>());
}

// The codecs.
template <class T>
struct Stream {
  Buffer buffer;

  // A stretch's values: in place if they are native, or else converted into `spare`.
  DOWNSLOPE_INLINE T* load(const Stretch& stretch, T* spare) const {
    if (buffer.storage == Storage::native) return data<T>(stretch.at);
    decode(stretch, spare);
    return spare;
  }

  // Writes back what `load` returned.
  DOWNSLOPE_INLINE void store(const Stretch& stretch, const T* values, std::uint32_t noise,
                              Rounding codes = Rounding::stochastic) const {
    if (buffer.storage != Storage::native) encode(stretch, values, noise, codes);
  }

  // Where a loop over what `load` returned is to prefetch. A codec has done so for its own array.
  DOWNSLOPE_INLINE std::uintptr_t ahead_of(const Stretch& stretch, const T* loaded) const {
    if (buffer.storage != Storage::native) return address_of(loaded);
    return address_of(buffer.data, stretch.ahead * sizeof(T));
  }

  // Asks for the block at `at`, which may lie past the end.
  DOWNSLOPE_INLINE void prefetch_block(size_t at) const {
    const size_t size = value_size(buffer.storage, sizeof(T));
    for (size_t byte = 0; byte < kBlock * size; byte += 64) {
      prefetch(address_of(buffer.data, at * size + byte));
    }
  }

 private:
  using Other = std::conditional_t<kIsDouble<T>, float, double>;

  template <class Value>
  DOWNSLOPE_INLINE Value* data(size_t at) const {
    return static_cast<Value*>(buffer.data) + at;
  }

  // The caller may overwrite weights between steps. Low bits then err by less than a rounding, if
  // they are kept from a zero, and a master counts only while it still rounds to its weight.
  [[gnu::noinline]] void decode(const Stretch& stretch, T* out) const {
    const size_t at = stretch.at, n = stretch.n, ahead = stretch.ahead;
    const auto fill = [&](auto value, size_t extra_size = 0) DOWNSLOPE_LAMBDA {
      each_block<kBlock>(0, n, [&](size_t first, auto count) DOWNSLOPE_LAMBDA {
        prefetch_block(ahead + first);
        for (size_t byte = 0; byte < kBlock * extra_size; byte += 64) {
          prefetch(address_of(buffer.extra, (ahead + first) * extra_size + byte));
        }
        each(count, [=](size_t i) DOWNSLOPE_LAMBDA { out[first + i] = T(value(at + first + i)); });
      });
    };
    const auto* const half = static_cast<const std::uint16_t*>(buffer.data);
    switch (buffer.storage) {
      case Storage::native:
      case Storage::unaligned:
        __builtin_memcpy(out, data<char>(at * sizeof(T)), n * sizeof(T));
        return;
      case Storage::other_real:
        return fill([real = data<Other>(0)](size_t i) DOWNSLOPE_LAMBDA { return real[i]; });
      case Storage::bfloat16:
        if constexpr (kIsDouble<T>) {
          return fill([=](size_t i) DOWNSLOPE_LAMBDA { return from_bfloat16(half[i]); });
        } else {
          size_t i = 0;
          for (; i + 2 * kPart <= n; i += 2 * kPart) {
            for (size_t line = 0; line < 2 * kPart; line += 32) {
              prefetch(address_of(half, 2 * (ahead + i + line)));
            }
            DOWNSLOPE_ISA::store(load_bfloat16(half + at + i, kRun), out + i);
            DOWNSLOPE_ISA::store(load_bfloat16(half + at + i + kPart, kRun), out + i + kPart);
          }
          return each(n - i, [=](size_t k) DOWNSLOPE_LAMBDA {
            out[i + k] = from_bfloat16(half[at + i + k]);
          });
        }
      case Storage::float16:
        return fill([=](size_t i) DOWNSLOPE_LAMBDA { return from_float16(half[i]); });
      case Storage::bfloat16_with_low_bits:
        return fill(
            [=, low = static_cast<std::int16_t*>(buffer.extra)](size_t i) DOWNSLOPE_LAMBDA {
              const std::uint32_t high = std::uint32_t(half[i]) << 16, rest = low[i];
              return from_bits<float>(high + (high << 1 ? rest : 0));
            },
            sizeof(std::int16_t));
      case Storage::float16_with_master:
        return fill(
            [=, master = static_cast<float*>(buffer.extra)](size_t i) DOWNSLOPE_LAMBDA {
              const float exact = master[i], weight = from_float16(half[i]);
              return round_to_float16(exact, kToNearest) == half[i] ? exact : weight;
            },
            sizeof(float));
      case Storage::signed_codes:
      case Storage::unsigned_codes:
        if constexpr (kIsDouble<T>) {
          Spare<float> floats;
          Stream<float>{buffer}.load(stretch, floats.values);
          each(n, [&](size_t i) DOWNSLOPE_LAMBDA { out[i] = floats.values[i]; });
        } else {
          with_codes(buffer, [&](auto codes) DOWNSLOPE_LAMBDA {
            codes.decode(data<std::uint8_t>(at), static_cast<std::uint16_t*>(buffer.extra),
                         stretch.blocks, out, address_of(buffer.data, ahead));
          });
        }
    }
  }

  [[gnu::noinline]] void encode(const Stretch& stretch, const T* x, std::uint32_t noise,
                                Rounding how) const {
    const size_t at = stretch.at, n = stretch.n;
    if (buffer.storage <= Storage::other_real) {
      if (buffer.storage != Storage::unaligned) return;
      __builtin_memcpy(data<char>(at * sizeof(T)), x, n * sizeof(T));
    } else if constexpr (kIsDouble<T>) {
      Spare<float> floats;
      each(n, [&](size_t i) DOWNSLOPE_LAMBDA { floats.values[i] = float(x[i]); });
      Stream<float>{buffer}.store(stretch, floats.values, noise, how);
    } else if (buffer.storage >= Storage::signed_codes) {
      with_codes(buffer, [&](auto codes) DOWNSLOPE_LAMBDA {
        codes.encode(x, stretch.blocks, how, noise, data<std::uint8_t>(at),
                     static_cast<std::uint16_t*>(buffer.extra));
      });
    } else {
      encode_halves(at, n, x, noise & 0xFFFF);
    }
  }

  DOWNSLOPE_INLINE void encode_halves(size_t at, size_t n, const float* x,
                                      std::uint32_t noise) const {
    std::uint16_t* const half = data<std::uint16_t>(at);
    size_t done = 0;
    const auto fill = [&](auto rounded) DOWNSLOPE_LAMBDA {
      each(n - done, [=](size_t i) DOWNSLOPE_LAMBDA {
        half[done + i] = std::uint16_t(rounded(done + i, x[done + i]));
      });
    };
    if (buffer.storage == Storage::bfloat16) {
#pragma GCC unroll 2
      for (; done + kPart <= n; done += kPart) {
        store_bfloat16(DOWNSLOPE_ISA::load<Runs>(x + done), done, noise, half + done, kRun);
      }
      fill([=](size_t i, float value)
               DOWNSLOPE_LAMBDA { return round_to_bfloat16(value, noise ^ kLaneOffsets.of[i]); });
    } else if (buffer.storage == Storage::float16) {
      fill([=](size_t i, float value)
               DOWNSLOPE_LAMBDA { return round_to_float16(value, noise ^ kLaneOffsets.of[i]); });
    } else if (buffer.storage == Storage::bfloat16_with_low_bits) {
      fill([low = static_cast<std::int16_t*>(buffer.extra) + at](size_t i, float value)
               DOWNSLOPE_LAMBDA {
                 low[i] = std::int16_t(to_bits(value));
                 return round_to_bfloat16(value, kToNearest);
               });
    } else {
      fill([master = static_cast<float*>(buffer.extra) + at](size_t i, float value)
               DOWNSLOPE_LAMBDA { return round_to_float16(master[i] = value, kToNearest); });
    }
  }
};

// The stretch of a buffer that starts at `at`, and goes no further than `end`.
DOWNSLOPE_INLINE Stretch stretch_at(size_t code_width, size_t at, size_t end) {
  if (code_width == 0) return {at, at, min(kStretch, end - at), at + kStretch};
  const Blocks blocks(code_width, at, end);
  return {at, at, blocks.values, at + kStretch, blocks};
}

}  // namespace downslope::DOWNSLOPE_ISA
