// The loss and its conjugate, for callers that have the scores or the dual variables already.
#include "kernels/parallel.h"
#include "kernels/reduce.h"
#include "linear/duals.h"
#include "linear/solvers.h"

namespace downslope::DOWNSLOPE_ISA {
namespace {

constexpr size_t kRowsAtOnce = 256;

// Σ weightᵢ · term(i). The terms get a loop of their own, which keeps one copy of their code.
template <class Term>
double weighted_total(const Targets& targets, Term term) {
  return parallel_total(targets.rows, workers_for(targets.rows), [=](size_t begin, size_t end) {
    double total = 0, terms[kRowsAtOnce];
    for (; begin < end; begin += kRowsAtOnce) {
      const size_t n = min(kRowsAtOnce, end - begin);
      const double* const weights = targets.weights + begin;
      each(n, [=, to = terms](size_t r) DOWNSLOPE_LAMBDA { to[r] = term(begin + r); });
      total += sum(
          n, [&](size_t r) DOWNSLOPE_LAMBDA { return weights[r] > 0 ? weights[r] * terms[r] : 0; });
    }
    return total;
  });
}

template <HasDualStep Loss>
double scalar_conjugates(Loss loss, const Targets& targets, const double* duals) {
  return weighted_total(targets, [=, y = targets.y](size_t i) DOWNSLOPE_LAMBDA {
    return dual_of(loss, y[i]).conjugate(duals[i]);
  });
}

double scalar_conjugates(Tweedie<double> loss, const Targets& targets, const double* duals) {
  const auto total = [&]<bool ClosedForm>() {
    return weighted_total(targets, [=, y = targets.y](size_t i) DOWNSLOPE_LAMBDA {
      return Exponential{loss, y[i]}.conjugate<ClosedForm>(duals[i]);
    });
  };
  return loss.power == 1 || loss.power == 2 ? total.operator()<true>() : total.operator()<false>();
}

double softmax_conjugates(const Targets& targets, const double* duals) {
  const size_t classes = targets.outputs;
  return parallel_total(
      targets.rows, workers_for(targets.rows * classes), [&](size_t begin, size_t end) {
        double total = 0;
        for (size_t i = begin; i < end; ++i) {
          const double *const a = duals + i * classes, own = a[size_t(targets.y[i])];
          // The label's slope is negative, which counts as 0, and its probability is 1 more.
          const double others =
              sum(classes, [=](size_t k) DOWNSLOPE_LAMBDA { return Entropic::x_log_x(a[k]); });
          total += targets.weights[i] * (others + Entropic::x_log_x(own + 1));
        }
        return total;
      });
}

}  // namespace

double evaluate(const Targets& targets, const double* scores, double smoothing,
                const double* multipliers, double* slopes, double* curvatures) {
  const double *const y = targets.y, *const weights = targets.weights;
  double total = 0;
  visit_loss(targets, [&]<class Loss>(Loss loss) {
    if constexpr (HasEnvelope<Loss>) {
      if (smoothing > 0) {
        total = weighted_total(targets, [=](size_t i) DOWNSLOPE_LAMBDA {
          const Parabolic dual = dual_of(loss, y[i]);
          const LossPoint<double> point = dual.envelope(scores[i], multipliers[i], smoothing);
          slopes[i] = point.slope;
          curvatures[i] = weights[i] * dual.curvature(point.slope, smoothing);
          return point.value;
        });
        return;
      }
    }
    total = weighted_total(targets, [=](size_t i) DOWNSLOPE_LAMBDA {
      const LossPoint<double> point = loss(y[i], scores[i]);
      slopes[i] = point.slope;
      curvatures[i] = weights[i] * curvature_of(loss, y[i], scores[i], point.slope);
      return point.value;
    });
  });
  return total;
}

double conjugates(const Targets& targets, const double* duals) {
  if (targets.loss == kSoftmax) return softmax_conjugates(targets, duals);
  double total = 0;
  visit_loss(targets, [&](auto loss) { total = scalar_conjugates(loss, targets, duals); });
  return total;
}

}  // namespace downslope::DOWNSLOPE_ISA
