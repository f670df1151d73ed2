// Iterations that C++ takes in a batch, for as long as the loop in Python would only record them.
//
// On a small problem that loop costs more than the caller's functions. A batch takes the same
// steps, and asks the same judges. It ends at the first iterate about which any of them has
// something to say, and leaves that one for Python to record and to judge.
#pragma once

#include <array>
#include <chrono>

#include "bindings/solve/vectors.h"
#include "kernels/vector_api.h"
#include "solve/judges.h"

namespace downslope {

struct Visited {
  solve::Vector x, gradient;
  double value = solve::kInfinity;
  solve::Vector values, jacobian, multipliers;  // Under constraints.
};

// Under constraints, all but `objective` are those of the Lagrangian.
struct Figures {
  double objective, value, noise;
  const double *gradient, *scales;  // The first is projected.
  double violation = solve::kNotANumber, weighted_violation = solve::kInfinity;
  bool is_feasible = true, counts = true;
};

class Batch {
 public:
  // The stopping rules may fire at a gradient's norm or a relative change in f within these.
  struct Limits {
    double tolerance, gradient_norm, change;
    std::size_t iterations, most_iterations;
    double calls, seconds;
  };

  Batch(py::object objective, py::object test, py::object scipy_test, py::object progress,
        Limits limits)
      : eps(objective.attr("eps").cast<double>()),
        objective_(objective),
        evaluate_(objective.attr("evaluate")),
        differentiate_(objective.attr("gradient_at")),
        held_(py::make_tuple(test, scipy_test, progress)),
        test_(test.cast<solve::GradientTest&>()),
        scipy_test_(scipy_test.cast<solve::ScipyTest*>()),
        progress_(progress.cast<solve::Progress&>()),
        limits_(limits) {}

  double eps;  // It changes if the values turn out to be those of float32.
  // The last iterate that was recorded, the one after it, and the lowest feasible trial.
  Visited last, next, lowest;
  // For the history: fun, grad_norm, step_norm, nfev, time and violation.
  std::vector<std::array<double, 6>> rows;
  bool is_in_use = false;

  Visited visit(solve::Vector x) {
    const py::tuple pair = call_python(evaluate_, to_numpy(x));
    ++limits_.calls, eps = objective_.attr("eps").cast<double>();
    Visited at{std::move(x), {}, pair[0].cast<double>(), {}, {}, {}};
    if (const py::object given = pair[1]; !given.is_none())
      at.gradient = copy_of(given, at.x.size());
    return at;
  }
  void differentiate(Visited& at) {
    if (!at.gradient.empty()) return;
    at.gradient = copy_of(call_python(differentiate_, to_numpy(at.x)), at.x.size());
  }
  double noise(double magnitude) const { return solve::kRoundingUnits * eps * std::abs(magnitude); }

  // Records `next`, which then becomes `last`, unless it needs attention.
  bool record(const Figures& at) {
    const VectorKernels& kernels = vector_kernels();
    const std::size_t n = next.x.size(), iterations = limits_.iterations + 1;
    const double* const x = next.x.data();
    const double norm = kernels.distance(n, at.gradient, nullptr);
    const double stationarity = kernels.peak(n, at.gradient, x, at.scales);
    if (!std::isfinite(at.value + norm) || iterations >= limits_.most_iterations ||
        test_.has_run_away(at.objective, kernels.peak(n, x, nullptr, nullptr))) {
      return false;
    }
    if (test_.awaited() == n) test_.note_step(x, next.gradient.data());
    solve::Progress progress = progress_;
    progress.note(at.value, at.noise, stationarity, at.weighted_violation, at.counts,
                  limits_.calls);
    if (progress.is_idle() || progress.has_crawled(limits_.calls)) return false;
    const double change = std::abs(at.objective - last.value);
    const bool may_end =
        norm <= limits_.gradient_norm ||
        change <= limits_.change * std::max(std::abs(at.objective), 1.0) ||
        (limits_.tolerance > 0 && stationarity <= test_.allowed(at.value, limits_.tolerance, eps));
    if (may_end && at.is_feasible) return false;
    if (scipy_test_) {
      solve::ScipyTest own = *scipy_test_;
      own.note(at.objective);
      const double steepest = kernels.peak(n, at.gradient, nullptr, nullptr);
      const double reference = test_.reference(at.value), count = double(iterations);
      if ((at.is_feasible && own.holds(steepest, stationarity, reference, count)) ||
          own.is_overdue(count))
        return false;
      *scipy_test_ = own;
    }
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - began_;
    rows.push_back({at.objective, norm, kernels.distance(n, x, last.x.data()), limits_.calls,
                    limits_.seconds + seconds.count(), at.violation});
    progress_ = progress, limits_.iterations = iterations;
    last = std::exchange(next, {});
    return true;
  }

 private:
  py::object objective_, evaluate_, differentiate_, held_;
  solve::GradientTest& test_;
  solve::ScipyTest* scipy_test_;
  solve::Progress& progress_;
  Limits limits_;
  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
};

}  // namespace downslope
