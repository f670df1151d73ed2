// The two forms in which coordinate descent is given its quadratic: by columns, or as a matrix.
//
// Each follows the moves of w, and counts its work in rough cycles.
#pragma once

#include "linear/cholesky.h"
#include "linear/tiles.h"

namespace downslope::DOWNSLOPE_ISA {

constexpr double kDenseEntry = 0.25, kSparseEntry = 1.5, kCoordinate = 40;

// Some coordinates, in their order.
struct List {
  const size_t* members;
  size_t n;
  DOWNSLOPE_INLINE size_t operator[](size_t at) const { return members[at]; }
};

// What a sweep has done with one coordinate.
struct Move {
  double change, gain;
};

class OnMatrix {
 public:
  OnMatrix(const MatrixQuadratic& quadratic, size_t count)
      : q_(quadratic), count_(count), image_(count) {}

  double cycles = 0;

  double curvature(size_t j) const { return max(row(j)[j], 0.0); }
  double slope(size_t j) const { return curvature(j) > 0 ? q_.gradient[j] : 0; }

  // The slope, for a step that is counted as work; and that step.
  double visit(size_t j) { return cycles += kCoordinate, slope(j); }
  void move(size_t j, double change) { add_row(j, change, q_.gradient); }

  // step(j, slope, curvature) moves wⱼ. Returns the gain. Only convex steps may run side by side.
  template <bool Convex, class Step>
  [[gnu::noinline]] double sweep(List list, double*, Step step) {
    double gain = 0;
    for (size_t at = 0; at < list.n; ++at) {
      const Move made = step(list[at], slope(list[at]), curvature(list[at]));
      if (made.change != 0) add_row(list[at], made.change, q_.gradient), gain += made.gain;
    }
    cycles += double(list.n) * kCoordinate;
    return gain;
  }

  // Of the quadratic, after these steps. `accept` then takes them.
  double rise(List list, const double* steps) {
    clear(image_.data(), count_);
    for (size_t at = 0; at < list.n; ++at) add_row(list[at], steps[at], image_.data());
    return sum(list.n,
               [&](size_t at) { return steps[at] * (slope(list[at]) + image_[list[at]] / 2); });
  }
  void accept() {
    each(count_,
         [g = q_.gradient, by = image_.data()](size_t j) DOWNSLOPE_LAMBDA { g[j] += by[j]; });
  }

  double cost_of_hessian(List list) const { return double(list.n * list.n) / 2; }

  // Fills the upper triangle, beyond the diagonal.
  void measure_hessian(List list, const Cholesky& hessian) const {
    for (size_t a = 0; a < list.n; ++a) {
      for (size_t b = a + 1; b < list.n; ++b) hessian[a][b] = row(list[a])[list[b]];
    }
  }

 private:
  const double* row(size_t j) const { return q_.hessian + j * q_.stride; }

  DOWNSLOPE_INLINE void add_row(size_t j, double factor, double* to) {
    each(count_, [=, from = row(j)](size_t i) DOWNSLOPE_LAMBDA { to[i] += factor * from[i]; });
    cycles += double(count_) * kDenseEntry;
  }

  const MatrixQuadratic q_;
  const size_t count_;
  Buffer<double> image_;
};

// The intercept is never a coordinate. Each column moves as if its curvature-weighted mean had been
// subtracted, which keeps the intercept at its best and a sparse column sparse.
//
// Threads share the columns of a sweep, and each works on a replica of the residuals, as in Snap ML
// (Ioannou, Dünner and Parnell, 2019). To allow for the moves that it does not see, a replica takes
// the curvature to be several times as large. That factor follows what the last sweep needed
// (Dünner et al., 2018), and a sweep that turns out to raise the objective is undone.
template <class T, class Index>
class OnColumns {
  using Entries = Row<T, Index>;
  static constexpr double kEntry = Entries::kDense ? kDenseEntry : kSparseEntry;
  static constexpr double kGramSpeedUp = 3;  // Of blocked products over single ones.
  static constexpr double kTransposedEntry = 40;
  static constexpr size_t kGramBlock = 10;  // Columns that share a pass over the others.
  // A column whose variance is below this share of its mean square is constant, but for rounding.
  static constexpr double kConstant = 1e-14;
  // A thread's columns must cost this many cycles, and this many for each row of its replica.
  static constexpr double kCyclesOfWorker = 3e4, kCyclesPerReplicaRow = 3;
  static constexpr double kUselessCrowding = 0.8;  // Of the threads. They then gain nothing.

