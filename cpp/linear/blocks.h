// Coordinate steps that move a block at once: a group of features, or one feature in several tasks.
#pragma once

#include "linear/penalties.h"
#include "linear/quadratics.h"

namespace downslope::DOWNSLOPE_ISA {

// One quadratic for each task. They have the same Hessian.
template <class Quadratic>
class TaskList {
 public:
  explicit TaskList(size_t most) : members_(most) {}
  ~TaskList() {
    while (count_) delete members_[--count_];
  }

  void add(Quadratic* owned) { members_[count_++] = owned; }
  DOWNSLOPE_INLINE Quadratic& operator[](size_t k) const { return *members_[k]; }

  double cycles() const {
    double total = 0;
    for (size_t k = 0; k < count_; ++k) total += members_[k]->cycles;
    return total;
  }

 private:
  Buffer<Quadratic*> members_;
  size_t count_ = 0;
};

// A step is proximal, in the metric of the Hessian's diagonal times a factor. That is exact for one
// feature. The factor of a group starts at 1, and rises to the correlation that its steps meet.
template <class Quadratic>
class BlockSteps {
  // A step still descends by a margin if the curvature along it is this many times the metric's.
  static constexpr double kOvershoot = 1.5;

 public:
  BlockSteps(const Coordinates& problem, const TaskList<Quadratic>& tasks)
      : p_(problem), tasks_(tasks), factors_(p_.penalty.blocks) {
    size_t widest = 0;
    for (size_t b = 0; b < p_.penalty.blocks; ++b) factors_[b] = 1, widest = max(widest, width(b));
    room_.resize(3 * (most_ = widest * p_.tasks));
  }

  size_t first(size_t b) const { return size_t(p_.penalty.starts[b]); }
  size_t width(size_t b) const { return first(b + 1) - first(b); }

  double norm(size_t b) const {
    double squares = 0;
    each_member(b, [&](size_t, size_t, double& w, Quadratic&) { squares += w * w; });
    return sqrt(squares);
  }

  // Returns the gain.
  [[gnu::noinline]] double sweep(List blocks) {
    double gain = 0;
    for (size_t at = 0; at < blocks.n; ++at) gain += step(blocks[at]);
    return gain;
  }

 private:
  // Calls body(i, j, w, quadratic) on member i of the block, which is feature j in some task.
  template <class Body>
  DOWNSLOPE_INLINE void each_member(size_t b, Body body) const {
    for (size_t k = 0, i = 0; k < p_.tasks; ++k) {
      for (size_t j = first(b); j < first(b + 1); ++j)
        body(i++, j, p_.w[k * p_.count + j], tasks_[k]);
    }
  }

  double step(size_t b) {
    double *const slopes = room_.data(), *const metric = slopes + most_, *const to = metric + most_;
    const double strength = visit_profile(
        p_.penalty, [&](auto profile) { return profile.slope(p_.penalty.l1[first(b)], norm(b)); });
    each_member(b, [&](size_t i, size_t j, double&, Quadratic& q) { slopes[i] = q.visit(j); });
    for (double& factor = factors_[b];;) {
      each_member(b, [&](size_t i, size_t j, double& w, Quadratic& q) {
        metric[i] = factor * q.curvature(j) + p_.penalty.l2[j];
        to[i] = factor * q.curvature(j) * w - slopes[i];
      });
      shrink_block(width(b) * p_.tasks, strength, metric, to);
      const auto move = [&](double sign) {
        each_member(b, [&](size_t i, size_t j, double& w, Quadratic& q) {
          if (to[i] != w) q.move(j, sign * (to[i] - w));
        });
      };
      move(1);
      double gain = 0, diagonal = 0, whole = 0;
      each_member(b, [&](size_t i, size_t j, double& w, Quadratic& q) {
        const double change = to[i] - w;
        gain += metric[i] * change * change / 2, diagonal += q.curvature(j) * change * change;
        if (change != 0 && factor < double(width(b))) whole += change * (q.visit(j) - slopes[i]);
      });
      const bool descends = !(whole > kOvershoot * factor * diagonal);
      if (whole > factor * diagonal) factor = min(whole / diagonal, double(width(b)));
      if (descends) {
        each_member(b, [&](size_t i, size_t, double& w, Quadratic&) { w = to[i]; });
        return gain;
      }
      move(-1);
    }
  }

  const Coordinates p_;
  const TaskList<Quadratic>& tasks_;
  Buffer<double> factors_, room_;
  size_t most_ = 0;
};

}  // namespace downslope::DOWNSLOPE_ISA
