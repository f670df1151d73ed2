// Dual coordinate ascent (Hsieh et al., 2008; Shalev-Shwartz and Zhang, 2016).
//
// The primal is Σ weightᵢ·loss(yᵢ, xᵢ·w + b) + Σ l1ⱼ·|wⱼ| + ½·l2ⱼ·(wⱼ - centreⱼ)². Each row has a
// dual variable aᵢ, which is the loss's slope at the optimum, and w follows from the correlations
// l2·centre - Σ weightᵢ·aᵢ·xᵢ. A step maximizes the dual in one aᵢ, and updates w to match.
//
// Threads share the rows, and each works on a replica of w until they merge, as in Snap ML
// (Ioannou, Dünner and Parnell, 2019). To allow for the moves that it does not see, a replica
// counts its own several times (Ma et al., 2015). Here that factor is each column's own, so that
// rare columns, which make up most of a sparse row's norm, slow no step.
#include "kernels/softmax.h"
#include "linear/buffer.h"
#include "linear/duals.h"
#include "linear/rows.h"
#include "linear/solvers.h"

namespace downslope::DOWNSLOPE_ISA {
namespace {

constexpr size_t kLookAhead = 4;  // Rows.

// Keeps the model in step with the dual variables. Centring is one more row, that is subtracted.
template <class Rows>
struct Primal {
  Rows rows;
  const DualState& state;
  size_t outputs;
  const double* offsets;

  template <class Row>
  DOWNSLOPE_INLINE double score(size_t i, const Row& row, size_t k) const {
    const double* const w = state.model + rows.place(k, 0, outputs);
    const size_t stride = rows.place(0, 1, outputs);
    double p = state.model[outputs * rows.x.columns + k] + (offsets ? offsets[i * outputs + k] : 0);
    p += row.total([=](size_t j, double x) DOWNSLOPE_LAMBDA { return x * w[j * stride]; });
    if (!state.centre.means) return p;
    return p - centre_total([=](size_t j, double mean)
                                DOWNSLOPE_LAMBDA { return mean * w[j * stride]; });
  }

  template <class Row>
  DOWNSLOPE_INLINE void add(const Row& row, size_t k, double amount) const {
    const size_t first = rows.place(k, 0, outputs), stride = rows.place(0, 1, outputs);
    double* const w = state.model + first;
    state.model[outputs * rows.x.columns + k] += state.intercept_inverse_l2 * amount;
    const auto move_by = [&](auto change) DOWNSLOPE_LAMBDA {
      row.each_entry(change);
      if (!state.centre.means) return;
      centre_entries([=](size_t j, double mean) DOWNSLOPE_LAMBDA { change(j, -mean); });
    };
    const auto move = [&](auto change) DOWNSLOPE_LAMBDA {
      if (state.workers == 1) return move_by(change);
      move_by([=, crowding = state.crowding](size_t j, double x)
                  DOWNSLOPE_LAMBDA { change(j, crowding[j] * x); });
    };
    if (!state.correlations) {
      const double scaled = amount * state.inverse_l2[0];
      return move([=](size_t j, double x) DOWNSLOPE_LAMBDA { w[j * stride] += scaled * x; });
    }
    move([=, v = state.correlations + first, inverse_l2 = state.inverse_l2, l1 = state.l1](
             size_t j, double x) DOWNSLOPE_LAMBDA {
      w[j * stride] = inverse_l2[j] * soft_threshold(v[j * stride] += amount * x, l1[j]);
    });
  }

 private:
  template <class Body>
  DOWNSLOPE_INLINE void centre_entries(Body body) const {
    const Centre centre = state.centre;
    if constexpr (Rows::kDense) {
      Row<double, void>{centre.means, nullptr, rows.x.columns}.each_entry(body);
    } else {
      for (size_t c = 0; c < centre.count; ++c)
        body(centre.columns[c], centre.means[centre.columns[c]]);
    }
  }