 public:
  OnColumns(const ColumnQuadratic& quadratic, size_t count)
      : q_(quadratic),
        rows_(q_.rows),
        residual_(q_.change),
        means_(count),
        curvatures_(count),
        scores_(rows_),
        undo_(count) {
    const double* const h = q_.curvatures;
    each_row([r = residual_, slopes = q_.slopes](size_t i) DOWNSLOPE_LAMBDA { r[i] = slopes[i]; });
    if (q_.fit_intercept) {
      mass_ = total([=](size_t i) DOWNSLOPE_LAMBDA { return h[i]; });
      residual_sum_ = total([r = residual_](size_t i) DOWNSLOPE_LAMBDA { return r[i]; });
      inverse_mass_ = mass_ > 0 ? 1 / mass_ : 0;
    }
    size_t entries = 0;
    for (size_t j = 0; j < count; ++j) entries += q_.columns[j].n;
    each_range(count, workers_for(entries / 4), entries, [&](size_t j, size_t end) {
      for (; j < end; ++j) {
        const double linear = dot(j, h);
        const double square =
            column(j).total([=](size_t i, double x) DOWNSLOPE_LAMBDA { return h[i] * x * x; });
        means_[j] = linear * inverse_mass_;
        const double variance = square - linear * means_[j];
        curvatures_[j] = variance > kConstant * square ? variance : 0;
      }
    });
  }

  double cycles = 0;

  double curvature(size_t j) const { return curvatures_[j]; }
  double slope(size_t j) const { return slope(j, residual_, residual_sum_); }

  double visit(size_t j) {
    return cycles += 2 * double(q_.columns[j].n) * kEntry + kCoordinate, slope(j);
  }
  void move(size_t j, double change) { residual_sum_ += move(j, change, residual_); }

  template <bool Convex, class Step>
  double sweep(List list, double* w, Step step) {
    const size_t entries = entries_of(list);
    cycles += 2 * double(entries) * kEntry + double(list.n) * kCoordinate;
    if constexpr (Convex) {
      for (int workers = workers_of(entries);
           workers > 1 && crowding_ < kUselessCrowding * workers;) {
        for (size_t at = 0; at < list.n; ++at) undo_[at] = w[list[at]];
        if (const double gain = sweep_together(list, entries, workers, step); !(gain < 0))
          return gain;
        for (size_t at = 0; at < list.n; ++at) w[list[at]] = undo_[at];
      }
    }
    return sweep_alone(list, residual_, residual_sum_, 1, step);
  }

  double rise(List list, const double* steps) {
    scores_of(list, steps, scores_.data());
    const double mean = mean_ =
        sum(list.n, [&](size_t at) { return means_[list[at]] * steps[at]; });
    cycles += double(entries_of(list)) * kEntry + 3 * double(rows_) * kDenseEntry;
    return total(
        [=, u = scores_.data(), r = residual_, h = q_.curvatures](size_t i)
            DOWNSLOPE_LAMBDA { return (u[i] - mean) * (r[i] + h[i] * (u[i] - mean) / 2); });
  }
  void accept() {
    each_row([u = scores_.data(), r = residual_, h = q_.curvatures](size_t i)
                 DOWNSLOPE_LAMBDA { r[i] += h[i] * u[i]; });
    residual_sum_ += mean_ * mass_;
  }

  double cost_of_hessian(List list) const {
    const double entries = double(entries_of(list));
    if constexpr (Entries::kDense) return double(list.n) * entries / 2 * kEntry / kGramSpeedUp;
    return entries * (kTransposedEntry + entries / double(rows_) * kEntry) + double(rows_);
  }

  void measure_hessian(List list, const Cholesky& hessian) const {
    for (size_t a = 0; a < list.n; ++a) {
      for (size_t b = a + 1; b < list.n; ++b)
        hessian[a][b] = -mass_ * means_[list[a]] * means_[list[b]];
    }
    if constexpr (Entries::kDense) {
      add_dense_products(list, hessian);
    } else {
      add_sparse_products(list, hessian);
    }
  }

  // Writes the change in the scores by these steps and the intercept's, and returns the latter.
  double finish(List list, const double* steps) {
    scores_of(list, steps, q_.change);
    const double intercept = -residual_sum_ * inverse_mass_;
    each_row([=, u = q_.change](size_t i) DOWNSLOPE_LAMBDA { u[i] += intercept; });
    return intercept;
  }

 private:
  DOWNSLOPE_INLINE Entries column(size_t j) const {
    const Column& c = q_.columns[j];
    return {static_cast<const T*>(c.values), c.rows, c.n};
  }

