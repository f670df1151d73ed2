// Presents a block of any Buffer as plain values of type T.
#pragma once

#include "kernels/simd.h"
#include "kernels/step_api.h"

namespace downslope::DOWNSLOPE_ISA {

constexpr size_t kBlock = 64;  // Values that pass through all stages together.

// Random bits for rounding one block: a hash (SplitMix64's finalizer) of the array, the step and
// the place, so they depend on nothing else and need no state. Sixteen bits serve each stream.
class RoundingNoise {
 public:
  explicit RoundingNoise(const Job& job)
      : key_(mix(mix(job.seed + 1) + static_cast<std::uint64_t>(job.clock->steps))) {}

  DOWNSLOPE_INLINE std::uint64_t at(size_t place) const { return mix(key_ + place); }

 private:
  DOWNSLOPE_INLINE static std::uint64_t mix(std::uint64_t x) {
    x *= 0x9E3779B97F4A7C15;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    return x ^ (x >> 31);
  }

  std::uint64_t key_;
};

// Each entry of a block flips its own bits of the block's noise. Its rounding is then unbiased
// and independent from step to step, and the block's errors spread evenly.
struct LaneOffsets {
  alignas(64) std::uint32_t of[kBlock];

  constexpr LaneOffsets() : of() {
    for (size_t i = 0; i < kBlock; ++i) of[i] = std::uint16_t(i * 40503);  // 2¹⁶ / golden ratio
  }
};
constexpr LaneOffsets kLaneOffsets;

// Rounds away from zero with a probability equal to the fraction that is cut off. `noise` is
// uniform below 2¹⁶. A NaN that arithmetic made, or that came from a bfloat16, stays one.
DOWNSLOPE_INLINE std::uint16_t round_to_bfloat16(float x, std::uint32_t noise) {
  return std::uint16_t((to_bits(x) + noise) >> 16);
}

template <class T>
struct Stream {
  Buffer buffer;

  // The n values at `at`: in place if they are native, or else converted into `spare`.
  template <class Count>
  DOWNSLOPE_INLINE T* load(size_t at, Count n, T* spare) const {
    if (buffer.storage == Storage::native) [[likely]] {
      return static_cast<T*>(buffer.data) + at;
    }
    if (buffer.storage == Storage::bfloat16) {
      const auto* narrow = static_cast<const std::uint16_t*>(buffer.data) + at;
      each(n, [=](size_t i) DOWNSLOPE_LAMBDA {
        spare[i] = from_bits<float>(std::uint32_t(narrow[i]) << 16);
      });
    } else {
      __builtin_memcpy(spare, address(at), n * sizeof(T));
    }
    return spare;
  }

  // Writes back what `load` returned.
  template <class Count>
  DOWNSLOPE_INLINE void store(size_t at, Count n, const T* values, std::uint16_t noise) const {
    if (buffer.storage == Storage::native) [[likely]] {
      return;
    }
    if (buffer.storage == Storage::bfloat16) {
      auto* narrow = static_cast<std::uint16_t*>(buffer.data) + at;
      each(n, [=](size_t i) DOWNSLOPE_LAMBDA {
        narrow[i] = round_to_bfloat16(float(values[i]), std::uint32_t(noise) ^ kLaneOffsets.of[i]);
      });
    } else {
      __builtin_memcpy(address(at), values, n * sizeof(T));
    }
  }

  // Asks for the block at `at`, which may lie past the end.
  DOWNSLOPE_INLINE void prefetch(size_t at) const {
    const auto lines = [&](size_t value_size) DOWNSLOPE_LAMBDA {
      const auto start = reinterpret_cast<std::uintptr_t>(buffer.data) + at * value_size;
      for (size_t byte = 0; byte < kBlock * value_size; byte += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(start + byte));
      }
    };
    buffer.storage == Storage::bfloat16 ? lines(2) : lines(sizeof(T));
  }

 private:
  DOWNSLOPE_INLINE char* address(size_t at) const {
    return static_cast<char*>(buffer.data) + at * sizeof(T);
  }
};

}  // namespace downslope::DOWNSLOPE_ISA
