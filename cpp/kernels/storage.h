// Presents a stretch of any Buffer as plain values of type T.
#pragma once

#include "kernels/codes.h"
#include "kernels/halves.h"

namespace downslope::DOWNSLOPE_ISA {

// Random bits for rounding one stretch: a hash (SplitMix64's finalizer) of the array, the step and
// the place, so they depend on nothing else and need no state. Each stream starts at other bits.
class RoundingNoise {
 public:
  explicit RoundingNoise(const Job& job)
      : key_(mix(mix(job.seed + 1) + static_cast<std::uint64_t>(job.clock->steps))) {}

  DOWNSLOPE_INLINE std::uint64_t at(size_t place) const { return mix(key_ + place); }

  // From what `at` gave, which serves the weights as it is.
  DOWNSLOPE_INLINE static std::uint32_t of_state(std::uint64_t noise, int state) {
    const int bits = 16 * (state + 1);
    return std::uint32_t(noise >> bits | noise << (64 - bits));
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

DOWNSLOPE_INLINE std::uint16_t* scale_at(const Buffer& buffer, size_t at) {
  const size_t padding = -buffer.width % kBlock;
  if (padding != 0) at += at / buffer.width * padding;
  return static_cast<std::uint16_t*>(buffer.extra) + at / kBlock;
}

// Any range of codes.
template <class T>
void decode_codes(const Buffer& buffer, size_t at, size_t n, T* out) {
  const auto decode = [&](size_t start, size_t length, float* values) DOWNSLOPE_LAMBDA {
    const auto* const codes = static_cast<const std::uint8_t*>(buffer.data) + start;
    with_codes(buffer, [&](auto kind) DOWNSLOPE_LAMBDA {
      kind.decode(codes, scale_at(buffer, start), length, values);
    });
  };
  if constexpr (!kIsDouble<T>) {
    if ((buffer.width | at | n) % kBlock == 0) return decode(at, n, out);
  }
  alignas(64) float values[kStretch];
  for (const size_t end = at + n; at < end;) {
    const size_t column = at % buffer.width, skipped = column % kBlock, start = at - skipped;
    const size_t wanted = min(kStretch, (end - start + kBlock - 1) / kBlock * kBlock);
    const size_t length = min(wanted, buffer.width - (column - skipped));
    decode(start, length, values);
    const size_t part = min(length - skipped, end - at);
    each(part, [&](size_t i) DOWNSLOPE_LAMBDA { out[i] = values[skipped + i]; });
    at += part;
    out += part;
  }
}

// A stretch of whole blocks, of which only the last may be short.
template <Rounding How, class T>
void encode_codes(const Buffer& buffer, size_t at, size_t n, const T* values, std::uint32_t noise,
                  Prefetch prefetch = {}) {
  if constexpr (kIsDouble<T>) {
    alignas(64) float floats[kStretch] = {};
    each(n, [&](size_t i) DOWNSLOPE_LAMBDA { floats[i] = float(values[i]); });
    encode_codes<How>(buffer, at, n, floats, noise, prefetch);
  } else {
    auto* const codes = static_cast<std::uint8_t*>(buffer.data) + at;
    with_codes(buffer, [&](auto kind) DOWNSLOPE_LAMBDA {
      kind.template encode<How>(values, n, noise, codes, scale_at(buffer, at), prefetch);
    });
  }
}

// `first` is the place of `x` in its stretch.
template <class T, class Count>
DOWNSLOPE_INLINE void narrow_to_bfloat16(const T* x, size_t first, Count n, std::uint32_t noise,
                                         std::uint16_t* half) {
  each(n, [=](size_t i) DOWNSLOPE_LAMBDA {
    half[i] = round_to_bfloat16(float(x[i]), (noise & 0xFFFF) ^ kLaneOffsets.of[first + i]);
  });
}

// The codecs.
template <class T>
struct Stream {
  Buffer buffer;

  // The n values at `at`: in place if they are native, or else converted into `spare`.
  DOWNSLOPE_INLINE T* load(size_t at, size_t n, T* spare) const {
    if (buffer.storage == Storage::native) return static_cast<T*>(buffer.data) + at;
    decode(at, n, spare);
    return spare;
  }

  // Writes back what `load` returned, which is at most a stretch.
  DOWNSLOPE_INLINE void store(size_t at, size_t n, const T* values, std::uint32_t noise,
                              Prefetch prefetch = {}) const {
    if (buffer.storage != Storage::native) encode(at, n, values, noise, prefetch);
  }

  // Asks for the block at `at`, which may lie past the end.
  DOWNSLOPE_INLINE void prefetch(size_t at) const {
    const size_t size = value_size(buffer.storage, sizeof(T));
    const auto start = reinterpret_cast<std::uintptr_t>(buffer.data) + at * size;
    for (size_t byte = 0; byte < kBlock * size; byte += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(start + byte));
    }
  }

  void add_to(Lookahead& lookahead) const {
    lookahead.add(buffer.data, value_size(buffer.storage, sizeof(T)));
    if (buffer.storage == Storage::bfloat16_with_low_bits) lookahead.add(buffer.extra, 2);
    if (buffer.storage == Storage::float16_with_master) lookahead.add(buffer.extra, 4);
  }

 private:
  using Other = std::conditional_t<kIsDouble<T>, float, double>;

  template <class Value>
  DOWNSLOPE_INLINE Value* data(size_t at) const {
    return static_cast<Value*>(buffer.data) + at;
  }

  // The caller may overwrite weights between steps. Low bits then err by less than a rounding, if
  // they are kept from a zero, and a master counts only while it still rounds to its weight.
  [[gnu::noinline]] void decode(size_t at, size_t n, T* out) const {
    const auto fill = [&](auto value) DOWNSLOPE_LAMBDA {
      each(n, [=](size_t i) DOWNSLOPE_LAMBDA { out[i] = T(value(at + i)); });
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
        return widen_bfloat16(half + at, n, out);
      case Storage::float16:
        return fill([=](size_t i) DOWNSLOPE_LAMBDA { return from_float16(half[i]); });
      case Storage::bfloat16_with_low_bits:
        return fill([=, low = static_cast<std::int16_t*>(buffer.extra)](size_t i) DOWNSLOPE_LAMBDA {
          const std::uint32_t high = std::uint32_t(half[i]) << 16, rest = low[i];
          return from_bits<float>(high + (high << 1 ? rest : 0));
        });
      case Storage::float16_with_master:
        return fill([=, master = static_cast<float*>(buffer.extra)](size_t i) DOWNSLOPE_LAMBDA {
          const float exact = master[i], weight = from_float16(half[i]);
          return round_to_float16(exact, kToNearest) == half[i] ? exact : weight;
        });
      case Storage::signed_codes:
      case Storage::unsigned_codes:
        return decode_codes(buffer, at, n, out);
    }
  }

  [[gnu::noinline]] void encode(size_t at, size_t n, const T* x, std::uint32_t noise,
                                Prefetch prefetch) const {
    const auto fill = [&](auto rounded) DOWNSLOPE_LAMBDA {
      std::uint16_t* const half = data<std::uint16_t>(at);
      each_block<kBlock>(0, n, [&](size_t first, auto count) DOWNSLOPE_LAMBDA {
        prefetch(first);
        each(count, [=](size_t i) DOWNSLOPE_LAMBDA {
          half[first + i] = std::uint16_t(rounded(first + i, float(x[first + i])));
        });
      });
    };
    switch (buffer.storage) {
      case Storage::native:
      case Storage::other_real:
        return;
      case Storage::unaligned:
        __builtin_memcpy(data<char>(at * sizeof(T)), x, n * sizeof(T));
        return;
      case Storage::bfloat16:
        return each_block<kBlock>(0, n, [&](size_t first, auto count) DOWNSLOPE_LAMBDA {
          prefetch(first);
          narrow_to_bfloat16(x + first, first, count, noise, data<std::uint16_t>(at + first));
        });
      case Storage::float16:
        return fill([=](size_t i, float value) DOWNSLOPE_LAMBDA {
          return round_to_float16(value, (noise & 0xFFFF) ^ kLaneOffsets.of[i]);
        });
      case Storage::bfloat16_with_low_bits:
        return fill([low = static_cast<std::int16_t*>(buffer.extra) + at](size_t i, float value)
                        DOWNSLOPE_LAMBDA {
                          low[i] = std::int16_t(to_bits(value));
                          return round_to_bfloat16(value, kToNearest);
                        });
      case Storage::float16_with_master:
        return fill(
            [master = static_cast<float*>(buffer.extra) + at](size_t i, float value)
                DOWNSLOPE_LAMBDA { return round_to_float16(master[i] = value, kToNearest); });
      case Storage::signed_codes:
      case Storage::unsigned_codes:
        return encode_codes<Rounding::stochastic>(buffer, at, n, x, noise, prefetch);
    }
  }
};

}  // namespace downslope::DOWNSLOPE_ISA
