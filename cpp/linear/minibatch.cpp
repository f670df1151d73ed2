// Minibatch training with any rule, at a cost that follows the entries in the batch.
//
// The rule sees the gradient of the loss alone. The penalty then acts as the flow
// w' = -metric·(l2·w + l1·sign w), solved exactly over the step's gain as its time. Flows join up,
// so a column that no row touches can wait and catch up in one go; no rate is too large for them,
// and no common scale can underflow. The rule's own state waits too, as it does with ds.Rows.
#include "kernels/elementary.h"
#include "kernels/rules.h"
#include "kernels/stages.h"
#include "linear/rows.h"
#include "linear/solvers.h"
#include "runtime/float_mode.h"

namespace downslope::DOWNSLOPE_ISA {
namespace {

// (1 - e⁻ˣ) / x, for x ≥ 0: the share of a push that survives a decay of e⁻ˣ.
DOWNSLOPE_INLINE double surviving(double x) {
  return x < 0x1p-6 ? exp_series<2, 8>(-x) : (1 - exp_nonpositive(-x)) / x;
}

class Trainer {
 public:
  Trainer(const DataTerm& data, const Minibatches& job)
      : data_(data),
        job_(job),
        outputs_(data.outputs),
        columns_(data.x.columns),
        intercepts_(job.model + outputs_ * columns_),
        lazy_(data.x.starts && !job.project) {}

  void run() {
    for (size_t at = 0, step = 0; at < job_.order.count; at += job_.batch_size, ++step) {
      const Subset batch{job_.order.rows + at, min(job_.batch_size, job_.order.count - at)};
      if (lazy_) visit_rows(data_.x, [&](auto rows) { return touch(rows, batch); });
      measure_gradient(batch);
      Group group = job_.group;
      group.lr = job_.rates[step];
      AllRules<double>::visit(group, *job_.clock, [&](const auto& rule) { apply(rule); });
      if (job_.average_weights[step] > 0) average(job_.average_weights[step]);
    }
    catch_up_all();
  }

 private:
  size_t place(size_t k, size_t j) const {
    return data_.x.starts ? j * outputs_ + k : k * columns_ + j;
  }

  // The weight after it has been pushed by -step, and has felt the penalty for `time`.
  DOWNSLOPE_INLINE double flow(double w, double step, double metric, double time, double l1) const {
    const double decay = metric * job_.l2 * time, share = surviving(decay);
    return soft_threshold(w - share * (decay * w + step), share * metric * time * l1);
  }

  template <class Count>
  DOWNSLOPE_INLINE void keep_in_bounds(size_t at, Count n) const {
    if (job_.bounds.active) confine(job_.bounds, at, n, job_.model + at, job_.model + at);
  }

  DOWNSLOPE_INLINE void catch_up(size_t j) {
    const double time = now_ - job_.stamps[j];
    for (size_t i = j * outputs_; time > 0 && i < (j + 1) * outputs_; ++i) {
      if (job_.model[i] == 0) continue;
      job_.model[i] = flow(job_.model[i], 0, job_.metric[i], time, job_.l1);
      keep_in_bounds(i, Fixed<1>{});
    }
  }

  // Time starts afresh, which keeps its differences exact.
  void catch_up_all() {
    for (size_t j = 0; lazy_ && j < columns_; ++j) catch_up(j), job_.stamps[j] = 0;
    now_ = 0;
  }

  // Lists the batch's columns, and brings them up to date. A stamp of -1 marks one as listed.
  template <class Rows>
  [[gnu::noinline]] int touch(Rows rows, Subset batch) {
    touched_ = 0;
    const auto list = [&](size_t j) DOWNSLOPE_LAMBDA {
      if (job_.stamps[j] < 0) return;
      catch_up(j);
      job_.stamps[j] = -1;
      job_.touched[touched_++] = std::int64_t(j);
    };
    if constexpr (!Rows::kDense) {
      for (size_t r = 0; r < batch.count; ++r) rows[batch.rows[r]].prefetch();
      for (size_t r = 0; r < batch.count; ++r) {
        rows[batch.rows[min(r + 1, batch.count - 1)]].each_entry([&](size_t j, double) {
          __builtin_prefetch(job_.stamps + j);
          __builtin_prefetch(job_.units + j);
          __builtin_prefetch(job_.model + j * outputs_);
          __builtin_prefetch(job_.metric + j * outputs_);
          __builtin_prefetch(job_.gradient + j * outputs_);
        });
        rows[batch.rows[r]].each_entry([&](size_t j, double) DOWNSLOPE_LAMBDA { list(j); });
      }
    }
    for (size_t c = 0; c < job_.centre.count; ++c) list(job_.centre.columns[c]);
    return 0;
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
    pass.link = Link::loss;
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

  template <class Rule>
  [[gnu::noinline]] void apply(const Rule rule) {
    const Minibatches job = job_;
    const double scale = batch_scale_, time = rule.gain, l1 = job.project_thresholds ? 0 : job.l1;
    const auto move = [=](size_t i, double unit) DOWNSLOPE_LAMBDA {
      const double g = scale * unit * job.gradient[i];
      job.gradient[i] = 0;
      return rule(g, job.state[0][i], job.state[1][i], job.state[2][i]);
    };
    const auto update = [=, self = *this](size_t i, double unit) DOWNSLOPE_LAMBDA {
      const Move<double> step = move(i, unit);
      const double metric = unit * unit * step.metric;
      job.model[i] = self.flow(job.model[i], unit * step.step, metric, time, l1);
      job.metric[i] = metric;
    };

    const size_t size = outputs_ * columns_;
    now_ += time;
    if (data_.x.starts) {
      for (size_t t = 0; t < (lazy_ ? touched_ : columns_); ++t) {
        const size_t j = lazy_ ? size_t(job.touched[t]) : t;
        for (size_t i = j * outputs_; i < (j + 1) * outputs_; ++i) {
          update(i, job.units[j]);
          keep_in_bounds(i, Fixed<1>{});
        }
        if (lazy_) job.stamps[j] = now_;
      }
    } else {
      for (size_t first = 0; first < size; first += columns_) {
        each(columns_, [=](size_t j) DOWNSLOPE_LAMBDA { update(first + j, job.units[j]); });
      }
      keep_in_bounds(0, size);
    }
    for (size_t i = size; i < size + outputs_; ++i) {
      const double step = move(i, 1).step;
      if (job.fit_intercept) job.model[i] -= step;
    }
    *job.clock = {job.clock->steps + 1, rule.carry};

    if (!job.project) return;
    each(size, [=](size_t i) DOWNSLOPE_LAMBDA {  // The metric in which the step was taken.
      job.metric[i] = max(job.metric[i] * surviving(job.metric[i] * job.l2 * time), 1e-150);
    });
    job.project(job.context, time * (job.l1 - l1));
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
  bool lazy_;
  size_t touched_ = 0;
  double now_ = 0, batch_scale_ = 1;
};

}  // namespace

void descend(const DataTerm& data, const Minibatches& batches) {
  const FlushSubnormals flush;
  Trainer(data, batches).run();
}

}  // namespace downslope::DOWNSLOPE_ISA
