// One pass over the rows: scores, what the loss makes of them, and the sum of the rows, while each
// tile is in cache.
#include "kernels/softmax.h"
#include "linear/buffer.h"
#include "linear/duals.h"
#include "linear/solvers.h"
#include "linear/tiles.h"

namespace downslope::DOWNSLOPE_ISA {
namespace {

// Rows that pass together. `z` is turned from scores into weighted factors.
struct Tile {
  size_t count, rows[kTileRows];
  double y[kTileRows], weights[kTileRows];
  double* z;
};

double softmax_slopes(const DataTerm& data, const Tile& tile) {
  const size_t classes = data.outputs;
  std::int64_t labels[kTileRows];
  double ones[kTileRows], losses[kTileRows];
  for (size_t r = 0; r < tile.count; ++r) labels[r] = std::int64_t(tile.y[r]), ones[r] = 1;
  for (size_t r = 0, step = softmax_tile(classes); r < tile.count; r += step) {
    double* const z = tile.z + r * classes;
    softmax_rows(z, labels + r, min(step, tile.count - r), classes, ones, losses + r, z);
  }
  return sum(tile.count, [&](size_t r) DOWNSLOPE_LAMBDA { return tile.weights[r] * losses[r]; });
}

// For one output.
template <HasEnvelope Loss>
double envelope_slopes(Loss loss, const RowPass& pass, const Tile& tile) {
  const double q = pass.smoothing;
  double total = 0;
  for (size_t r = 0; r < tile.count; ++r) {
    const auto dual = dual_of(loss, tile.y[r]);
    const LossPoint<double> point = dual.envelope(tile.z[r], pass.multipliers[tile.rows[r]], q);
    total += tile.weights[r] * point.value;
    tile.z[r] = point.slope;
    if (pass.curvatures) pass.curvatures[tile.rows[r]] = dual.curvature(point.slope, q);
  }
  return total;
}

template <class Loss>
double scalar_slopes(Loss loss, const DataTerm& data, const RowPass& pass, const Tile& tile) {
  if constexpr (HasEnvelope<Loss>) {
    if (pass.smoothing > 0) return envelope_slopes(loss, pass, tile);
  }
  const size_t outputs = data.outputs;
  double values[kTileRows] = {}, y[kTileRows] = {}, z[kTileRows] = {}, curvatures[kTileRows];
  for (size_t k = 0; k < outputs; ++k) {
    for (size_t r = 0; r < tile.count; ++r) {
      y[r] =
          data.y_by_output ? data.y[tile.rows[r] * outputs + k] : (tile.y[r] == double(k) ? 1 : -1);
      z[r] = tile.z[r * outputs + k];
    }
    each(Fixed<kTileRows>{}, [&](size_t r) DOWNSLOPE_LAMBDA {
      const LossPoint<double> point = loss(y[r], z[r]);
      values[r] += point.value;
      curvatures[r] = curvature_of(loss, y[r], z[r], point.slope);
      z[r] = point.slope;
    });
    for (size_t r = 0; r < tile.count; ++r) {
      tile.z[r * outputs + k] = z[r];
      if (pass.curvatures) pass.curvatures[tile.rows[r] * outputs + k] = curvatures[r];
    }
  }
  return sum(tile.count, [&](size_t r) DOWNSLOPE_LAMBDA { return tile.weights[r] * values[r]; });
}

// The softmax Hessian is diag(p) - ppᵀ, and the slopes are p less the label's indicator.
void softmax_hessian(const double* slopes, size_t label, size_t classes, double* z) {
  const double mean =
      z[label] + sum(classes, [=](size_t k) DOWNSLOPE_LAMBDA { return slopes[k] * z[k]; });
  const double own = z[label] - mean;
  each(classes, [=](size_t k) DOWNSLOPE_LAMBDA { z[k] = slopes[k] * (z[k] - mean); });
  z[label] += own;
}

// Returns the tile's share of the data term, in a `loss` pass.
double to_factors(const DataTerm& data, const RowPass& pass, Tile& tile) {
  const size_t outputs = data.outputs;
  const bool has_targets = pass.kind == PassKind::loss || pass.kind == PassKind::hessian;
  double value = 0;
  for (size_t r = 0; r < tile.count && has_targets; ++r) {
    tile.y[r] = data.y[tile.rows[r]];
    tile.weights[r] = data.weights[tile.rows[r]];
  }
  if (pass.kind == PassKind::loss) {
    for (size_t r = 0; r < tile.count && data.offsets; ++r) {
      const double* const offsets = data.offsets + tile.rows[r] * outputs;
      for (size_t k = 0; k < outputs; ++k) tile.z[r * outputs + k] += offsets[k];
    }
    if (data.loss == kSoftmax) value = softmax_slopes(data, tile);
    visit_loss(data, [&](auto loss) { value = scalar_slopes(loss, data, pass, tile); });
  }
  // Calls body(z, at, r) on each value, where `at` is its place in an array of rows × outputs.
  const auto each_value = [&](auto body) DOWNSLOPE_LAMBDA {
    for (size_t r = 0; r < tile.count && outputs == 1; ++r) body(tile.z[r], tile.rows[r], r);
    for (size_t r = 0; r < tile.count && outputs > 1; ++r) {
      each(outputs, [&](size_t k) DOWNSLOPE_LAMBDA {
        body(tile.z[r * outputs + k], tile.rows[r] * outputs + k, r);
      });
    }
  };
  if (pass.kind == PassKind::transpose) {
    each_value([&](double& z, size_t at, size_t) DOWNSLOPE_LAMBDA { z = pass.slopes[at]; });
  } else if (pass.kind != PassKind::hessian) {
    if (pass.slopes)
      each_value([&](double z, size_t at, size_t) DOWNSLOPE_LAMBDA { pass.slopes[at] = z; });
  } else if (data.loss != kSoftmax) {
    each_value([&](double& z, size_t at, size_t) DOWNSLOPE_LAMBDA { z *= pass.curvatures[at]; });
  } else {
    for (size_t r = 0; r < tile.count; ++r) {
      softmax_hessian(pass.slopes + tile.rows[r] * outputs, size_t(tile.y[r]), outputs,
                      tile.z + r * outputs);
    }
  }
  if (pass.total && has_targets)
    each_value([&](double& z, size_t, size_t r) DOWNSLOPE_LAMBDA { z *= tile.weights[r]; });
  return value;
}

template <class Rows>
double pass_over(Rows rows, const DataTerm& data, const RowPass& pass, size_t begin, size_t end,
                 double* z, double* total) {
  const size_t outputs = data.outputs, intercepts = outputs * data.x.columns;
  decltype(rows[0]) present[kTileRows], coming[kTileRows];
  Tile tile;
  tile.z = z;
  double value = 0;
  for (size_t at = begin; at < end; at += kTileRows) {
    tile.count = min(kTileRows, end - at);
    for (size_t r = 0; r < tile.count; ++r) {
      present[r] = rows[tile.rows[r] = row_at(pass.subset, at + r)];
      if (total && !pass.factors)
        coming[r] = rows[row_at(pass.subset, min(at + kTileRows + r, end - 1))];
    }
    if (pass.kind != PassKind::transpose) {
      for (size_t r = 0; r < tile.count && outputs == 1; ++r) z[r] = pass.model[intercepts];
      for (size_t r = 0; r < tile.count && outputs > 1; ++r)
        copy(pass.model + intercepts, outputs, z + r * outputs);
      add_scores(present, tile.count, pass.model, outputs, z);
    }
    value += to_factors(data, pass, tile);
    if (!total) continue;
    if (pass.factors) {
      copy(z, tile.count * outputs, pass.factors + at * outputs);
      continue;
    }
    add_rows(present, coming, tile.count, z, outputs, total);
    if (outputs == 1)
      total[intercepts] += sum(tile.count, [=](size_t r) DOWNSLOPE_LAMBDA { return z[r]; });
    for (size_t r = 0; r < tile.count && outputs > 1; ++r) {
      each(outputs,
           [=](size_t k) DOWNSLOPE_LAMBDA { total[intercepts + k] += z[r * outputs + k]; });
    }
  }
  return value;
}

// For a matrix that lies by column. The two products change roles, on a slab of its rows. All rows
// take part, whatever the subset.
template <class T>
double pass_over_slabs(const DataTerm& data, const RowPass& pass, size_t begin, size_t end,
                       double* z, double* total) {
  const size_t outputs = data.outputs, columns = data.x.columns, intercepts = outputs * columns;
  double* const slab = z + kTileRows * outputs;  // Of shape (outputs, n).
  Row<T, void> present[kTileRows], coming[kTileRows];
  Tile tile;
  tile.z = z;
  double value = 0;
  for (size_t first = begin; first < end; first += kSlabRows) {
    const size_t n = min(kSlabRows, end - first);
    const auto each_tile = [&](auto body) DOWNSLOPE_LAMBDA {
      for (size_t j = 0; j < columns; j += kTileRows) {
        const size_t count = min(kTileRows, columns - j);
        const bool is_last = j + count == columns;
        for (size_t c = 0; c < count; ++c) {
          present[c] = column_of<T>(data.x, j + c, first, n);
          coming[c] = is_last ? column_of<T>(data.x, c, min(first + n, end - n), n)
                              : column_of<T>(data.x, min(j + count + c, columns - 1), first, n);
        }
        body(j, count);
      }
    };
    if (pass.kind != PassKind::transpose) {
      for (size_t k = 0; k < outputs; ++k) {
        each(n, [=, b = pass.model[intercepts + k]](size_t i)
                    DOWNSLOPE_LAMBDA { slab[k * n + i] = b; });
      }
      each_tile([&](size_t j, size_t count) {
        for (size_t k = 0; k < outputs; ++k) {
          for (size_t c = 0; c < count; ++c) z[c * outputs + k] = pass.model[k * columns + j + c];
        }
        add_rows(present, coming, count, z, outputs, slab);
      });
    }
    for (size_t at = 0; at < n; at += kTileRows) {
      tile.count = min(kTileRows, n - at);
      for (size_t r = 0; r < tile.count; ++r) tile.rows[r] = first + at + r;
      for (size_t k = 0; k < outputs; ++k) {
        for (size_t r = 0; r < tile.count; ++r) z[r * outputs + k] = slab[k * n + at + r];
      }
      value += to_factors(data, pass, tile);
      for (size_t k = 0; k < outputs; ++k) {
        for (size_t r = 0; r < tile.count; ++r) slab[k * n + at + r] = z[r * outputs + k];
      }
    }
    if (!total) continue;
    each_tile([&](size_t j, size_t count) {
      each(count * outputs, [=](size_t i) DOWNSLOPE_LAMBDA { z[i] = 0; });
      add_scores(present, count, slab, outputs, z);
      for (size_t k = 0; k < outputs; ++k) {
        for (size_t c = 0; c < count; ++c) total[k * columns + j + c] += z[c * outputs + k];
      }
    });
    for (size_t k = 0; k < outputs; ++k) {
      total[intercepts + k] += sum(n, [=](size_t i) DOWNSLOPE_LAMBDA { return slab[k * n + i]; });
    }
  }
  return value;
}

// Adds rowsᵀ · factors to the columns of the total that belong to this worker. They are dealt out
// in runs, so that no two workers share a cache line and frequent columns go to all.
template <class Rows>
void add_own_columns(Rows rows, const DataTerm& data, const RowPass& pass, size_t worker) {
  constexpr size_t kRun = 8, kAhead = 8, kListed = 256;
  const size_t outputs = data.outputs, workers = size_t(pass.workers);
  struct Entry {
    double* to;
    const double* factors;
    double x;
  } entries[kListed];
  size_t count = 0;
  const auto flush = [&] {
    for (size_t e = 0; e < count; ++e) {
      prefetch_bytes(entries[min(e + kAhead, count - 1)].to, outputs * sizeof(double));
      each(outputs, [entry = entries[e]](size_t k)
                        DOWNSLOPE_LAMBDA { entry.to[k] += entry.x * entry.factors[k]; });
    }
    count = 0;
  };
  for (size_t at = 0; at < pass.subset.count; ++at) {
    const double* const factors = pass.factors + at * outputs;
    if constexpr (!Rows::kDense) {
      rows[row_at(pass.subset, at)].each_entry([&](size_t j, double x) DOWNSLOPE_LAMBDA {
        const std::uint64_t hash = std::uint32_t(j / kRun * 2654435761u);  // Knuth's.
        entries[count] = {pass.total + j * outputs, factors, x};
        if ((count += hash * workers >> 32 == worker) == kListed) flush();
      });
    }
    if (worker > 0) continue;
    each(outputs, [=, b = pass.total + outputs * data.x.columns](size_t k)
                      DOWNSLOPE_LAMBDA { b[k] += factors[k]; });
  }
  flush();
}

}  // namespace

double row_pass(const DataTerm& data, const RowPass& pass) {
  const size_t size = data.outputs * (data.x.columns + 1), tile = scores_room(data);
  const int workers = pass.workers;
  const bool has_copies = pass.total && !pass.factors;
  double* const totals = pass.scratch + workers * tile;
  const size_t entries = pass.subset.count * divide_up(data.x.stored, max<size_t>(data.x.rows, 1));
  in_parallel(workers, workers, entries * data.outputs, [&](int worker) {
    double* const total = worker == 0 || !has_copies ? pass.total : totals + (worker - 1) * size;
    if (worker > 0 && has_copies) each(size, [=](size_t i) DOWNSLOPE_LAMBDA { total[i] = 0; });
    double* const z = pass.scratch + worker * tile;
    const size_t count = data.x.by_column ? data.x.rows : pass.subset.count;
    const size_t begin = share_start(count, worker, workers);
    const size_t end = share_start(count, worker + 1, workers);
    if (data.x.by_column) {
      const auto over = data.x.is_double ? pass_over_slabs<double> : pass_over_slabs<float>;
      *z = over(data, pass, begin, end, z, total);
      return;
    }
    *z = visit_rows(data.x,
                    [&](auto rows) { return pass_over(rows, data, pass, begin, end, z, total); });
  });
  double value = pass.scratch[0];
  for (int worker = 1; worker < workers; ++worker) value += pass.scratch[worker * tile];
  if (has_copies && workers > 1) add_copies(pass.total, totals, size, workers - 1);
  if (!pass.total || has_copies) return value;
  in_parallel(workers, workers, entries * data.outputs, [&](int worker) {
    visit_rows(data.x,
               [&](auto rows) { return add_own_columns(rows, data, pass, size_t(worker)), 0; });
  });
  return value;
}

}  // namespace downslope::DOWNSLOPE_ISA
