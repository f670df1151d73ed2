// One pass over the rows: scores, what the loss makes of them, and the sum of the rows, while each
// tile is in cache.
#include "kernels/softmax.h"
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
      if (total) coming[r] = rows[row_at(pass.subset, min(at + kTileRows + r, end - 1))];
    }
    if (pass.kind != PassKind::transpose) {
      for (size_t r = 0; r < tile.count && outputs == 1; ++r) z[r] = pass.model[intercepts];
      for (size_t r = 0; r < tile.count && outputs > 1; ++r)
        copy(pass.model + intercepts, outputs, z + r * outputs);
      add_scores(present, tile.count, pass.model, outputs, z);
    }
    value += to_factors(data, pass, tile);
    if (!total) continue;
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

}  // namespace

double row_pass(const DataTerm& data, const RowPass& pass) {
  const size_t size = data.outputs * (data.x.columns + 1), tile = kTileRows * data.outputs;
  const int workers = pass.workers;
  double* const totals = pass.scratch + workers * tile;
  const size_t entries = pass.subset.count * divide_up(data.x.stored, max<size_t>(data.x.rows, 1));
  in_parallel(workers, workers, entries * data.outputs, [&](int worker) {
    double* const total = worker == 0 || !pass.total ? pass.total : totals + (worker - 1) * size;
    if (worker > 0 && total) each(size, [=](size_t i) DOWNSLOPE_LAMBDA { total[i] = 0; });
    double* const z = pass.scratch + worker * tile;
    *z = visit_rows(data.x, [&](auto rows) {
      return pass_over(rows, data, pass, share_start(pass.subset.count, worker, workers),
                       share_start(pass.subset.count, worker + 1, workers), z, total);
    });
  });
  double value = pass.scratch[0];
  for (int worker = 1; worker < workers; ++worker) {
    value += pass.scratch[worker * tile];
    if (!pass.total) continue;
    parallel_each(size, workers_for(size),
                  [to = pass.total, from = totals + (worker - 1) * size](size_t i)
                      DOWNSLOPE_LAMBDA { to[i] += from[i]; });
  }
  return value;
}

}  // namespace downslope::DOWNSLOPE_ISA
