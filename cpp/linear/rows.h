// One view of a row, for dense and CSR matrices of either precision.
#pragma once

#include "kernels/parallel.h"
#include "kernels/reduce.h"
#include "linear/linear_api.h"

namespace downslope::DOWNSLOPE_ISA {

DOWNSLOPE_INLINE void prefetch_bytes(const void* start, size_t bytes) {
  for (size_t at = 0; at < bytes; at += 64)
    __builtin_prefetch(static_cast<const char*>(start) + at);
}

// `Index` is void for a dense row. No column occurs twice.
template <class T, class Index>
struct Row {
  static constexpr bool kDense = std::is_void_v<Index>;
  const T* values;
  const Index* indices;
  size_t n;

  // Calls body(column, value) on each stored entry. The calls must not depend on each other.
  template <class Body>
  DOWNSLOPE_INLINE void each_entry(Body body) const {
    if constexpr (kDense) {
      each(n, [=, x = values](size_t j) DOWNSLOPE_LAMBDA { body(j, double(x[j])); });
    } else {
#pragma GCC unroll 2
      for (size_t k = 0; k < n; ++k) body(size_t(indices[k]), double(values[k]));
    }
  }

  // Σ term(column, value).
  template <class Term>
  DOWNSLOPE_INLINE double total(Term term) const {
    if constexpr (kDense) {
      return sum(n, [=, x = values](size_t j) DOWNSLOPE_LAMBDA { return term(j, double(x[j])); });
    } else {
      double result = 0;
      each_entry([&](size_t j, double x) DOWNSLOPE_LAMBDA { result += term(j, x); });
      return result;
    }
  }

  DOWNSLOPE_INLINE void prefetch() const {
    prefetch_bytes(values, min<size_t>(n * sizeof(T), 4096) + 32);
    if constexpr (!kDense) prefetch_bytes(indices, min<size_t>(n * sizeof(Index), 1024) + 32);
  }
};

template <class T, class Index>
struct Rows {
  static constexpr bool kDense = std::is_void_v<Index>;
  Matrix x;

  DOWNSLOPE_INLINE Row<T, Index> operator[](size_t i) const {
    const T* const values = static_cast<const T*>(x.values);
    if constexpr (kDense) {
      return {values + std::ptrdiff_t(i) * x.stride, nullptr, x.columns};
    } else {
      const Index* const starts = static_cast<const Index*>(x.starts);
      return {values + starts[i], static_cast<const Index*>(x.indices) + starts[i],
              size_t(starts[i + 1] - starts[i])};
    }
  }

  // Asks for what operator[] itself reads.
  DOWNSLOPE_INLINE void prefetch_start(size_t i) const {
    if constexpr (!kDense) __builtin_prefetch(static_cast<const Index*>(x.starts) + i);
  }

  // Where a model keeps the coefficient of column j for output k.
  DOWNSLOPE_INLINE size_t place(size_t k, size_t j, size_t outputs) const {
    return kDense ? k * x.columns + j : j * outputs + k;
  }
};

// Returns visitor(rows), with the type of Rows that fits the matrix.
template <class Visitor>
auto visit_rows(const Matrix& x, Visitor visitor) {
  const auto with = [&]<class T>(T) {
    if (!x.starts) return visitor(Rows<T, void>{x});
    return x.wide_indices ? visitor(Rows<T, std::int64_t>{x}) : visitor(Rows<T, std::int32_t>{x});
  };
  return x.is_double ? with(0.0) : with(0.0f);
}

// Entries [first, first + n) of column j, in a matrix that lies by column.
template <class T>
DOWNSLOPE_INLINE Row<T, void> column_of(const Matrix& x, size_t j, size_t first, size_t n) {
  return {static_cast<const T*>(x.values) + std::ptrdiff_t(j) * x.stride + first, nullptr, n};
}

DOWNSLOPE_INLINE size_t row_at(Subset subset, size_t place) {
  return subset.rows ? size_t(subset.rows[place]) : place;
}

}  // namespace downslope::DOWNSLOPE_ISA
