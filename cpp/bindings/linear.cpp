// The passes and epochs of the linear models.
#include <pybind11/stl.h>

#include <random>

#include "bindings/matrix.h"
#include "bindings/module.h"
#include "bindings/region.h"

namespace downslope {
namespace {

constexpr std::size_t kOutputsToShareColumns = 3;

double run_pass(const BoundDataTerm& term, PassKind kind, py::handle model, py::handle total,
                py::handle rows, py::handle slopes, py::handle curvatures, double smoothing,
                py::handle multipliers) {
  const DataTerm& data = term.data();
  RowPass pass{.kind = kind,
               .subset = term.x().subset(rows),
               .model = doubles_or_null(model, term.model_size()),
               .total = writable_doubles_or_null(total, term.model_size()),
               .slopes = writable_doubles_or_null(slopes, term.slope_count()),
               .curvatures = writable_doubles_or_null(curvatures, term.slope_count()),
               .smoothing = smoothing,
               .multipliers = doubles_or_null(multipliers, data.x.rows),
               .workers = 1,
               .scratch = nullptr};
  require((pass.model || kind == PassKind::transpose) && (pass.slopes || kind == PassKind::loss));
  require(kind != PassKind::hessian || pass.curvatures || data.loss == kSoftmax);
  require(smoothing == 0 || (pass.multipliers && data.outputs == 1));
  const std::size_t count = pass.subset.count, outputs = data.outputs;
  const int threads = term.x().workers(count, 0, outputs);
  pass.workers = pass.total ? term.x().workers(count, term.model_size(), outputs) : threads;
  // Every worker then reads all the rows, which pays only beside many outputs.
  const bool shares_columns =
      pass.workers < threads && data.x.starts && outputs >= kOutputsToShareColumns;
  const auto factors = uninitialized(shares_columns ? count * outputs : 0);
  if (shares_columns) pass.workers = threads, pass.factors = factors.get();
  const auto scratch =
      uninitialized(term.scratch_size(pass.workers, pass.total && !shares_columns));
  pass.scratch = scratch.get();
  const ReleaseGil release(data.x.stored * data.outputs);
  return linear_kernels().pass(data, pass);
}

double loss_pass(const BoundDataTerm& term, py::handle model, py::handle total, py::handle rows,
                 py::handle slopes, py::handle curvatures, double smoothing,
                 py::handle multipliers) {
  return run_pass(term, PassKind::loss, model, total, rows, slopes, curvatures, smoothing,
                  multipliers);
}

void hessian_pass(const BoundDataTerm& term, py::handle vector, py::handle total, py::handle rows,
                  py::handle slopes, py::handle curvatures) {
  run_pass(term, PassKind::hessian, vector, total, rows, slopes, curvatures, 0, py::none());
}

void multiply(const BoundMatrix& matrix, py::handle model, const py::array& scores) {
  const py::none none;
  require(scores.ndim() == 2);
  run_pass({matrix, std::size_t(scores.shape(1))}, PassKind::scores, model, none, none, scores,
           none, 0, none);
}

void multiply_transposed(const BoundMatrix& matrix, const py::array& factors, py::handle total) {
  const py::none none;
  require(factors.ndim() == 2);
  run_pass({matrix, std::size_t(factors.shape(1))}, PassKind::transpose, none, total, none, factors,
           none, 0, none);
}

double evaluate(const BoundTargets& bound, py::handle scores, py::handle slopes,
                py::handle curvatures, double smoothing, py::handle multipliers) {
  const Targets& targets = bound.targets();
  const double* const centre = doubles_or_null(multipliers, targets.rows);
  require(targets.outputs == 1 && (smoothing == 0 || centre));
  const double* const in = doubles(scores, targets.rows);
  double *const first = writable_doubles(slopes, targets.rows), *const second = writable_doubles(
                                                                    curvatures, targets.rows);
  const ReleaseGil release(targets.rows);
  return linear_kernels().evaluate(targets, in, smoothing, centre, first, second);
}

double conjugates(const BoundTargets& bound, py::handle duals) {
  const Targets& targets = bound.targets();
  require(targets.outputs == 1 || targets.loss == kSoftmax);
  const double* const values = doubles(duals, targets.rows * targets.outputs);
  const ReleaseGil release(targets.rows * targets.outputs);
  return linear_kernels().conjugates(targets, values);
}

py::tuple ascend(const BoundDataTerm& term, py::handle rows, py::handle duals, py::handle model,
                 py::handle correlations, py::handle inverse_l2, py::handle l1,
                 double intercept_inverse_l2, py::handle row_norms, py::handle means,
                 py::handle centred, double margin, py::handle crowding, py::handle replicas) {
  const DataTerm& data = term.data();
  const std::size_t workers = replicas.is_none() ? 1 : py::len(replicas);
  const std::size_t room = term.model_size() + (correlations.is_none() ? 0 : data.x.columns);
  require(workers == 1 || (workers > 1 && data.outputs == 1 && data.rows > 0));
  require(!rows.is_none() && !data.x.by_column && (data.outputs == 1 || data.loss == kSoftmax));
  const Subset subset = term.x().subset(rows);
  const auto scratch = uninitialized(data.outputs);
  const DualState state{
      .duals = writable_doubles(duals, term.slope_count()),
      .model = writable_doubles(model, term.model_size()),
      .correlations = writable_doubles_or_null(correlations, data.outputs * data.x.columns),
      .inverse_l2 = doubles(inverse_l2, correlations.is_none() ? 1 : data.x.columns),
      .l1 = correlations.is_none() ? nullptr : doubles(l1, data.x.columns),
      .intercept_inverse_l2 = intercept_inverse_l2,
      .row_norms = doubles(row_norms, data.x.rows),
      .centre = term.x().centre(means, centred),
      .margin = margin,
      .scratch = scratch.get(),
      .workers = int(workers),
      .crowding = workers > 1 ? doubles(crowding, data.x.columns) : nullptr,
      .replicas = writable_doubles_or_null(replicas, workers * room)};
  DualProgress progress;
  {
    const ReleaseGil release(data.x.stored);
    progress = linear_kernels().ascend(data, state, subset);
  }
  return py::make_tuple(progress.unsettled, progress.gain, progress.largest_shift);
}

// Projects the coefficients after each step: onto a built-in set, or by the caller's function.
struct Projector {
  const Region* region;
  py::handle own;
  double *model, *metric;
  Workspace workspace;

