// Runs a loss over arrays of examples.
#include "kernels/losses.h"
#include "kernels/parallel.h"
#include "kernels/softmax.h"

namespace downslope::DOWNSLOPE_ISA {
namespace {

constexpr size_t kLossBlock = 1024;

template <class T>
struct View {
  const T *y, *p, *weights;

  explicit View(const Examples& examples)
      : y(static_cast<const T*>(examples.targets)),
        p(static_cast<const T*>(examples.predictions)),
        weights(static_cast<const T*>(examples.weights)) {}
};

// x · weight. An example of weight zero counts for nothing, even if x is not finite.
template <class T>
DOWNSLOPE_INLINE T weighted(T x, T weight) {
  return weight == 0 ? 0 : x * weight;
}

template <class T, class Count>
DOWNSLOPE_INLINE double weighted_sum(const T* values, const T* weights, size_t at, Count n) {
  if (!weights) return sum(n, [=](size_t i) DOWNSLOPE_LAMBDA { return values[i]; });
  return sum(
      n, [=](size_t i) DOWNSLOPE_LAMBDA { return weighted<double>(values[i], weights[at + i]); });
}

template <class T, class Loss>
double evaluate_range(const Loss loss, const View<T> view, size_t begin, size_t end, T scale,
                      T* gradient) {
  alignas(64) T values[kLossBlock], spare[kLossBlock];
  double total = 0;
  for (size_t at = begin; at < end; at += kLossBlock) {
    const size_t n = min(kLossBlock, end - at);
    T* const slopes = gradient && !view.weights ? gradient + at : spare;
    each(n, [&](size_t i) DOWNSLOPE_LAMBDA {
      const LossPoint<T> point = loss(view.y[at + i], view.p[at + i]);
      values[i] = point.value;
      slopes[i] = scale * point.slope;
    });
    total += weighted_sum(values, view.weights, at, n);
    if (gradient && view.weights) {
      each(n, [&](size_t i) DOWNSLOPE_LAMBDA {
        gradient[at + i] = weighted(slopes[i], view.weights[at + i]);
      });
    }
  }
  return total;
}

template <class T>
double evaluate_as(int id, double parameter, const Examples& examples, double scale, void* out) {
  double total = 0;
  AllLosses<T>::visit(id, parameter, [&](auto loss) {
    total = parallel_total(examples.n, workers_for(examples.n), [&](size_t begin, size_t end) {
      return evaluate_range(loss, View<T>(examples), begin, end, T(scale), static_cast<T*>(out));
    });
  });
  return total;
}

template <class T>
void subdifferential_as(int id, double parameter, const Examples& examples, T* lower, T* upper) {
  const View<T> view(examples);
  const int workers = workers_for(examples.n);
  AllLosses<T>::visit(id, parameter, [&](auto loss) {
    parallel_each(examples.n, workers, [=](size_t i) DOWNSLOPE_LAMBDA {
      const LossPoint<T> point = loss(view.y[i], view.p[i]);
      lower[i] = point.lower;
      upper[i] = point.upper;
    });
  });
  if (!view.weights) return;
  parallel_each(examples.n, workers, [=](size_t i) DOWNSLOPE_LAMBDA {
    lower[i] = weighted(lower[i], view.weights[i]);
    upper[i] = weighted(upper[i], view.weights[i]);
  });
}

template <class T>
double cross_entropy_as(const Examples& examples, double scale, T* gradient) {
  const View<T> view(examples);
  const auto* const labels = static_cast<const std::int64_t*>(examples.targets);
  const size_t classes = examples.classes, size = examples.n * classes;
  const size_t tile = softmax_tile(classes);
  // A segment takes the rows that start in it.
  return parallel_total(size, workers_for(size), [&](size_t begin, size_t end) {
    T scales[kSoftmaxRows], losses[kSoftmaxRows];
    double total = 0;
    const size_t last = divide_up(end, classes);
    for (size_t row = divide_up(begin, classes); row < last; row += tile) {
      const size_t rows = min(tile, last - row);
      for (size_t r = 0; r < rows; ++r) {
        scales[r] = T(view.weights ? scale * view.weights[row + r] : scale);
      }
      softmax_rows(view.p + row * classes, labels + row, rows, classes, scales, losses,
                   gradient ? gradient + row * classes : nullptr);
      total += weighted_sum(losses, view.weights, row, rows);
    }
    return total;
  });
}

template <class T>
bool labels_are_signs_as(const Examples& examples) {
  const T* const y = View<T>(examples).y;
  return 0 == parallel_total(examples.n, workers_for(examples.n), [=](size_t begin, size_t end) {
           Bits<T> wrong = 0;
           for (size_t i = begin; i < end; ++i) wrong |= to_bits(abs(y[i])) ^ to_bits(T(1));
           return int(wrong != 0);
         });
}

bool labels_are_signs(const Examples& examples) {
  return examples.is_double ? labels_are_signs_as<double>(examples)
                            : labels_are_signs_as<float>(examples);
}

double evaluate(int id, double parameter, const Examples& examples, double scale, void* out) {
  return examples.is_double ? evaluate_as<double>(id, parameter, examples, scale, out)
                            : evaluate_as<float>(id, parameter, examples, scale, out);
}

double cross_entropy(const Examples& examples, double scale, void* out) {
  return examples.is_double ? cross_entropy_as(examples, scale, static_cast<double*>(out))
                            : cross_entropy_as(examples, scale, static_cast<float*>(out));
}

void subdifferential(int id, double parameter, const Examples& examples, void* lower, void* upper) {
  if (examples.is_double) {
    subdifferential_as(id, parameter, examples, static_cast<double*>(lower),
                       static_cast<double*>(upper));
  } else {
    subdifferential_as(id, parameter, examples, static_cast<float*>(lower),
                       static_cast<float*>(upper));
  }
}

}  // namespace

constinit const LossKernels loss_kernels_table{AllLosses<float>::kInfo, AllLosses<float>::kCount,
                                               labels_are_signs,        evaluate,
                                               cross_entropy,           subdifferential};

}  // namespace downslope::DOWNSLOPE_ISA
