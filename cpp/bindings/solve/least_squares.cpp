// Levenberg-Marquardt: its steps for the driver, and whole fits of curves.
#include <pybind11/stl.h>

#include <atomic>
#include <memory>

#include "bindings/module.h"
#include "bindings/solve/vectors.h"
#include "runtime/threads.h"
#include "solve/curve_fit.h"

namespace downslope {
namespace {

using solve::CurveFit;
using solve::FitStatus;
using solve::Marquardt;

class BoundMarquardt {
 public:
  BoundMarquardt(std::size_t n, py::handle lower, py::handle upper, py::handle scales,
                 double first_share)
      : n_(n), steps_(bounds_of(n, lower, upper), doubles_or_null(scales, n), first_share) {}

  // `rows` holds the derivatives for one variable after another.
  bool linearize(py::handle x, double cost, const py::array& residuals, py::object rows,
                 py::object slopes, py::object roots, double accuracy) {
    const InUse guard(is_in_use_);
    const std::size_t m = residuals.size();
    if (slopes.is_none() != roots.is_none()) throw py::value_error("give slopes with their roots");
    const solve::Linearization at{m,
                                  doubles(residuals, m),
                                  doubles(rows, n_ * m),
                                  doubles_or_null(slopes, m),
                                  doubles_or_null(roots, m),
                                  accuracy};
    const double* const point = doubles(x, n_);
    held_ = py::make_tuple(residuals, rows, slopes, roots), m_ = 0;
    const ReleaseGil release(m * n_ * n_);
    if (steps_.linearize(point, cost, at)) m_ = m;
    return m_ > 0;
  }

  // What the Gauss-Newton step would gain, that step, and the residuals' largest cosine.
  py::tuple outlook() {
    const InUse guard(ready());
    const auto step = tabulate(n_, [&](std::size_t j) { return steps_.newton_step(j); });
    return py::make_tuple(steps_.reducible(), step, steps_.cosine());
  }

  bool is_rank_deficient() {
    const InUse guard(ready());
    return steps_.is_rank_deficient();
  }

  // `evaluate` makes a point from an x. Returns the one that was accepted, or None.
  py::object step(py::handle evaluate, double least_gain) {
    using enum Marquardt::Outcome;
    const InUse guard(ready());
    py::object point = py::none(), earlier;
    Marquardt::Outcome outcome = steps_.propose(least_gain);
    while (outcome == trying) {
      earlier = std::exchange(point, call_python(evaluate, to_numpy(steps_.trial())));
      const py::object residuals = point.attr("residuals");
      const double cost = point.attr("value").cast<double>(), *const values =
                                                                  doubles(residuals, m_);
      const ReleaseGil release(n_ * (m_ + n_ * n_));
      outcome = steps_.judge(cost, values);
    }
    return outcome == failed ? py::none() : outcome == accepted ? point : earlier;
  }

  void restart() {
    const InUse guard(ready());
    steps_.restart();
  }
  void shorten() {
    const InUse guard(ready());
    steps_.shorten();
  }

 private:
  bool& ready() {
    if (!m_) throw py::value_error("there is no finite linearization");
    return is_in_use_;
  }

  std::size_t n_, m_ = 0;
  Marquardt steps_;
  py::object held_;
  bool is_in_use_ = false;
};

// Fits of one model to the rows of `data`.
class BoundFits {
 public:
  BoundFits(const py::array& starts, const py::array& data, py::object weights, py::handle lower,
            py::handle upper, double ftol, double xtol, double gtol, std::size_t most_calls,
            bool has_jacobian)
      : held_(py::make_tuple(data, weights)) {
    const bool are_rows =
        starts.ndim() == 2 && data.ndim() == 2 && starts.shape(0) == data.shape(0);
    if (!are_rows || !data.size() || !(starts.flags() & data.flags() & py::array::c_style)) {
      throw py::value_error("each fit needs a row of parameters and a row of data");
    }
    const std::size_t count = data.shape(0);
    n_ = starts.shape(1), m_ = data.shape(1);
    const double *const x = doubles(starts, count * n_), *const y = doubles(data, count * m_);
    const double* const w = doubles_or_null(weights, count * m_);
    const solve::Bounds bounds = bounds_of(n_, lower, upper);
    const solve::FitSettings settings{ftol, xtol, gtol, most_calls, has_jacobian};
    fits_.reserve(count);
    for (std::size_t k = 0; k < count; ++k) {
      running_.push_back(&fits_.emplace_back(settings, bounds, x + k * n_, m_, y + k * m_,
                                             w ? w + k * m_ : nullptr));
    }
    drop_finished();
  }

  // Runs the only fit. Both functions take its parameters, and `check` makes a contiguous array of
  // float32 or float64 from whatever else the model returns.
  void run_one(py::handle model, py::handle jacobian, py::handle check) {
    const InUse guard(is_in_use_);
    for (CurveFit& fit = fits_.front(); fit.status() == FitStatus::running;) {
      const DoubleArray x = to_numpy(fit.request(), n_);
      const bool wants_jacobian = fit.wants_jacobian();
      py::object values = call_python(wants_jacobian ? jacobian : model, x);
      if (!(wants_jacobian || are_values(values, m_))) values = call_python(check, values);
      const Values given(values, wants_jacobian ? m_ * n_ : m_);
      const ReleaseGil release(m_ * n_);
      wants_jacobian ? fit.take_jacobian(given.data) : fit.take(given.data, given.eps);
    }
    drop_finished();
  }

