// Minibatch training with any rule, at a cost that follows the entries in the batch.
//
// The rule sees the gradient of the loss alone. The penalty then acts as the flow
// w' = -metric·(l2·w + l1·sign w), solved exactly over the step's gain as its time. Flows join up,
// so a column that no row touches can wait and catch up in one go; no rate is too large for them,
// and no common scale can underflow. The rule's own state waits too, as it does with ds.Rows.
//
// A noisy step would push a coefficient off zero however strong the L1 penalty is on average. So
// the penalty that a coefficient does not need builds up over the epoch, and is spent against later
// steps (Tsuruoka, Tsujii and Ananiadou, 2009).
#include "kernels/elementary.h"
#include "kernels/rules.h"
#include "kernels/stages.h"
#include "linear/rows.h"
#include "linear/solvers.h"
#include "runtime/float_mode.h"

namespace downslope::DOWNSLOPE_ISA {
namespace {

// (1 - e⁻ˣ) / x, for x ≥ 0: the share of a push that survives a decay of e⁻ˣ.
DOWNSLOPE_INLINE double surviving(double x) { return exprel(-x, exp_finite(-x)); }

// Coefficients side by side, which are pushed by -step while they feel the penalty for `time`.
struct Flow {
  double* w;
  const double *step, *metric, *time;
  double *threshold, *spent;  // Or null.

  [[gnu::noinline]] void run(size_t n, double l1, double l2) const {
    const auto with = [&, f = *this]<bool BuildsUp>() DOWNSLOPE_LAMBDA {
      each(n, [=](size_t i) DOWNSLOPE_LAMBDA {
        const double reach = f.metric[i] * f.time[i], decay = reach * l2, share = surviving(decay);
        const double before = BuildsUp ? f.w[i] + f.spent[i] : f.w[i];
        const double free = before - share * (decay * before + f.step[i]);
        const double earlier = BuildsUp ? f.threshold[i] : 0;
        const double limit = earlier + share * (reach * l1 - decay * earlier);
        f.w[i] = soft_threshold(free, limit);
        if constexpr (BuildsUp) f.threshold[i] = limit, f.spent[i] = clamp(free, -limit, limit);
      });
    };
    threshold ? with.template operator()<true>() : with.template operator()<false>();
  }
};

// Some coefficients of a sparse model. They are copied side by side, so that arithmetic vectorizes.
struct Scattered {
  size_t n, columns[kBlock], places[kBlock];

  DOWNSLOPE_INLINE void read(const double* by_place, double* out) const {
    for (size_t i = 0; i < n; ++i) out[i] = by_place[places[i]];
  }
  DOWNSLOPE_INLINE void write(const double* values, double* by_place) const {
    for (size_t i = 0; i < n; ++i) by_place[places[i]] = values[i];
  }
};

class Trainer {
 public:
  Trainer(const DataTerm& data, const Minibatches& job)
      : data_(data),
        job_(job),
        outputs_(data.outputs),
        columns_(data.x.columns),
        intercepts_(job.model + outputs_ * columns_),
        l1_(job.project_thresholds ? 0 : job.l1),
        lazy_(data.x.starts && !job.project),
        adaptive_(BasicRules<double>::kInfo[job.group.rule].adaptive) {}

  double run() {
    for (size_t j = 0; data_.x.starts && j < columns_; ++j) job_.columns[j] = {job_.units[j], 0};
    for (size_t at = 0, step = 0; at < job_.order.count; at += job_.batch_size, ++step) {
      const Subset batch{job_.order.rows + at, min(job_.batch_size, job_.order.count - at)};
      if (lazy_) {
        touched_ = visit_rows(data_.x, [&](auto rows) { return list_columns(rows, batch); });
        catch_up(job_.touched, touched_);
      }
      measure_gradient(batch);
      Group group = job_.group;
      group.lr = job_.rates[step];
      BasicRules<double>::visit(group.rule, group, *job_.clock,
                                [&](const auto& rule) { apply(rule); });
      if (job_.average_weights[step] > 0) average(job_.average_weights[step]);
    }
    catch_up_all();
    return elapsed_;
  }

 private:
  size_t place(size_t k, size_t j) const {
    return data_.x.starts ? j * outputs_ + k : k * columns_ + j;
  }

  // Calls body(block) on the coefficients of the listed columns, or of the first `count` if null.
  template <class Body>
  DOWNSLOPE_INLINE void each_scattered(const std::int64_t* listed, size_t count, Body body) const {
    Scattered block;
    for (size_t t = 0, k = 0; t < count;) {
      size_t n = 0;
      for (; n < kBlock && t < count; ++n) {
        block.columns[n] = listed ? size_t(listed[t]) : t;
        block.places[n] = block.columns[n] * outputs_ + k;
        if (++k == outputs_) k = 0, ++t;
      }
      block.n = n;
      body(block);
    }
  }

