// A batch of SQP's steps, as the loop in _loops/sqp.py takes them.
#pragma once

#include "bindings/solve/batch.h"
#include "solve/limits.h"
#include "solve/sqp.h"

namespace downslope {

class SqpSteps final : public solve::Trials {
 public:
  struct Rows {
    py::handle values, jacobian;  // Functions of x, and of x and the values.
    solve::Vector least_magnitudes, weights, allowed, noise;
    double tolerance;
  };

  SqpSteps(Batch& batch, solve::Sqp& sqp, Rows rows)
      : batch_(batch),
        sqp_(sqp),
        rows_(std::move(rows)),
        n_(sqp.scales().size()),
        m_(rows_.noise.size()) {}

  // It starts from the last proposal.
  void run() {
    const solve::Iterate& here = sqp_.here();
    batch_.last = {here.x, here.gradient, here.value, here.values, here.jacobian, {}};
    while (sqp_.search(*this, batch_.noise(batch_.last.value), rows_.noise.data())) {
      Visited& next = batch_.next = std::move(trial_);
      if (next.value == -solve::kInfinity) return;
      sqp_.learn(next.x.data(), next.gradient.data(), next.jacobian.data());
      const std::optional<solve::Solution>& solution = sqp_.propose(measured(next));
      if (!solution) return;
      next.multipliers = solution->multipliers;
      if (!batch_.record(figures(next, !solution->penalties.empty()))) return;
    }
  }

  solve::Values at(const solve::Vector& x) override {
    const solve::Vector values = copy_of(call_python(rows_.values, to_numpy(x)), m_);
    trial_ = batch_.visit(x), trial_.values = values;
    consider(trial_);
    return {trial_.value, values};
  }

  bool last_has_derivatives() override {
    if (trial_.value == -solve::kInfinity) return true;
    batch_.differentiate(trial_);
    if (!std::isfinite(solve::norm(trial_.gradient))) return false;
    const py::object matrix =
        call_python(rows_.jacobian, to_numpy(trial_.x), to_numpy(trial_.values));
    return std::isfinite(solve::norm(trial_.jacobian = copy_of(matrix, m_ * n_)));
  }

 private:
  double violation(const Visited& at, std::size_t k) const {
    return sqp_.limits().violation(k, at.values[k]);
  }
  bool meets_constraints(const Visited& at) const {
    return solve::peak(m_, [&](std::size_t k) {
             return double(!(violation(at, k) <= rows_.allowed[k]));
           }) == 0;
  }
  void consider(const Visited& at) {
    const bool is_lower = -solve::kInfinity < at.value && at.value < batch_.lowest.value;
    if (is_lower && meets_constraints(at)) batch_.lowest = at;
  }

  solve::Iterate measured(const Visited& at) {
    solve::Vector sizes(n_), magnitudes(m_);
    for (std::size_t i = 0; i < n_; ++i) sizes[i] = std::max(std::abs(at.x[i]), sqp_.scales()[i]);
    for (std::size_t k = 0; k < m_; ++k) {
      const double* const row = at.jacobian.data() + k * n_;
      const solve::RowMeasure own(sqp_.limits(), k, at.values[k],
                                  solve::row_slope(n_, row, sizes.data()),
                                  solve::absolute_dot(n_, row, at.x.data()),
                                  rows_.least_magnitudes[k], batch_.eps, rows_.tolerance);
      magnitudes[k] = own.magnitude, rows_.allowed[k] = own.allowed, rows_.noise[k] = own.rounding;
    }
    consider(at);
    return {at.x, {}, at.gradient, at.value, at.values, at.jacobian, magnitudes, rows_.allowed};
  }

  // Those of a `LagrangianPoint`.
  Figures figures(const Visited& at, bool is_elastic) {
    const bool is_within = meets_constraints(at);
    Figures own{at.value, at.value, 0, nullptr, sqp_.scales().data(), 0, 0, is_within, !is_elastic};
    double terms = 0;
    gradient_ = at.gradient;
    for (std::size_t k = 0; k < m_; ++k) {
      const double multiplier = at.multipliers[k];
      const double slack = solve::slack(sqp_.limits(), k, at.values[k], multiplier);
      for (std::size_t i = 0; i < n_; ++i) gradient_[i] += multiplier * at.jacobian[k * n_ + i];
      own.value += multiplier * slack, terms += std::abs(multiplier * slack);
      own.noise += std::abs(multiplier) * rows_.noise[k];
      own.is_feasible &= std::abs(slack) <= rows_.allowed[k];
      own.violation = std::max(own.violation, violation(at, k));
      own.weighted_violation += is_within ? 0 : rows_.weights[k] * violation(at, k);
    }
    own.noise += batch_.noise(std::abs(at.value) + terms);
    room_.resize(3 * n_);
    const Face face{n_, 0, nullptr, room_.data(), room_.data() + n_, room_.data() + 2 * n_};
    vector_kernels().choose_face(face, at.x.data(), gradient_.data(), sqp_.bounds().lower.data(),
                                 sqp_.bounds().upper.data());
    own.gradient = face.slope;
    return own;
  }

  Batch& batch_;
  solve::Sqp& sqp_;
  Rows rows_;
  std::size_t n_, m_;
  Visited trial_;
  solve::Vector gradient_, room_;
};

}  // namespace downslope
