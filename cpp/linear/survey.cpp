// What the solvers need to know about a matrix: its faults, its columns' moments, its rows' norms.
#include "linear/rows.h"
#include "linear/solvers.h"

namespace downslope::DOWNSLOPE_ISA {
namespace {

template <class Body>
void each_row_share(const Matrix& x, int workers, Body body) {
  in_parallel(workers, workers, x.stored, [&](int worker) {
    body(worker, share_start(x.rows, worker, workers), share_start(x.rows, worker + 1, workers));
  });
}

template <class T, class Index>
Defect check_columns(Row<T, Index> row, size_t columns, std::uint64_t* seen) {
  bool rising = true;
  size_t highest = 0;  // A negative index becomes huge.
  for (size_t k = 0; k < row.n; ++k) highest = max(highest, size_t(row.indices[k]));
  for (size_t k = 1; k < row.n; ++k) rising &= row.indices[k - 1] < row.indices[k];
  if (row.n > 0 && highest >= columns) return Defect::column_index;
  if (rising) return Defect::none;
  std::uint64_t repeats = 0;
  row.each_entry([&](size_t j, double) DOWNSLOPE_LAMBDA {
    repeats |= seen[j / 64] >> j % 64;
    seen[j / 64] |= std::uint64_t{1} << j % 64;
  });
  row.each_entry([&](size_t j, double) DOWNSLOPE_LAMBDA { seen[j / 64] = 0; });
  return repeats & 1 ? Defect::repeated_column : Defect::none;
}

template <class T, class Index>
Defect survey_rows(Rows<T, Index> rows, double* norms, std::uint64_t* seen, int workers) {
  const Matrix& x = rows.x;
  if constexpr (!Rows<T, Index>::kDense) {
    const Index* const starts = static_cast<const Index*>(x.starts);
    bool ordered = starts[0] == 0 && size_t(starts[x.rows]) <= x.stored;
    for (size_t i = 0; i < x.rows; ++i) ordered &= starts[i] <= starts[i + 1];
    if (!ordered) return Defect::row_starts;
  }
  unsigned found = 0;
  each_row_share(x, workers, [&](int worker, size_t begin, size_t end) {
    unsigned own = 0;
    for (size_t i = begin; i < end; ++i) {
      const auto row = rows[i];
      norms[i] = row.total([](size_t, double value) DOWNSLOPE_LAMBDA { return value * value; });
      if (!is_finite(norms[i])) own |= 1u << int(Defect::not_finite);
      if constexpr (!Rows<T, Index>::kDense) {
        own |= 1u << int(check_columns(row, x.columns, seen + worker * divide_up(x.columns, 64)));
      }
    }
    __atomic_fetch_or(&found, own, __ATOMIC_RELAXED);
  });
  return found > 1 ? Defect(__builtin_ctz(found & ~1u)) : Defect::none;
}

Defect survey(const Matrix& x, double* norms, std::uint64_t* seen, int workers) {
  return visit_rows(x, [&](auto rows) { return survey_rows(rows, norms, seen, workers); });
}

template <class T>
void column_moments(const Matrix& x, const double* weights, const double* shift, double* sums) {
  each_range(x.columns, workers_for(x.stored), x.stored, [&](size_t j, size_t end) {
    for (; j < end; ++j) {
      for (size_t first = 0; first < x.rows; first += kSlabRows) {
        const auto part = column_of<T>(x, j, first, min(kSlabRows, x.rows - first));
        const auto total = [&](auto term) DOWNSLOPE_LAMBDA {
          return part.total(
              [=, own = weights + first, origin = shift[j]](size_t i, double value)
                  DOWNSLOPE_LAMBDA { return term(value != 0 ? own[i] : 0, value - origin); });
        };
        sums[j] += total([](double share, double) { return share; });
        sums[x.columns + j] += total([](double share, double v) { return share * v; });
        sums[2 * x.columns + j] += total([](double share, double v) { return share * v * v; });
      }
    }
  });
}

void moments(const Matrix& x, const double* weights, const double* shift, double* sums,
             int workers) {
  if (x.by_column) {
    return (x.is_double ? column_moments<double> : column_moments<float>)(x, weights, shift, sums);
  }
  each_row_share(x, workers, [&](int worker, size_t begin, size_t end) {
    double* const mass = sums + 3 * x.columns * worker;
    double *const first = mass + x.columns, *const second = first + x.columns;
    visit_rows(x, [=](auto rows) {
      for (size_t i = begin; i < end; ++i) {
        if (weights[i] == 0) continue;
        rows[i].each_entry([=, weight = weights[i]](size_t j, double value) DOWNSLOPE_LAMBDA {
          const double share = value != 0 ? weight : 0, offset = value - shift[j];
          mass[j] += share;
          first[j] += share * offset;
          second[j] += share * offset * offset;
        });
      }
      return 0;
    });
  });
}

void row_norms(const Matrix& x, const double* scales, const double* means, double* out) {
  const auto square = [=](size_t j, double value) DOWNSLOPE_LAMBDA {
    return scales[j] * (value - means[j]) * (value - means[j]);
  };
  const double empty = sum(x.columns, [=](size_t j) DOWNSLOPE_LAMBDA { return square(j, 0); });
  each_row_share(x, workers_for(x.stored), [&](int, size_t begin, size_t end) {
    const auto by_column = [&]<class T>(T) {
      for (size_t first = begin; first < end; first += kSlabRows * kTileRows) {
        const size_t n = min(kSlabRows * kTileRows, end - first);
        each(n, [to = out + first](size_t i) DOWNSLOPE_LAMBDA { to[i] = 0; });
        for (size_t j = 0; j < x.columns; ++j) {
          column_of<T>(x, j, first, n)
              .each_entry([=, to = out + first](size_t i, double value)
                              DOWNSLOPE_LAMBDA { to[i] += square(j, value); });
        }
      }
    };
    if (x.by_column) return x.is_double ? by_column(0.0) : by_column(0.0f);
    visit_rows(x, [=](auto rows) {
      for (size_t i = begin; i < end; ++i) {
        out[i] = rows[i].total(square);
        if constexpr (!decltype(rows)::kDense) {  // Add the columns that are not stored.
          const auto absent = [=](size_t j, double) DOWNSLOPE_LAMBDA { return square(j, 0); };
          out[i] += max(empty - rows[i].total(absent), 0.0);
        }
      }
      return 0;
    });
  });
}

}  // namespace

constinit const LinearKernels linear_kernels_table{
    survey, moments, row_norms,    row_pass,           evaluate,         conjugates,
    ascend, descend, feel_penalty, descend_on_columns, descend_on_matrix};
constinit const SecondOrderKernels second_order_kernels_table{
    cross_products, solve_positive, make_newton_system, make_interior_point};

}  // namespace downslope::DOWNSLOPE_ISA
