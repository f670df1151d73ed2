// The two products of a tile of rows: with the model, and of its transpose with factors.
//
// Scores and factors are laid out as (rows, outputs). Dense rows go through blocks of rows and
// outputs that stay in registers, so that many classes cost arithmetic rather than loads.
#pragma once

#include <utility>

#include "linear/rows.h"

namespace downslope::DOWNSLOPE_ISA {

#if defined(__AVX512F__)
constexpr size_t kLanes = 8, kBlockRows = 4;
#elif defined(__AVX2__)
constexpr size_t kLanes = 4, kBlockRows = 2;
#else
constexpr size_t kLanes = 2, kBlockRows = 2;
#endif
constexpr size_t kBlockOutputs = 5;

typedef double Lanes __attribute__((vector_size(kLanes * sizeof(double))));

template <class T>
DOWNSLOPE_INLINE Lanes load_lanes(const T* x) {
  // GCC splits __builtin_convertvector in halves, but makes one instruction of this.
  return [=]<size_t... I>(std::index_sequence<I...>) DOWNSLOPE_LAMBDA {
    return Lanes{double(x[I])...};
  }(std::make_index_sequence<kLanes>{});
}

// Calls body(i) for each i < N, with i a constant.
template <size_t N, class Body>
DOWNSLOPE_INLINE void unrolled(Body body) {
  if constexpr (N > 0) {
    unrolled<N - 1>(body);
    body(Fixed<N - 1>{});
  }
}

// Calls body(first, Fixed<width>) on blocks of [0, n), each as wide as it can be.
template <size_t Width, class Body>
DOWNSLOPE_INLINE void in_blocks(size_t n, Body body, size_t first = 0) {
  for (; n - first >= Width; first += Width) body(first, Fixed<Width>{});
  if constexpr (Width > 1) in_blocks<Width - 1>(n, body, first);
}

// A row's last columns are read as one vector that ends with the row. This is 1 in the lanes that
// no earlier vector has covered, and otherwise 0.
DOWNSLOPE_INLINE Lanes last_lanes(size_t n) {
  Lanes mask;
  for (size_t i = 0; i < kLanes; ++i) mask[i] = i + n % kLanes >= kLanes ? 1 : 0;
  return mask;
}

template <size_t Width = kLanes / 2>
DOWNSLOPE_INLINE double add_lanes(Lanes x) {
  const Lanes sum = x + [=]<size_t... I>(std::index_sequence<I...>) DOWNSLOPE_LAMBDA {
    return __builtin_shufflevector(x, x, (I ^ Width)...);
  }(std::make_index_sequence<kLanes>{});
  if constexpr (Width == 1) {
    return sum[0];
  } else {
    return add_lanes<Width / 2>(sum);
  }
}

template <size_t R, size_t K, class T>
void score_block(Fixed<R>, Fixed<K>, const Row<T, void>* rows, const double* w, size_t outputs,
                 double* scores) {
  const size_t n = rows[0].n;
  Lanes sums[R][K] = {};
  const auto add = [&](size_t j, auto mask) DOWNSLOPE_LAMBDA {
    Lanes x[R];
    unrolled<R>([&](size_t r) DOWNSLOPE_LAMBDA { x[r] = load_lanes(rows[r].values + j); });
    unrolled<K>([&](size_t k) DOWNSLOPE_LAMBDA {
      const Lanes weights = load_lanes(w + k * n + j) * mask;
      unrolled<R>([&](size_t r) DOWNSLOPE_LAMBDA { sums[r][k] += x[r] * weights; });
    });
  };
  for (size_t j = 0; j + kLanes <= n; j += kLanes) add(j, 1.0);
  if (n > kLanes && n % kLanes) add(n - kLanes, last_lanes(n));
  unrolled<R * K>([&](size_t at) DOWNSLOPE_LAMBDA {
    scores[at / K * outputs + at % K] += add_lanes(sums[at / K][at % K]);
  });
  for (size_t j = 0; n < kLanes && j < n; ++j) {
    for (size_t r = 0; r < R; ++r) {
      for (size_t k = 0; k < K; ++k) scores[r * outputs + k] += rows[r].values[j] * w[k * n + j];
    }
  }
}

// `coming` holds as many rows, which are prefetched on the way.
template <size_t K, class T>
void add_block(Fixed<K>, const Row<T, void>* rows, const Row<T, void>* coming, size_t count,
               const double* factors, size_t outputs, double* total) {
  const size_t n = rows[0].n;
  const auto add = [=]<size_t Width>(Fixed<Width>, size_t j, auto mask) DOWNSLOPE_LAMBDA {
    Lanes sums[K * Width] = {};
    for (size_t r = 0; r < count; ++r) {
      unrolled<(Width * kLanes * sizeof(T) + 63) / 64>([&](size_t line) DOWNSLOPE_LAMBDA {
        __builtin_prefetch(coming[r].values + j + line * 64 / sizeof(T), 0, 2);
      });
      unrolled<K * Width>([&](size_t at) DOWNSLOPE_LAMBDA {
        const Lanes x = load_lanes(rows[r].values + j + at % Width * kLanes);
        sums[at] += factors[r * outputs + at / Width] * x;
      });
    }
    unrolled<K * Width>([&](size_t at) DOWNSLOPE_LAMBDA {
      double* const target = total + at / Width * n + j + at % Width * kLanes;
      const Lanes lanes = load_lanes(target) + sums[at] * mask;
      __builtin_memcpy(target, &lanes, sizeof(Lanes));
    });
  };
  size_t j = 0;
  for (; j + 2 * kLanes <= n; j += 2 * kLanes) add(Fixed<2>{}, j, 1.0);
  if (j + kLanes <= n) add(Fixed<1>{}, j, 1.0);
  if (n > kLanes && n % kLanes) add(Fixed<1>{}, n - kLanes, last_lanes(n));
  for (j = 0; n < kLanes && j < n; ++j) {
    for (size_t k = 0; k < K; ++k) {
      double sum = 0;
      for (size_t r = 0; r < count; ++r) sum += factors[r * outputs + k] * rows[r].values[j];
      total[k * n + j] += sum;
    }
  }
}

// scores += rows · w.
template <class T, class Index>
void add_scores(const Row<T, Index>* rows, size_t count, const double* w, size_t outputs,
                double* scores) {
  if constexpr (Row<T, Index>::kDense) {
    in_blocks<kBlockOutputs>(outputs, [=](size_t k, auto width) {
      const double* const own = w + k * rows[0].n;
      size_t r = 0;
      for (; count - r >= kBlockRows; r += kBlockRows) {
        score_block(Fixed<kBlockRows>{}, width, rows + r, own, outputs, scores + r * outputs + k);
      }
      for (; r < count; ++r) {
        score_block(Fixed<1>{}, width, rows + r, own, outputs, scores + r * outputs + k);
      }
    });
  } else {
    for (size_t r = 0; r < count; ++r, scores += outputs) {
      if (outputs == 1) {
        *scores += rows[r].total([=](size_t j, double x) DOWNSLOPE_LAMBDA { return x * w[j]; });
        continue;
      }
      if (r + 1 < count && outputs > kLanes) {
        rows[r + 1].each_entry([=](size_t j, double) DOWNSLOPE_LAMBDA {
          prefetch_bytes(w + j * outputs, outputs * sizeof(double));
        });
      }
      rows[r].each_entry([=](size_t j, double x) DOWNSLOPE_LAMBDA {
        each(outputs, [=](size_t k) DOWNSLOPE_LAMBDA { scores[k] += x * w[j * outputs + k]; });
      });
    }
  }
}

// total += rowsᵀ · factors.
template <class T, class Index>
void add_rows(const Row<T, Index>* rows, const Row<T, Index>* coming, size_t count,
              const double* factors, size_t outputs, double* total) {
  if constexpr (Row<T, Index>::kDense) {
    in_blocks<kBlockOutputs>(outputs, [=](size_t k, auto width) {
      add_block(width, rows, coming, count, factors + k, outputs, total + k * rows[0].n);
    });
  } else {
    for (size_t r = 0; r < count; ++r, factors += outputs) {
      coming[r].prefetch();
      if (outputs > 1) {
        rows[r].each_entry([=](size_t j, double x) DOWNSLOPE_LAMBDA {
          each(outputs,
               [=](size_t k) DOWNSLOPE_LAMBDA { total[j * outputs + k] += x * factors[k]; });
        });
      } else if (const double factor = *factors; factor != 0) {
        rows[r].each_entry([=](size_t j, double x) DOWNSLOPE_LAMBDA { total[j] += factor * x; });
      }
    }
  }
}

}  // namespace downslope::DOWNSLOPE_ISA