  // The parameters at which the unfinished fits need the model, as a row for each parameter.
  DoubleArray requests() {
    const InUse guard(is_in_use_);
    DoubleArray rows({n_, running_.size()});
    double* const x = rows.mutable_data();
    for (std::size_t k = 0; k < running_.size(); ++k) {
      const double* const request = running_[k]->request();
      for (std::size_t j = 0; j < n_; ++j) x[j * running_.size() + k] = request[j];
    }
    return rows;
  }

  void take(py::handle values) {
    const InUse guard(is_in_use_);
    const Values given(values, running_.size() * m_);
    for_each(running_.size(),
             [&](std::size_t k) { running_[k]->take(given.data + k * m_, given.eps); });
    drop_finished();
  }

  // x, covariance, cost, status and calls, by row. The covariance is NaN without a success.
  py::tuple results(bool absolute) {
    const InUse guard(is_in_use_);
    const std::size_t count = fits_.size();
    DoubleArray x({count, n_}), covariance({count, n_, n_}), cost(count);
    py::array_t<std::int64_t> status(count), calls(count);
    double *const points = x.mutable_data(), *const matrices = covariance.mutable_data();
    std::fill_n(matrices, count * n_ * n_, solve::kNotANumber);
    for (std::size_t k = 0; k < count; ++k) {
      std::copy_n(fits_[k].x().data(), n_, points + k * n_);
      cost.mutable_data()[k] = fits_[k].cost();
      status.mutable_data()[k] = int(fits_[k].status());
      calls.mutable_data()[k] = std::int64_t(fits_[k].calls());
    }
    for_each(count, [&](std::size_t k) {
      if (fits_[k].has_succeeded()) fits_[k].covariance(absolute, matrices + k * n_ * n_);
    });
    return py::make_tuple(x, covariance, cost, status, calls);
  }

  DoubleArray first_residuals() {
    const InUse guard(is_in_use_);
    return to_numpy(fits_.front().residuals());
  }

 private:
  static bool are_values(py::handle object, std::size_t size) {
    if (!is_plain_array(object)) return false;
    const auto array = py::reinterpret_borrow<py::array>(object);
    return array.ndim() == 1 && std::size_t(array.size()) == size && is_aligned(array) &&
           (array.flags() & py::array::c_style) && element_of(array) == Element::float64;
  }

  struct Values {
    solve::Vector widened;
    const double* data;
    double eps = solve::kDoubleEps;

    Values(py::handle object, std::size_t size) {
      if (py::isinstance<py::array>(object) &&
          element_of(py::reinterpret_borrow<py::array>(object)) == Element::float32) {
        const auto* const narrow =
            static_cast<const float*>(readable(object, Element::float32, size));
        widened.assign(narrow, narrow + size), data = widened.data(), eps = solve::kFloatEps;
      } else {
        data = doubles(object, size);
      }
    }
  };

  void drop_finished() {
    std::erase_if(running_, [](CurveFit* fit) { return fit->status() != FitStatus::running; });
  }

  // The fits allocate as they go, and a task may not throw.
  template <class Body>
  void for_each(std::size_t count, Body body) {
    constexpr std::size_t kFitsPerTask = 32, kWorkPerValue = 16;
    const std::size_t work = count * m_ * kWorkPerValue;
    std::atomic<bool> is_out_of_memory = false;
    auto task = [&](int index) {
      const std::size_t first = index * kFitsPerTask;
      try {
        for (std::size_t k = first; k < std::min(count, first + kFitsPerTask); ++k) body(k);
      } catch (const std::bad_alloc&) {
        is_out_of_memory = true;
      }
    };
    const int tasks = int((count + kFitsPerTask - 1) / kFitsPerTask);
    if (const ReleaseGil release(work); tasks == 1) {
      task(0);
    } else {
      const auto run = [](void* context, int k) { (*static_cast<decltype(task)*>(context))(k); };
      run_tasks({run, &task, tasks, work}, workers_for(work));
    }
    if (is_out_of_memory) throw std::bad_alloc();
  }

  std::size_t n_, m_;
  py::object held_;
  std::vector<CurveFit> fits_;
  std::vector<CurveFit*> running_;
  bool is_in_use_ = false;
};

}  // namespace

void bind_least_squares(py::module_& module) {
  py::class_<BoundMarquardt>(module, "Marquardt")
      .def(py::init<std::size_t, py::handle, py::handle, py::handle, double>())
      .def("linearize", &BoundMarquardt::linearize)
      .def("outlook", &BoundMarquardt::outlook)
      .def("is_rank_deficient", &BoundMarquardt::is_rank_deficient)
      .def("step", &BoundMarquardt::step)
      .def("restart", &BoundMarquardt::restart)
      .def("shorten", &BoundMarquardt::shorten);
  py::class_<BoundFits>(module, "CurveFits")
      .def(py::init<const py::array&, const py::array&, py::object, py::handle, py::handle, double,
                    double, double, std::size_t, bool>())
      .def("run_one", &BoundFits::run_one)
      .def("requests", &BoundFits::requests)
      .def("take", &BoundFits::take)
      .def("results", &BoundFits::results)
      .def("first_residuals", &BoundFits::first_residuals);
}

}  // namespace downslope