  template <class Term>
  DOWNSLOPE_INLINE double centre_total(Term term) const {
    if constexpr (Rows::kDense) {
      return Row<double, void>{state.centre.means, nullptr, rows.x.columns}.total(term);
    }
    double total = 0;
    centre_entries([&](size_t j, double mean) DOWNSLOPE_LAMBDA { total += term(j, mean); });
    return total;
  }
};

// Calls update(i, row, q) on each row, and keeps those for which it returns true.
template <class Rows, class Update>
DOWNSLOPE_INLINE size_t each_row(Rows rows, const DataTerm& data, const DualState& state,
                                 Subset subset, Update update) {
  size_t kept = 0;
  for (size_t at = 0; at < subset.count; ++at) {
    const auto ahead = [&](size_t distance) DOWNSLOPE_LAMBDA {
      return size_t(subset.rows[min(at + distance, subset.count - 1)]);
    };
    const size_t far = ahead(3 * kLookAhead), i = ahead(0);
    rows.prefetch_start(far);
    __builtin_prefetch(data.y + far);
    __builtin_prefetch(data.weights + far);
    __builtin_prefetch(state.row_norms + far);
    __builtin_prefetch(state.duals + far * data.outputs);
    rows[ahead(Rows::kDense ? 2 : 2 * kLookAhead)].prefetch();
    if constexpr (!Rows::kDense) {
      rows[ahead(2)].each_entry([&](size_t j, double) DOWNSLOPE_LAMBDA {
        __builtin_prefetch(state.model + j * data.outputs);
      });
    }
    const double norm = state.row_norms[i] * (state.correlations ? 1 : state.inverse_l2[0]);
    if (update(i, rows[i], data.weights[i] * (norm + state.intercept_inverse_l2))) {
      subset.rows[at] = subset.rows[kept];
      subset.rows[kept++] = std::int64_t(i);
    }
  }
  return kept;
}

template <class Rows, class Loss>
[[gnu::noinline]] DualProgress ascend_scalar(Rows rows, Loss loss, const DataTerm& data,
                                             const DualState& state, Subset subset) {
  const Primal<Rows> primal{rows, state, 1, data.offsets};
  const double margin = state.margin;
  double gain = 0, shifts = 0;
  const auto update = [&](size_t i, const auto& row, double q) DOWNSLOPE_LAMBDA {
    const auto dual = dual_of(loss, data.y[i]);
    const double p = primal.score(i, row, 0), old = state.duals[i], a = dual.step(p, old, q);
    if (a == old) {
      return !dual.is_stuck(a) || dual.step(p + margin, a, q) != a ||
             dual.step(p - margin, a, q) != a;
    }
    state.duals[i] = a;
    primal.add(row, 0, data.weights[i] * (old - a));
    gain += data.weights[i] * q / 2 * (a - old) * (a - old);
    shifts = max(shifts, q * abs(a - old));
    return true;
  };
  const size_t kept = each_row(rows, data, state, subset, update);
  return {kept, gain, shifts};
}

// The logistic step, for all classes at once. Twice the largest p(1 - p) bounds the Hessian.
template <class Rows>
[[gnu::noinline]] DualProgress ascend_softmax(Rows rows, const DataTerm& data,
                                              const DualState& state, Subset subset) {
  const size_t classes = data.outputs;
  const Primal<Rows> primal{rows, state, classes, data.offsets};
  const auto update = [&](size_t i, const auto& row, double q) DOWNSLOPE_LAMBDA {
    double *const a = state.duals + i * classes, *const slopes = state.scratch;
    for (size_t k = 0; k < classes; ++k) slopes[k] = primal.score(i, row, k);
    const std::int64_t label = std::int64_t(data.y[i]);
    double one = 1, unused;
    softmax_rows(slopes, &label, 1, classes, &one, &unused, slopes);
    const double steepest = largest<double>(classes, [=](size_t k) DOWNSLOPE_LAMBDA {
      return Entropic::steepest(abs(a[k]), abs(slopes[k]));
    });
    for (size_t k = 0; k < classes; ++k) {
      const double change = (slopes[k] - a[k]) / (1 + 2 * q * steepest);
      a[k] += change;
      primal.add(row, k, -data.weights[i] * change);
    }
    return true;
  };
  return {each_row(rows, data, state, subset, update), 0, 0};
}

DualProgress ascend_alone(const DataTerm& data, const DualState& state, Subset subset) {
  return visit_rows(data.x, [&](auto rows) {
    if (data.loss == kSoftmax) return ascend_softmax(rows, data, state, subset);
    DualProgress progress{};
    visit_loss(data, [&](auto loss) {
      if constexpr (HasDualStep<decltype(loss)>)
        progress = ascend_scalar(rows, loss, data, state, subset);
    });
    return progress;
  });
}

// Adds the replicas' moves to the state.
void merge(const DataTerm& data, const DualState& state, size_t room) {
  const size_t columns = data.x.columns, workers = size_t(state.workers);
  double* const shared = state.correlations ? state.correlations : state.model;
  double* const first = state.replicas + (state.correlations ? columns + 1 : 0);
  each_range(columns, state.workers, columns * workers, [&](size_t begin, size_t end) {
    each_block<kSegmentUnit>(begin, end, [&](size_t at, size_t n) {
      double *const moves = first + at, *const to = shared + at;
      each(n, [=](size_t j) DOWNSLOPE_LAMBDA { moves[j] -= to[j]; });
      for (size_t k = 1; k < workers; ++k) {
        each(n, [=](size_t j) DOWNSLOPE_LAMBDA { moves[j] += moves[k * room + j] - to[j]; });
      }
      each(n,
           [=, by = state.crowding + at](size_t j) DOWNSLOPE_LAMBDA { to[j] += moves[j] / by[j]; });
      if (!state.correlations) return;
      each(n, [=, w = state.model + at, inverse_l2 = state.inverse_l2 + at,
               l1 = state.l1 + at](size_t j)
                  DOWNSLOPE_LAMBDA { w[j] = inverse_l2[j] * soft_threshold(to[j], l1[j]); });
    });
  });
  double move = 0;
  for (size_t k = 0; k < workers; ++k)
    move += state.replicas[k * room + columns] - state.model[columns];
  state.model[columns] += move / double(workers);
}

}  // namespace

DualProgress ascend(const DataTerm& data, const DualState& state, Subset subset) {
  const int workers = state.workers;
  if (workers == 1) return ascend_alone(data, state, subset);
  const size_t columns = data.x.columns, room = columns + 1 + (state.correlations ? columns : 0);
  const Buffer<DualProgress> parts(workers);
  in_parallel(workers, workers, subset.count * (data.x.stored / data.x.rows + 1) * 8, [&](int k) {
    DualState own = state;
    own.model = state.replicas + k * room;
    own.intercept_inverse_l2 *= workers;
    copy(state.model, columns + 1, own.model);
    if (state.correlations)
      copy(state.correlations, columns, own.correlations = own.model + columns + 1);
    const size_t first = share_start(subset.count, k, workers);
    parts[k] = ascend_alone(
        data, own, {subset.rows + first, share_start(subset.count, k + 1, workers) - first});
  });
  merge(data, state, room);
  DualProgress all{};
  for (int k = 0; k < workers; ++k) {
    std::int64_t* const own = subset.rows + share_start(subset.count, k, workers);
    for (size_t at = 0; at < parts[k].unsettled; ++at) {
      const std::int64_t row = own[at];
      own[at] = subset.rows[all.unsettled], subset.rows[all.unsettled++] = row;
    }
    all.gain += parts[k].gain, all.largest_shift = max(all.largest_shift, parts[k].largest_shift);
  }
  return all;
}

}  // namespace downslope::DOWNSLOPE_ISA
