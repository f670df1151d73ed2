// The product of a few rows with themselves, on which Gram matrices and factorizations are built.
//
// BLAS has such a product, but it would need a copy of the centred rows and threads of its own.
#pragma once

#include "kernels/pack.h"
#include "linear/buffer.h"
#include "linear/tiles.h"

namespace downslope::DOWNSLOPE_ISA {

// A multiply-add of a blocked product takes this share of the time of an entry of a step.
constexpr size_t kProductsPerValue = 16;

// `Depth` rows of n columns. They lie in strips two vectors wide, each strip in one piece.
template <class T, size_t Depth>
class Panel {
 public:
  static constexpr size_t kStrip = 2 * kVectorBytes / sizeof(T);
  using Piece = Pack<T, 2>;

  explicit Panel(size_t n) : values_(divide_up(n, kStrip) * kStrip * Depth) {
    if (n) clear(at(0, (n - 1) / kStrip * kStrip), kStrip * Depth);
  }

  DOWNSLOPE_INLINE T* at(size_t r, size_t j) const {
    return values_.data() + (j / kStrip * Depth + r) * kStrip + j % kStrip;
  }

  // Adds scale · PᵀP to the upper triangle of `out`, for the first `count` rows and n columns.
  void add_product(size_t count, size_t n, double scale, double* out, size_t stride,
                   int workers) const {
    const size_t strips = divide_up(n, kStrip), pairs = divide_up(strips, 2);
    // A long strip goes with a short one, so that all tasks take the same time.
    each_range(pairs, workers, count * n * n / 2 / kProductsPerValue, [&](size_t k, size_t end) {
      for (; k < end; ++k) {
        add_strip(count, k * kStrip, n, scale, out, stride);
        if (2 * k + 1 < strips) add_strip(count, (strips - 1 - k) * kStrip, n, scale, out, stride);
      }
    });
  }

 private:
  static constexpr size_t kBand = kVectorBytes == 64 ? 8 : 4;  // Rows of a tile in the registers.

  [[gnu::noinline]] void add_strip(size_t count, size_t left, size_t n, double scale, double* out,
                                   size_t stride) const {
    const size_t right = min(n, left + kStrip);
    const T* const strip = at(0, left);
    for (size_t top = 0; top < right; top += kBand) {
      const T* const factors = at(0, top);
      Piece sums[kBand];
      unrolled<kBand>([&](size_t i) DOWNSLOPE_LAMBDA {
        sums[i] = 0;
        for (size_t byte = 0; byte <= kStrip * sizeof(double); byte += 64) {
          prefetch(address_of(out, ((top + i) * stride + left) * sizeof(double) + byte));
        }
      });
#pragma GCC unroll 2
      for (size_t r = 0; r < count; ++r) {
        const Piece terms = load<Piece>(strip + r * kStrip);
        unrolled<kBand>([&](size_t i) DOWNSLOPE_LAMBDA {
          sums[i] = mul_add(factors[r * kStrip + i], terms, sums[i]);
        });
      }
      alignas(64) T tile[kBand][kStrip];
      unrolled<kBand>([&](size_t i) DOWNSLOPE_LAMBDA { store(sums[i], tile[i]); });
      for (size_t i = top; i < min(right, top + kBand); ++i) {
        const size_t first = max(left, i);
        const auto add = [to = out + i * stride + first, from = tile[i - top] + (first - left),
                          scale](size_t j) DOWNSLOPE_LAMBDA { to[j] += scale * from[j]; };
        right - first == kStrip ? each(Fixed<kStrip>{}, add) : each(right - first, add);
      }
    }
  }

  Buffer<T> values_;
};

}  // namespace downslope::DOWNSLOPE_ISA