  // Moves a block by its steps, and lets it feel the penalty. `time` is overwritten.
  [[gnu::noinline]] void flow(const Scattered& block, const double* step, const double* metric,
                              double* time) const {
    double w[kBlock], threshold[kBlock], spent[kBlock];
    block.read(job_.model, w);
    for (size_t i = 0; job_.factors && i < block.n; ++i) time[i] *= job_.factors[block.columns[i]];
    if (job_.threshold) block.read(job_.threshold, threshold), block.read(job_.spent, spent);
    Flow{w, step, metric, time, job_.threshold ? threshold : nullptr, spent}.run(block.n, l1_,
                                                                                 job_.l2);
    if (job_.threshold) block.write(threshold, job_.threshold), block.write(spent, job_.spent);
    block.write(w, job_.model);
    for (size_t i = 0; job_.bounds.active && i < block.n; ++i) {
      job_.model[block.places[i]] = Box<double>(job_.bounds)(block.places[i], w[i]);
    }
  }

  [[gnu::noinline]] void catch_up(const std::int64_t* listed, size_t count) {
    const double now = now_, no_steps[kBlock] = {};
    each_scattered(listed, count, [&](const Scattered& block) DOWNSLOPE_LAMBDA {
      double metric[kBlock], time[kBlock];
      for (size_t i = 0; i < block.n; ++i) {
        const auto [unit, stamp] = job_.columns[block.columns[i]];
        time[i] = now - abs(stamp);
        metric[i] = adaptive_ ? job_.metric[block.places[i]] : unit * unit;
      }
      flow(block, no_steps, metric, time);
    });
  }

  // Time starts afresh, which keeps its differences exact.
  void catch_up_all() {
    if (!lazy_ || now_ == 0) return;
    catch_up(nullptr, columns_);
    for (size_t j = 0; j < columns_; ++j) job_.columns[j].stamp = 0;
    now_ = 0;
  }

  // Lists the batch's columns, and returns their number. A stamp's sign bit marks one as listed.
  template <class Rows>
  [[gnu::noinline]] size_t list_columns(Rows rows, Subset batch) const {
    const Minibatches job = job_;
    size_t count = 0;
    const auto list = [&](size_t j, double) DOWNSLOPE_LAMBDA {
      __builtin_prefetch(job.model + j * outputs_);
      __builtin_prefetch(job.gradient + j * outputs_);
      job.touched[count] = std::int64_t(j);
      double& stamp = job.columns[j].stamp;
      count += 1 - (to_bits(stamp) >> 63);
      stamp = -abs(stamp);
    };
    if constexpr (!Rows::kDense) {
      for (size_t r = 0; r < batch.count; ++r) rows[batch.rows[r]].prefetch();
      for (size_t r = 0; r < batch.count; ++r) {
        rows[batch.rows[r]].each_entry(
            [&](size_t j, double) DOWNSLOPE_LAMBDA { __builtin_prefetch(job.columns + j); });
      }
      for (size_t r = 0; r < batch.count; ++r) rows[batch.rows[r]].each_entry(list);
    }
    for (size_t c = 0; c < job.centre.count; ++c) list(job.centre.columns[c], 0);
    return count;
  }

  // The intercepts are those of the centred features, except during the pass.
  void measure_gradient(Subset batch) {
    const Centre centre = job_.centre;
    const auto each_centred = [&](auto body) {
      for (size_t k = 0; k < outputs_; ++k) {
        for (size_t c = 0; c < centre.count; ++c) {
          body(k, place(k, centre.columns[c]), centre.means[centre.columns[c]]);
        }
      }
    };
    double* const kept = job_.scratch;
    copy(intercepts_, outputs_, kept);
    each_centred([&](size_t k, size_t i, double mean) { intercepts_[k] -= mean * job_.model[i]; });
    RowPass pass{};
    pass.kind = PassKind::loss;
    pass.subset = batch;
    pass.model = job_.model;
    pass.total = job_.gradient;
    pass.workers = job_.workers;
    pass.scratch = job_.scratch + outputs_;
    row_pass(data_, pass);
    copy(kept, outputs_, intercepts_);
    const double* const sums = job_.gradient + outputs_ * columns_;
    each_centred([&](size_t k, size_t i, double mean) { job_.gradient[i] -= mean * sums[k]; });
    batch_scale_ = job_.population / double(batch.count);
  }

