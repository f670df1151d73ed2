// The passes and epochs of the linear models.
#include <pybind11/native_enum.h>
#include <pybind11/stl.h>

#include <memory>
#include <random>

#include "bindings/matrix.h"
#include "bindings/module.h"
#include "bindings/region.h"

namespace downslope {
namespace {

std::unique_ptr<double[]> uninitialized(std::size_t size) {
  return std::unique_ptr<double[]>(new double[size]);
}

void require(bool condition) {
  if (!condition) throw py::value_error("a kernel was given arguments that do not go together");
}

double run_pass(const BoundDataTerm& term, Link link, py::handle model, py::handle total,
                py::handle rows, py::handle slopes, py::handle curvatures, double smoothing,
                py::handle anchors, bool serial) {
  const DataTerm& data = term.data();
  RowPass pass{.link = link,
               .subset = term.x().subset(rows),
               .model = doubles_or_null(model, term.model_size()),
               .total = writable_doubles_or_null(total, term.model_size()),
               .slopes = writable_doubles_or_null(slopes, term.slope_count()),
               .curvatures = writable_doubles_or_null(curvatures, data.x.rows),
               .smoothing = smoothing,
               .anchors = doubles_or_null(anchors, data.x.rows),
               .workers = 1,
               .scratch = nullptr};
  require((pass.model || link == Link::transpose) && (pass.slopes || link == Link::loss));
  require(link != Link::predict || !pass.total);
  require(link != Link::hessian || pass.curvatures || data.loss == kSoftmax);
  require(smoothing == 0 || (pass.anchors && data.outputs == 1));
  if (!serial) pass.workers = term.x().workers(pass.subset.count, pass.total ? data.x.columns : 0);
  const auto scratch = uninitialized(term.scratch_size(pass.workers, pass.total));
  pass.scratch = scratch.get();
  const ReleaseGil release(data.x.stored);
  return linear_kernels().pass(data, pass);
}

double conjugates(const BoundDataTerm& term, py::handle duals) {
  require(term.data().outputs == 1 || term.data().loss == kSoftmax);
  const double* const values = doubles(duals, term.slope_count());
  const ReleaseGil release(term.slope_count());
  return linear_kernels().conjugates(term.data(), values);
}

py::tuple ascend(const BoundDataTerm& term, py::handle rows, py::handle duals, py::handle model,
                 py::handle pull, py::handle mobility, double intercept_mobility, double l1,
                 py::handle row_norms, py::handle means, py::handle centred, double margin) {
  const DataTerm& data = term.data();
  require(!rows.is_none() && (data.outputs == 1 || data.loss == kSoftmax));
  const Subset subset = term.x().subset(rows);
  const auto scratch = uninitialized(data.outputs);
  const DualState state{.duals = writable_doubles(duals, term.slope_count()),
                        .model = writable_doubles(model, term.model_size()),
                        .pull = writable_doubles_or_null(pull, data.outputs * data.x.columns),
                        .mobility = doubles(mobility, pull.is_none() ? 1 : data.x.columns),
                        .intercept_mobility = intercept_mobility,
                        .l1 = l1,
                        .row_norms = doubles(row_norms, data.x.rows),
                        .centre = term.x().centre(means, centred),
                        .margin = margin,
                        .scratch = scratch.get()};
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
      const py::gil_scoped_acquire acquire;
      self.own();
    }
  }
};

// `arrays` holds the model, the average, the gradient, the metric and then the rule's state.
void descend(const BoundDataTerm& term, py::handle rows, std::size_t batch_size, double population,
             py::handle rates, py::handle average_weights, const Group& group, py::handle clock,
             double l1, double l2, bool fit_intercept, const std::vector<py::object>& arrays,
             py::handle units, py::handle means, py::handle centred, py::handle set) {
  const DataTerm& data = term.data();
  const std::size_t size = term.model_size(), columns = data.x.columns;
  const int states = step_kernels().rules[group.rule].states;
  require(!rows.is_none() && batch_size > 0 && int(arrays.size()) == 4 + states);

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
  linear_kernels().descend(data, job);
}

// Fisher and Yates's shuffle. Unlike std::shuffle, it gives one order on every platform.
void shuffle(py::handle rows, std::uint64_t seed) {
  const std::size_t count = py::len(rows);
  auto* const order = static_cast<std::int64_t*>(writable(rows, Element::int64, count));
  const ReleaseGil release(count);
  std::mt19937_64 random(seed);
  for (std::size_t i = count; i > 1; --i) {
    std::swap(order[i - 1], order[std::size_t(__uint128_t(random()) * i >> 64)]);
  }
}

}  // namespace

void bind_linear(py::module_& module) {
  using namespace py::literals;
  py::native_enum<Link>(module, "Link", "enum.Enum")
      .value("predict", Link::predict)
      .value("loss", Link::loss)
      .value("hessian", Link::hessian)
      .value("transpose", Link::transpose)
      .finalize();

  const py::none none;
  py::class_<BoundDataTerm>(module, "DataTerm")
      .def(py::init<py::object, const std::string&, double, std::size_t, py::array, py::array>())
      .def("run", &run_pass, "link"_a, "model"_a = none, "total"_a = none, "rows"_a = none,
           "slopes"_a = none, "curvatures"_a = none, "smoothing"_a = 0.0, "anchors"_a = none,
           "serial"_a = false)
      .def("conjugates", &conjugates)
      .def("ascend", &ascend)
      .def("descend", &descend);
  module.def("shuffle", &shuffle);
}

}  // namespace downslope