  [[gnu::noinline]] void add_dense_products(List list, const Cholesky& hessian) const {
    const Buffer<double> weighted(kGramBlock * rows_);
    for (size_t first = 0; first < list.n; first += kGramBlock) {
      const size_t width = min(kGramBlock, list.n - first), work = (list.n - first) * rows_;
      for (size_t k = 0; k < width; ++k) {
        column(list[first + k])
            .each_entry([to = weighted.data() + k * rows_, h = q_.curvatures](size_t i, double x)
                            DOWNSLOPE_LAMBDA { to[i] = h[i] * x; });
      }
      const auto add_tile = [&](size_t at) {
        const size_t count = min(kTileRows, list.n - at);
        Entries others[kTileRows];
        double products[kTileRows * kGramBlock] = {};
        for (size_t r = 0; r < count; ++r) others[r] = column(list[at + r]);
        add_scores(others, count, weighted.data(), width, products);
        for (size_t a = first; a < first + width; ++a) {
          for (size_t b = max(at, a + 1); b < at + count; ++b)
            hessian[a][b] += products[(b - at) * width + a - first];
        }
      };
      each_range(divide_up(list.n - first, kTileRows), workers_for(work), work,
                 [&](size_t tile, size_t end) {
                   for (; tile < end; ++tile) add_tile(first + tile * kTileRows);
                 });
    }
  }

  // Through a copy by row, so that only entries which share a row meet.
  [[gnu::noinline]] void add_sparse_products(List list, const Cholesky& hessian) const {
    const size_t entries = entries_of(list);
    const Buffer<std::uint32_t> ends(rows_ + 1), members(entries);
    const Buffer<T> values(entries);
    clear(ends.data(), rows_ + 1);
    for (size_t a = 0; a < list.n; ++a)
      column(list[a]).each_entry([&](size_t i, double) DOWNSLOPE_LAMBDA { ++ends[i + 1]; });
    for (size_t i = 0; i < rows_; ++i) ends[i + 1] += ends[i];
    for (size_t a = 0; a < list.n; ++a) {
      column(list[a]).each_entry([&](size_t i, double x) DOWNSLOPE_LAMBDA {
        members[ends[i]] = std::uint32_t(a), values[ends[i]++] = T(x);
      });
    }
    each_range(list.n, workers_for(4 * entries), 4 * entries, [&](size_t a, size_t end) {
      for (; a < end; ++a) {
        column(list[a]).each_entry([&, row = hessian[a]](size_t i, double x) DOWNSLOPE_LAMBDA {
          const double factor = q_.curvatures[i] * x;
          for (size_t e = ends[i]; members[--e] > a;) row[members[e]] += factor * values[e];
        });
      }
    });
  }

  DOWNSLOPE_INLINE double dot(size_t j, const double* by_row) const {
    return column(j).total([=](size_t i, double x) DOWNSLOPE_LAMBDA { return x * by_row[i]; });
  }

  DOWNSLOPE_INLINE double slope(size_t j, const double* residual, double residual_sum) const {
    return curvatures_[j] > 0 ? dot(j, residual) - means_[j] * residual_sum : 0;
  }

  // Returns the change in the sum of the residuals.
  DOWNSLOPE_INLINE double move(size_t j, double change, double* r) const {
    column(j).each_entry([=, h = q_.curvatures](size_t i, double x)
                             DOWNSLOPE_LAMBDA { r[i] += change * x * h[i]; });
    return change * means_[j] * mass_;
  }

  template <class Body>
  void each_row(Body body) const {
    parallel_each(rows_, workers_for(rows_), body);
  }

  template <class Term>
  double total(Term term) const {
    return parallel_total(rows_, workers_for(rows_), [&](size_t begin, size_t end) {
      return sum(end - begin, [=](size_t i) DOWNSLOPE_LAMBDA { return term(begin + i); });
    });
  }

  size_t entries_of(List list) const {
    if constexpr (Entries::kDense) return list.n * rows_;
    size_t entries = 0;
    for (size_t at = 0; at < list.n; ++at) entries += q_.columns[list[at]].n;
    return entries;
  }

  int workers_of(size_t entries) const {
    const double most =
        double(entries) * kEntry / max(kCyclesOfWorker, kCyclesPerReplicaRow * double(rows_));
    return most < 2 ? 1 : int(min<double>(most, thread_count()));
  }

