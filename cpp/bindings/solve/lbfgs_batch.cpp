// A batch of L-BFGS steps, as `Descent` in _methods/descent.py takes them when its search succeeds.
#include <pybind11/stl.h>

#include "bindings/lbfgs_memory.h"
#include "bindings/module.h"
#include "bindings/solve/batch.h"
#include "solve/wolfe.h"

namespace downslope {
namespace {

class LbfgsSteps {
 public:
  LbfgsSteps(Batch& batch, LbfgsMemory& memory, const double* lower, const double* upper)
      : batch_(batch),
        memory_(memory),
        n_(memory.n),
        lower_(lower),
        upper_(upper),
        room_(5 * n_),
        face_{n_, 0, nullptr, room_.data(), room_.data() + n_, room_.data() + 2 * n_},
        free_(room_.data() + 3 * n_),
        direction_(room_.data() + 4 * n_) {}

  // `length` is that of a good gradient step. Returns it, and the last decrease that was predicted.
  std::pair<double, double> run(const solve::Wolfe& search, double length) {
    double decrease = 0;
    for (const double* slope = projected(batch_.last);;) {
      const Visited& here = batch_.last;
      if (lower_) kernels_.mark_free(face_, here.x.data(), length, slope, free_);
      if (!memory_.direction(slope, lower_ ? free_ : nullptr, nullptr, direction_)) {
        if (!memory_.pairs().empty()) break;
        for (std::size_t i = 0; i < n_; ++i) direction_[i] = -length * slope[i];
      }
      if (lower_) kernels_.restrict_direction(face_, here.x.data(), length, slope, direction_);
      first_slope_ = kernels_.dot(n_, slope, direction_);
      if (!(first_slope_ < 0 && std::isfinite(first_slope_))) break;
      const auto [t, is_satisfied] = search.find(*this, first_slope_, 1);
      if (!is_satisfied || trial_.x == here.x || !std::isfinite(solve::norm(trial_.gradient)))
        break;
      const Secant pair = memory_
                              .learn(trial_.x.data(), here.x.data(), trial_.gradient.data(),
                                     here.gradient.data(), 1, 1)
                              ->data;
      const bool is_convex = pair.sy > 0 && pair.yy > 0;
      length = is_convex ? pair.sy / pair.yy : length, decrease = t * first_slope_;
      has_curvature |= is_convex;
      const double value = trial_.value;
      slope = projected(batch_.next = std::move(trial_));
      if (!has_curvature || !batch_.record({value, value, batch_.noise(value), slope, nullptr}))
        break;
    }
    return {has_curvature ? length : 0, decrease};
  }

  double change(double t) {
    const Visited& here = batch_.last;
    solve::Vector x(n_);
    lower_ ? kernels_.advance(face_, here.x.data(), t, direction_, x.data())
           : kernels_.combine(n_, 1, here.x.data(), t, direction_, x.data());
    trial_ = batch_.visit(std::move(x));
    if (trial_.value < batch_.lowest.value) batch_.lowest = trial_;
    double rise = trial_.value - here.value;
    if (solve::is_drowned(rise, t * first_slope_, batch_.noise(here.value))) {
      rise = t * (first_slope_ + slope(t)) / 2;
    }
    return std::isnan(rise) ? solve::kInfinity : rise;
  }
  double slope(double) {
    batch_.differentiate(trial_);
    const double* const gradient = trial_.gradient.data();
    return lower_ ? kernels_.path_slope(face_, trial_.x.data(), gradient, direction_)
                  : kernels_.dot(n_, gradient, direction_);
  }
  double known_slope(double t) { return trial_.gradient.empty() ? solve::kNotANumber : slope(t); }

  bool has_curvature = false;

 private:
  const double* projected(const Visited& at) {
    if (!lower_) return std::copy_n(at.gradient.data(), n_, face_.slope), face_.slope;
    kernels_.choose_face(face_, at.x.data(), at.gradient.data(), lower_, upper_);
    return face_.slope;
  }

  const VectorKernels& kernels_ = vector_kernels();
  Batch& batch_;
  LbfgsMemory& memory_;
  std::size_t n_;
  const double *lower_, *upper_;
  solve::Vector room_;
  Face face_;
  double *free_, *direction_;
  double first_slope_ = 0;
  Visited trial_;
};

// x, the value and the gradient, and under constraints their values, Jacobian and multipliers.
py::object as_tuple(const Visited& at) {
  if (at.x.empty()) return py::none();
  const auto known = [](const solve::Vector& v) {
    return v.empty() ? py::object(py::none()) : to_numpy(v);
  };
  return py::make_tuple(to_numpy(at.x), at.value, known(at.gradient), known(at.values),
                        known(at.jacobian), known(at.multipliers));
}

}  // namespace

void bind_batch(py::module_& module) {
  py::class_<Batch>(module, "Batch")
      .def(py::init([](py::object objective, py::object test, py::object scipy_test,
                       py::object progress, double tolerance, double gradient_norm, double change,
                       std::size_t iterations, std::size_t most_iterations, double calls,
                       double seconds) {
        return new Batch(
            objective, test, scipy_test, progress,
            {tolerance, gradient_norm, change, iterations, most_iterations, calls, seconds});
      }))
      .def_readonly("rows", &Batch::rows)
      .def("last", [](const Batch& self) { return as_tuple(self.last); })
      .def("next", [](const Batch& self) { return as_tuple(self.next); })
      .def("lowest_below",
           [](const Batch& self, double value) {
             return self.lowest.value < value ? as_tuple(self.lowest) : py::none();
           })
      .def("run_lbfgs",
           [](Batch& self, LbfgsMemory& memory, py::handle x, double value, py::handle gradient,
              py::handle lower, py::handle upper, double length, bool has_curvature,
              double decrease, double curvature, bool is_strong, int trials, int slopes) {
             const InUse guard(self.is_in_use);
             const std::size_t n = memory.n;
             if (!(n && memory.is_double) || lower.is_none() != upper.is_none()) {
               throw py::value_error("a batch needs pairs of doubles, and both bounds or none");
             }
             self.last = {copy_of(x, n), copy_of(gradient, n), value, {}, {}, {}};
             LbfgsSteps steps(self, memory, doubles_or_null(lower, n), doubles_or_null(upper, n));
             steps.has_curvature = has_curvature;
             return steps.run({decrease, curvature, is_strong, trials, slopes}, length);
           });
}

}  // namespace downslope