  static void call(void* context, double threshold) {
    auto& self = *static_cast<Projector*>(context);
    if (self.region) {
      project(*self.region, self.model, self.model, self.metric, threshold, self.workspace);
    } else {
      const HoldGil hold;
      call_python(self.own);
    }
  }
};

// `arrays` holds the model, the average, the gradient, the metric and then the rule's state.
double descend(const BoundDataTerm& term, py::handle rows, std::size_t batch_size,
               double population, py::handle rates, py::handle average_weights, const Group& group,
               py::handle clock, double l1, double l2, py::handle factors, py::handle cumulative,
               bool fit_intercept, const std::vector<py::object>& arrays, py::handle units,
               py::handle means, py::handle centred, py::handle set) {
  const DataTerm& data = term.data();
  const std::size_t size = term.model_size(), columns = data.x.columns;
  const int states = step_kernels().rules[group.rule].states;
  require(!rows.is_none() && !data.x.by_column && batch_size > 0 &&
          int(arrays.size()) == 4 + states);

  Minibatches job{};
  job.order = term.x().subset(rows);
  job.batch_size = batch_size;
  job.population = population;
  const std::size_t steps = (job.order.count + batch_size - 1) / batch_size;
  job.rates = doubles(rates, steps);
  job.average_weights = doubles(average_weights, steps);
  job.group = group;
  job.clock = reinterpret_cast<Clock*>(writable_doubles(clock, sizeof(Clock) / sizeof(double)));
  job.l1 = l1;
  job.l2 = l2;
  job.factors = doubles_or_null(factors, columns);
  job.threshold = writable_doubles_or_null(cumulative, 2 * size);
  job.spent = job.threshold ? job.threshold + size : nullptr;
  job.fit_intercept = fit_intercept;
  job.model = writable_doubles(arrays[0], size);
  job.average = writable_doubles(arrays[1], size);
  job.gradient = writable_doubles(arrays[2], size);
  job.metric = writable_doubles(arrays[3], size);
  for (int k = 0; k < kMostStates; ++k) {  // The rule does not touch those that it lacks.
    job.state[k] = k < states ? writable_doubles(arrays[4 + k], size) : job.gradient;
  }
  job.units = doubles(units, columns);
  job.centre = term.x().centre(means, centred);

  Projector projector{nullptr, set, job.model, job.metric, {}};
  if (py::isinstance<BoundRegion>(set)) {
    const auto& bound = set.cast<const BoundRegion&>();
    projector.region = &bound.region();
    require(bound.layout().size() == size - data.outputs && projector.region->is_double);
    job.bounds = projector.region->bounds;
    job.project_thresholds = thresholds_itself(projector.region->kind);
  }
  if (!set.is_none() && !job.bounds.active) job.project = Projector::call;
  job.context = &projector;

  const std::size_t listed = data.x.starts ? columns : 0;
  py::array_t<double> pairs(2 * listed);  // From NumPy, which asks for huge pages.
  const std::unique_ptr<std::int64_t[]> touched(new std::int64_t[listed + 1]);
  job.columns = reinterpret_cast<SparseColumn*>(pairs.mutable_data());
  job.touched = touched.get();
  job.workers = term.x().workers(std::min(batch_size, job.order.count), 8 * columns);
  const auto scratch = uninitialized(data.outputs + term.scratch_size(job.workers, true));
  job.scratch = scratch.get();
  const ReleaseGil release(data.x.stored);
  return linear_kernels().descend(data, job);
}

void feel_penalty(const py::array& w, py::handle metric, py::handle time, double l1, double l2) {
  const std::size_t n = w.size();
  linear_kernels().feel_penalty(n, writable_doubles(w, n), doubles(metric, n), doubles(time, n), l1,
                                l2);
}

// Steele, Lea and Flood's SplitMix (2014). It takes a fifth of the Mersenne twister's time, which
// stored streams still need in order to go on as they would have.
struct SplitMix {
  std::uint64_t state;
  std::uint64_t operator()() {
    std::uint64_t z = state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }
};

// Fisher and Yates's shuffle. Unlike std::shuffle, it gives one order on every platform.
template <class Generator>
void shuffle(py::handle rows, std::uint64_t seed) {
  const std::size_t count = py::len(rows);
  auto* const order = static_cast<std::int64_t*>(writable(rows, Element::int64, count));
  const ReleaseGil release(count);
  Generator random{seed};
  for (std::size_t i = count; i > 1; --i) {
    std::swap(order[i - 1], order[std::size_t(__uint128_t(random()) * i >> 64)]);
  }
}

}  // namespace

void bind_linear(py::module_& module) {
  using namespace py::literals;
  const py::none none;
  py::class_<BoundTargets>(module, "Targets")
      .def(py::init<const std::string&, double, std::size_t, py::array, py::array, py::object>())
      .def("evaluate", &evaluate, "scores"_a, "slopes"_a, "curvatures"_a, "smoothing"_a = 0.0,
           "multipliers"_a = none)
      .def("conjugates", &conjugates);

  py::class_<BoundDataTerm>(module, "DataTerm")
      .def(py::init<py::object, py::object>())
      .def("loss", &loss_pass, "model"_a, "total"_a = none, "rows"_a = none, "slopes"_a = none,
           "curvatures"_a = none, "smoothing"_a = 0.0, "multipliers"_a = none)
      .def("add_hessian_product", &hessian_pass)
      .def("ascend", &ascend)
      .def("descend", &descend);
  module.def("multiply_matrix", &multiply);
  module.def("add_transposed_product", &multiply_transposed);
  module.def("feel_penalty", &feel_penalty);
  module.def("shuffle", &shuffle<std::mt19937_64>);
  module.def("quick_shuffle", &shuffle<SplitMix>);
}

}  // namespace downslope