  // Calls body(worker, first, part, replica) on parts of the list with equal shares of its entries.
  template <class Body>
  void each_part(List list, size_t entries, int workers, Body body) {
    if (workers > replica_count_) replicas_.resize((replica_count_ = workers) * rows_);
    const Buffer<size_t> cuts(workers + 1);
    size_t at = 0, before = 0;
    for (int k = 0; k < workers; ++k) {
      while (at < list.n && before < share_start(entries, k, workers))
        before += q_.columns[list[at++]].n;
      cuts[k] = at;
    }
    cuts[workers] = list.n;
    in_parallel(workers, workers, entries, [&](int k) {
      body(k, cuts[k], List{list.members + cuts[k], cuts[k + 1] - cuts[k]},
           replicas_.data() + k * rows_);
    });
  }

  template <class Step>
  [[gnu::noinline]] double sweep_alone(List list, double* r, double& r_sum, double crowding,
                                       Step step) const {
    double gain = 0, own_sum = r_sum;
    for (size_t at = 0; at < list.n; ++at) {
      const size_t j = list[at];
      const Move made = step(j, slope(j, r, own_sum), crowding * curvatures_[j]);
      if (made.change != 0) own_sum += move(j, crowding * made.change, r), gain += made.gain;
    }
    r_sum = own_sum;
    return gain;
  }

  // Returns the gain, or -1 if the moves must be undone.
  template <class Step>
  double sweep_together(List list, size_t entries, int workers, Step step) {
    struct Part {
      double gain, sum, squares;
    };
    const Buffer<Part> parts(workers);
    const double crowding = crowding_, *const h = q_.curvatures;
    // Of a change in the scores, from that in the residuals.
    const auto square = [=](size_t i, double change)
                            DOWNSLOPE_LAMBDA { return h[i] > 0 ? change * change / h[i] : 0; };
    each_part(list, entries, workers, [&](int k, size_t, List part, double* r) {
      double r_sum = residual_sum_;
      copy(residual_, rows_, r);
      const double gain = sweep_alone(part, r, r_sum, crowding, step);
      each(rows_, [=, old = residual_, share = 1 / crowding](size_t i)
                      DOWNSLOPE_LAMBDA { r[i] = (r[i] - old[i]) * share; });
      const double moved = (r_sum - residual_sum_) / crowding;
      parts[k] = {gain, moved, sum(rows_, [=](size_t i) DOWNSLOPE_LAMBDA {
                                 return square(i, r[i]);
                               }) - moved * moved * inverse_mass_};
    });
    Part all{};
    for (int k = 0; k < workers; ++k)
      all.gain += parts[k].gain, all.sum += parts[k].sum, all.squares += parts[k].squares;
    double* const change = replicas_.data();
    add_copies(change, change + rows_, rows_, workers - 1);
    const double squares = total([=](size_t i) DOWNSLOPE_LAMBDA { return square(i, change[i]); }) -
                           all.sum * all.sum * inverse_mass_;
    if (squares - crowding * all.squares > all.gain) {
      crowding_ = max(1.5 * crowding, squares / all.squares);
      return -1;
    }
    each_row([=, r = residual_](size_t i) DOWNSLOPE_LAMBDA { r[i] += change[i]; });
    residual_sum_ += all.sum;
    return all.gain * crowding;
  }

  // u = Σ stepₐ · column(listₐ).
  [[gnu::noinline]] void scores_of(List list, const double* steps, double* u) {
    const auto add = [&](List part, const double* own, double* to) {
      clear(to, rows_);
      for (size_t at = 0; at < part.n; ++at) {
        if (own[at] == 0) continue;
        column(part[at]).each_entry([=, factor = own[at]](size_t i, double x)
                                        DOWNSLOPE_LAMBDA { to[i] += factor * x; });
      }
    };
    const size_t entries = entries_of(list);
    const int workers = workers_of(entries);
    if (workers == 1) return add(list, steps, u);
    each_part(list, entries, workers, [&](int k, size_t first, List part, double* replica) {
      add(part, steps + first, k ? replica : u);
    });
    add_copies(u, replicas_.data() + rows_, rows_, workers - 1);
  }

  const ColumnQuadratic q_;
  const size_t rows_;
  double* residual_;  // slopes + curvatures · (the change in the scores by w alone).
  Buffer<double> means_, curvatures_, scores_, undo_, replicas_;
  int replica_count_ = 0;
  double mass_ = 0, inverse_mass_ = 0, residual_sum_ = 0;  // All are 0 without an intercept.
  double mean_ = 0, crowding_ = 1;
};

}  // namespace downslope::DOWNSLOPE_ISA
