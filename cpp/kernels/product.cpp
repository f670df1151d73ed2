// A tile of the result stays in registers, while a panel of the right factor stays in the first
// cache (Goto and van de Geijn, 2008). The left factor is read where it lies.
#include "kernels/parallel.h"
#include "kernels/product_api.h"
#include "kernels/stages.h"

namespace downslope::DOWNSLOPE_ISA {
namespace {

// A tile has two vectors in each row, and takes three quarters of the registers.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr size_t kTileRows = 12;
#else
constexpr size_t kTileRows = 6;
#endif
template <class T>
constexpr size_t kTileColumns = 2 * kVectorBytes / sizeof(T);

constexpr size_t kPanelBytes = 16384;  // Half of the first cache.
constexpr size_t kPanelDepth = kPanelBytes / (2 * kVectorBytes);
constexpr size_t kBandRows = 192;  // So many rows of the left factor stay in the second cache.

template <class Body>
DOWNSLOPE_INLINE void each_tile_row(Body body) {
#pragma GCC unroll 12
  for (size_t r = 0; r < kTileRows; ++r) body(r);
}

// Adds the terms [first, first + depth) to the tile whose corner is (top, left).
template <class T>
DOWNSLOPE_INLINE void multiply_tile(const Product<T>& p, size_t top, size_t left, size_t first,
                                    size_t depth, const T* panel) {
  using Row = Pack<T, 2>;
  constexpr size_t kColumns = kTileColumns<T>;
  const T* factors[kTileRows];
  Row sums[kTileRows];
  each_tile_row([&](size_t r) DOWNSLOPE_LAMBDA {
    factors[r] = p.left + min(top + r, p.rows - 1) * p.depth + first;
    sums[r] = 0;
  });
#pragma GCC unroll 4
  for (size_t k = 0; k < depth; ++k) {
    const Row terms = load<Row>(panel + k * kColumns);
    each_tile_row([&](size_t r)
                      DOWNSLOPE_LAMBDA { sums[r] = mul_add(factors[r][k], terms, sums[r]); });
  }

  const size_t stride = p.columns, corner = top * stride + left;
  const T* const addend = first ? p.out : p.addend;
  const T scale = p.scale, keep = first ? 1 : p.keep;
  T* const out = p.out + corner;
  if (top + kTileRows <= p.rows && left + kColumns <= stride) {
    each_tile_row([&](size_t r) DOWNSLOPE_LAMBDA {
      const Row own = scale * sums[r];
      const size_t at = r * stride;
      store(addend ? mul_add(keep, load<Row>(addend + corner + at), own) : own, out + at);
    });
    return;
  }
  T tile[kTileRows][kColumns];
  each_tile_row([&](size_t r) DOWNSLOPE_LAMBDA { store(scale * sums[r], tile[r]); });
  for (size_t r = 0; r < min(kTileRows, p.rows - top); ++r) {
    each(min(kColumns, stride - left), [&, at = r * stride](size_t j) DOWNSLOPE_LAMBDA {
      out[at + j] = addend ? mul_add(keep, addend[corner + at + j], tile[r][j]) : tile[r][j];
    });
  }
}

// Rows [top, bottom) of the strips of columns [first_strip, last_strip).
template <class T>
[[gnu::noinline]] void multiply_part(const Product<T> p, size_t top, size_t bottom,
                                     size_t first_strip, size_t last_strip) {
  constexpr size_t kColumns = kTileColumns<T>;
  alignas(64) T panel[kPanelDepth * kColumns];
  const size_t each_depth = divide_up(p.depth, divide_up(p.depth, kPanelDepth));
  for (size_t first = 0; first < p.depth; first += each_depth) {
    const size_t depth = min(each_depth, p.depth - first);
    for (size_t left = first_strip * kColumns; left < last_strip * kColumns; left += kColumns) {
      const size_t end = p.is_symmetric ? min(bottom, left + kColumns) : bottom;
      if (end <= top) continue;
      const size_t width = min(kColumns, p.columns - left);
      for (size_t k = 0; k < depth; ++k) {
        const T* const row = p.right + (first + k) * p.columns + left;
        if (width == kColumns) {
          store(load<Pack<T, 2>>(row), panel + k * kColumns);
        } else {
          store(Pack<T, 2>(0), panel + k * kColumns);
          copy(row, width, panel + k * kColumns);
        }
      }
      for (size_t row = top; row < end; row += kTileRows) {
        multiply_tile(p, row, left, first, depth, panel);
      }
    }
  }
}

constexpr size_t kSquare = 16;  // Of a transposition: a cache line of floats each way.

// A part of at most kSquare × kSquare.
template <class T>
DOWNSLOPE_INLINE void transpose_part(const T* x, size_t x_stride, size_t rows, size_t columns,
                                     T* out, size_t out_stride) {
#if defined(__x86_64__)
  if constexpr (!kIsDouble<T>) {
    if (rows % 4 == 0 && columns % 4 == 0) {
      for (size_t j = 0; j < columns; j += 4) {
        for (size_t i = 0; i < rows; i += 4) {
          const T* const from = x + i * x_stride + j;
          __m128 a = _mm_loadu_ps(from), b = _mm_loadu_ps(from + x_stride);
          __m128 c = _mm_loadu_ps(from + 2 * x_stride), d = _mm_loadu_ps(from + 3 * x_stride);
          _MM_TRANSPOSE4_PS(a, b, c, d);
          T* const to = out + j * out_stride + i;
          store(a, to), store(b, to + out_stride);
          store(c, to + 2 * out_stride), store(d, to + 3 * out_stride);
        }
      }
      return;
    }
  }
#endif
  for (size_t j = 0; j < columns; ++j) {
    for (size_t i = 0; i < rows; ++i) out[j * out_stride + i] = x[i * x_stride + j];
  }
}

template <class T>
void transpose(const T* x, size_t rows, size_t columns, T* out) {
  for (size_t i = 0; i < rows; i += kSquare) {
    for (size_t j = 0; j < columns; j += kSquare) {
      transpose_part(x + i * columns + j, columns, min(kSquare, rows - i),
                     min(kSquare, columns - j), out + j * rows + i, rows);
    }
  }
}

// Copies the upper triangle onto the lower one.
template <class T>
void mirror(T* x, size_t n) {
  for (size_t i = 0; i < n; i += kSquare) {
    const size_t end = min(n, i + kSquare);
    for (size_t r = i; r < end; ++r) {
      for (size_t c = i; c < r; ++c) x[r * n + c] = x[c * n + r];
    }
    for (size_t j = end; j < n; j += kSquare) {
      transpose_part(x + i * n + j, n, end - i, min(kSquare, n - j), x + j * n + i, n);
    }
  }
}

template <class T>
void multiply(const Product<T>& p, int workers) {
  constexpr size_t kStripsPerTask = 4;
  const size_t bands = divide_up(p.rows, kBandRows), strips = divide_up(p.columns, kTileColumns<T>);
  const size_t each = workers == 1 ? strips : kStripsPerTask, across = divide_up(strips, each);
  const auto part = [&](size_t k) {
    const size_t top = k / across * kBandRows, first = k % across * each;
    multiply_part(p, top, min(p.rows, top + kBandRows), first, min(strips, first + each));
  };
  // A multiply-add takes a sixteenth of the time of an entry of a step.
  each_range(bands * across, workers, p.rows * p.depth * p.columns / 16, [&](size_t k, size_t end) {
    for (; k < end; ++k) part(k);
  });
  if (p.is_symmetric) mirror(p.out, p.rows);
  for (size_t i = 0; p.shift != 0 && i < p.rows; ++i) p.out[i * (p.columns + 1)] += p.shift;
}

template <class T>
double norm(const T* x, size_t size) {
  return value_of(square_root(squares_of(x, size)));
}

template <class T>
void divide(T* x, size_t size, double divisor) {
  const T root = T(1 / sqrt(divisor));  // T may not hold the whole factor.
  each(size, [=](size_t i) DOWNSLOPE_LAMBDA { x[i] = x[i] * root * root; });
}

template <class T>
constexpr MatrixKernels<T> kKernels{multiply<T>, transpose<T>, norm<T>, divide<T>};

}  // namespace

constinit const ProductKernels product_kernels_table{kKernels<float>, kKernels<double>};

}  // namespace downslope::DOWNSLOPE_ISA
