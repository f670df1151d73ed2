// One pass over the rows: scores, the link, and the sum of the rows, while each tile is in cache.
#include "kernels/softmax.h"
#include "linear/duals.h"
#include "linear/solvers.h"
#include "linear/tiles.h"

namespace downslope::DOWNSLOPE_ISA {
namespace {

// Rows that pass together. The link turns `z` from scores into weighted factors.
struct Tile {
  size_t count, rows[kTileRows];
  double y[kTileRows], weights[kTileRows];
  double* z;
};

double softmax_link(const DataTerm& data, const Tile& tile) {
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

template <class Loss>
double scalar_link(Loss loss, const DataTerm& data, const RowPass& pass, const Tile& tile) {
  const size_t outputs = data.outputs;
  const double q = std::is_same_v<Loss, Logistic<double>> ? 0 : pass.smoothing;
  double values[kTileRows] = {};
  for (size_t k = 0; k < outputs && q == 0; ++k) {
    each(tile.count, [&](size_t r) DOWNSLOPE_LAMBDA {
      const double y = outputs == 1 ? tile.y[r] : (tile.y[r] == double(k) ? 1 : -1);
      const LossPoint<double> point = loss(y, tile.z[r * outputs + k]);
      values[r] += point.value;
      tile.z[r * outputs + k] = point.slope;
    });
  }
  for (size_t r = 0; r < tile.count && q > 0; ++r) {
    const auto dual = dual_of(loss, tile.y[r]);
    const double p = tile.z[r], anchor = pass.anchors[tile.rows[r]], a = dual.step(p, anchor, q);
    values[r] = a * p - dual.conjugate(a) - q / 2 * (a - anchor) * (a - anchor);
    tile.z[r] = a;
  }
  for (size_t r = 0; r < tile.count && pass.curvatures; ++r) {
    pass.curvatures[tile.rows[r]] = dual_of(loss, tile.y[r]).curvature(tile.z[r], q);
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

double apply_link(const DataTerm& data, const RowPass& pass, Tile& tile) {
  const size_t outputs = data.outputs;
  double value = 0;
  for (size_t r = 0; r < tile.count && pass.link != Link::predict; ++r) {
    tile.y[r] = data.y[tile.rows[r]];
    tile.weights[r] = data.weights[tile.rows[r]];
  }
  if (pass.link == Link::loss && data.loss == kSoftmax) {
    value = softmax_link(data, tile);
  } else if (pass.link == Link::loss) {
    visit_convex_loss(data.loss, data.parameter,
                      [&](auto loss) { value = scalar_link(loss, data, pass, tile); });
  }
  for (size_t r = 0; r < tile.count && (pass.slopes || pass.total); ++r) {
    double* const z = tile.z + r * outputs;
    double* const slopes = pass.slopes ? pass.slopes + tile.rows[r] * outputs : nullptr;
    if (pass.link == Link::transpose) {
      copy(slopes, outputs, z);
    } else if (pass.link != Link::hessian) {
      if (slopes) copy(z, outputs, slopes);
    } else if (data.loss == kSoftmax) {
      softmax_hessian(slopes, size_t(tile.y[r]), outputs, z);
    } else {
      *z *= pass.curvatures[tile.rows[r]];
    }
    for (size_t k = 0; pass.total && k < outputs; ++k) z[k] *= tile.weights[r];
  }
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
    if (pass.link != Link::transpose) {
      for (size_t r = 0; r < tile.count; ++r) {
        for (size_t k = 0; k < outputs; ++k) z[r * outputs + k] = pass.model[intercepts + k];
      }
      add_scores(present, tile.count, pass.model, outputs, z);
    }
    value += apply_link(data, pass, tile);
    if (!total) continue;
    add_rows(present, coming, tile.count, z, outputs, total);
    for (size_t r = 0; r < tile.count; ++r) {
      for (size_t k = 0; k < outputs; ++k) total[intercepts + k] += z[r * outputs + k];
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

double conjugates(const DataTerm& data, const double* duals) {
  const size_t outputs = data.outputs;
  const double *const y = data.y, *const weights = data.weights;
  return parallel_total(data.x.rows, 1, [=](size_t begin, size_t end) {
    double total = 0;
    for (size_t k = 0; data.loss == kSoftmax && k < outputs; ++k) {
      total += sum(end - begin, [=](size_t r) DOWNSLOPE_LAMBDA {
        const size_t i = begin + r;
        return weights[i] * Entropic::x_log_x(duals[i * outputs + k] + (y[i] == double(k) ? 1 : 0));
      });
    }
    visit_convex_loss(data.loss, data.parameter, [&](auto loss) {
      total = sum(end - begin, [=](size_t r) DOWNSLOPE_LAMBDA {
        return weights[begin + r] * dual_of(loss, y[begin + r]).conjugate(duals[begin + r]);
      });
    });
    return total;
  });
}

}  // namespace downslope::DOWNSLOPE_ISA