  // The rule's steps for n coefficients that lie side by side. The gradient is cleared.
  template <class Rule>
  [[gnu::noinline]] void take_steps(const Rule rule, size_t n, const double* units,
                                    double* gradient, double* step, double* metric,
                                    double* const (&state)[kMostStates]) const {
    each(n, [=, scale = batch_scale_](size_t i) DOWNSLOPE_LAMBDA {
      const double unit = units[i];
      const auto move = rule(scale * unit * gradient[i], state[0][i], state[1][i], state[2][i]);
      gradient[i] = 0, step[i] = unit * move.step, metric[i] = unit * unit / move.denominator;
    });
  }

  template <class Rule>
  void update_sparse(const Rule& rule) {
    const std::int64_t* const listed = lazy_ ? job_.touched : nullptr;
    each_scattered(listed, lazy_ ? touched_ : columns_, [&](const Scattered& block) {
      double units[kBlock], gradient[kBlock], step[kBlock], time[kBlock], metric[kBlock],
          state[kMostStates][kBlock];
      for (size_t i = 0; i < block.n; ++i) {
        SparseColumn& column = job_.columns[block.columns[i]];
        const size_t at = block.places[i];
        units[i] = column.unit, gradient[i] = job_.gradient[at], time[i] = rule.gain;
        job_.gradient[at] = 0, column.stamp = now_;
      }
      for (int k = 0; k < Rule::kInfo.states; ++k) block.read(job_.state[k], state[k]);
      take_steps(rule, block.n, units, gradient, step, metric, {state[0], state[1], state[2]});
      for (int k = 0; k < Rule::kInfo.states; ++k) block.write(state[k], job_.state[k]);
      if (adaptive_ || !lazy_) block.write(metric, job_.metric);
      flow(block, step, metric, time);
    });
  }

  template <class Rule>
  void update_dense(const Rule& rule) {
    const Minibatches& job = job_;
    double step[kBlock], time[kBlock];
    for (size_t k = 0; k < outputs_; ++k) {
      for (size_t j = 0; j < columns_; j += kBlock) {
        const size_t n = min(kBlock, columns_ - j), at = k * columns_ + j;
        take_steps(rule, n, job.units + j, job.gradient + at, step, job.metric + at,
                   {job.state[0] + at, job.state[1] + at, job.state[2] + at});
        for (size_t i = 0; i < n; ++i) time[i] = rule.gain;
        for (size_t i = 0; job.factors && i < n; ++i) time[i] *= job.factors[j + i];
        Flow flow{job.model + at, step, job.metric + at, time, nullptr, nullptr};
        if (job.threshold) flow.threshold = job.threshold + at, flow.spent = job.spent + at;
        flow.run(n, l1_, job.l2);
      }
    }
    if (job.bounds.active) confine(job.bounds, 0, outputs_ * columns_, job.model, job.model);
  }

  template <class Rule>
  void apply(const Rule& rule) {
    const Minibatches& job = job_;
    const size_t size = outputs_ * columns_;
    const double time = rule.gain;
    now_ += time, elapsed_ += time;
    data_.x.starts ? update_sparse(rule) : update_dense(rule);
    for (size_t i = size; i < size + outputs_; ++i) {
      const double g = batch_scale_ * job.gradient[i];
      job.gradient[i] = 0;
      const double step = rule(g, job.state[0][i], job.state[1][i], job.state[2][i]).step;
      if (job.fit_intercept) job.model[i] -= step;
    }
    *job.clock = {job.clock->steps + 1, rule.carry, {}};

    if (!job.project) return;
    each(size, [=](size_t i) DOWNSLOPE_LAMBDA {  // The metric in which the step was taken.
      job.metric[i] = max(job.metric[i] * surviving(job.metric[i] * job.l2 * time), 1e-150);
    });
    job.project(job.context, job.project_thresholds ? time * job.l1 : 0);
  }

  void average(double weight) {
    catch_up_all();
    each(outputs_ * (columns_ + 1), [=, mean = job_.average, w = job_.model](size_t i)
                                        DOWNSLOPE_LAMBDA { mean[i] += weight * (w[i] - mean[i]); });
  }

  const DataTerm& data_;
  const Minibatches job_;
  size_t outputs_, columns_;
  double* intercepts_;
  double l1_;
  bool lazy_, adaptive_;
  size_t touched_ = 0;
  double now_ = 0, elapsed_ = 0, batch_scale_ = 1;
};

}  // namespace

void feel_penalty(size_t n, double* w, const double* metric, const double* time, double l1,
                  double l2) {
  const FlushSubnormals flush;
  const double no_steps[kBlock] = {};
  each_block<kBlock>(0, n, [&](size_t at, size_t count) {
    Flow{w + at, no_steps, metric + at, time + at, nullptr, nullptr}.run(count, l1, l2);
  });
}

double descend(const DataTerm& data, const Minibatches& batches) {
  const FlushSubnormals flush;
  return Trainer(data, batches).run();
}

}  // namespace downslope::DOWNSLOPE_ISA
