// What Muon and SOAP do to a batch of matrices: orthogonalization, factors and changes of basis.
#include <pybind11/stl.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <memory>

#include "bindings/arrays.h"
#include "bindings/module.h"
#include "kernels/product_api.h"
#include "runtime/float_mode.h"
#include "runtime/threads.h"

namespace downslope {
namespace {

// A matrix in C order, and square ones that go with its rows and with its columns, or null.
struct Operand {
  void *values, *of_rows = nullptr, *of_columns = nullptr;
  std::size_t rows, columns;
  bool is_double;

  explicit Operand(const py::array& x, py::handle row_part = {}, py::handle column_part = {})
      : is_double(element_of(x) == Element::float64) {
    if (x.ndim() != 2 || !(x.flags() & py::array::c_style)) {
      throw py::value_error("a kernel was given no matrix in C order");
    }
    rows = x.shape(0), columns = x.shape(1);
    const Element real = real_element(is_double);
    values = writable(x, real, rows * columns);
    if (row_part && !row_part.is_none()) of_rows = writable(row_part, real, rows * rows);
    if (column_part && !column_part.is_none()) {
      of_columns = writable(column_part, real, columns * columns);
    }
  }

  std::size_t size() const { return rows * columns; }

  // Multiply-adds, roughly.
  std::size_t cost() const {
    const std::size_t sides = (of_rows ? rows : 0) + (of_columns ? columns : 0);
    return size() * (sides ? sides : 4 * std::min(rows, columns));
  }
};

// One thread's scratch memory, which it keeps from step to step unless that is large.
class Scratch {
 public:
  explicit Scratch(std::size_t bytes) {
    constexpr std::size_t kMostKept = 1 << 24;  // Beyond this, products dwarf the page faults.
    thread_local std::vector<char> kept;
    bytes += kSlack;
    if (bytes <= kMostKept && kept.size() < bytes) kept.resize(bytes);
    if (bytes > kMostKept) own_.reset(new char[bytes]);
    next_ = own_ ? own_.get() : kept.data();
  }

  template <class T>
  T* take(std::size_t count) {
    next_ += -reinterpret_cast<std::uintptr_t>(next_) % 64;
    return reinterpret_cast<T*>(std::exchange(next_, next_ + count * sizeof(T)));
  }

 private:
  static constexpr std::size_t kSlack = 8 * 64;  // For aligning so many arrays.
  std::unique_ptr<char[]> own_;
  char* next_;
};

// Calls work(index, kernels, workers) on each operand that is not empty. A thread takes a whole
// matrix, which then stays in its cache, unless that would leave the others waiting.
template <class Work>
void each_operand(const std::vector<Operand>& operands, Work work) {
  constexpr std::size_t kCostOfAValue = 16;  // In multiply-adds, for `workers_for`.
  std::vector<std::size_t> order;
  std::size_t left = 0;
  for (std::size_t k = 0; k < operands.size(); ++k) {
    if (operands[k].size() > 0) order.push_back(k), left += operands[k].cost();
  }
  const auto cost = [&](std::size_t k) { return operands[k].cost(); };
  std::stable_sort(order.begin(), order.end(), [&](auto a, auto b) { return cost(a) > cost(b); });
  const ReleaseGil release(left / kCostOfAValue);
  const FlushSubnormals flush;
  const auto run = [&](std::size_t k, int workers) {
    const ProductKernels& kernels = product_kernels();
    operands[k].is_double ? work(k, kernels.doubles, workers) : work(k, kernels.floats, workers);
  };
  const int workers = workers_for(left / kCostOfAValue);
  std::size_t first = 0;
  for (; first < order.size() && (workers == 1 || cost(order[first]) * workers > left); ++first) {
    run(order[first], workers_for(cost(order[first]) / kCostOfAValue));
    left -= cost(order[first]);
  }
  if (first == order.size()) return;
  // Each task takes the largest that is left, so that the threads end together.
  std::atomic<std::size_t> next = first;
  std::atomic<bool> lacks_memory = false;
  auto task = [&] {
    try {
      run(order[next++], 1);
    } catch (const std::bad_alloc&) {
      lacks_memory = true;
    }
  };
  const auto call = [](void* context, int) { (*static_cast<decltype(task)*>(context))(); };
  run_tasks({call, &task, int(order.size() - first), left / kCostOfAValue}, workers);
  if (lacks_memory) throw std::bad_alloc();
}

struct Iteration {
  std::vector<std::array<double, 3>> coefficients;  // Of x, x³ and x⁵, for each step.
  double least_norm;                                // By which X is divided first.
  bool rescales;  // Then divide again, by the 4-norm of the singular values, which is nearer to 1.
  double factor;  // Of the result.
};

// X ← (a + bR + cR²) X with R = XXᵀ, or the mirror image of that if X is tall. Where R is much the
// smaller, several steps work on R alone, and X is multiplied once by the product of their factors.
// Those are all polynomials in R, so every product of two of them is symmetric.
template <class T>
void orthogonalize(const Operand& operand, const Iteration& iteration,
                   const MatrixKernels<T>& kernels, int workers) {
  // Each step on R multiplies its rounding errors by a². After this many they are still far below
  // bfloat16's, and R is formed afresh.
  constexpr std::size_t kMostStepsOnGram = 5;
  const std::size_t rows = operand.rows, columns = operand.columns, size = operand.size();
  const std::size_t side = std::min(rows, columns), length = size / side;
  Scratch scratch((size + 4 * side * side) * sizeof(T));
  T *x = static_cast<T*>(operand.values), *other = scratch.take<T>(size);
  const auto square = [&] { return scratch.take<T>(side * side); };
  T *gram = square(), *factor = square(), *whole = square(), *spare = square();
  const auto times = [&](T* out, const T* left, const T* right) {
    kernels.multiply({out, left, right, side, side, side, true}, workers);
  };

  const std::size_t count = iteration.coefficients.size();
  const double norm = std::max(kernels.norm(x, size), iteration.least_norm);
  if (norm != 0) kernels.divide(x, size, count ? norm : norm / iteration.factor);
  // A further step on R takes four half products of its size. One on X takes a half product of
  // that size, and one and a half of X's.
  const std::size_t at_once = 6 * length > 7 * side ? kMostStepsOnGram : 1;
  for (std::size_t first = 0; first < count; first += at_once) {
    const std::size_t last = std::min(count, first + at_once);
    kernels.transpose(x, rows, columns, other);
    const bool wide = rows == side;
    kernels.multiply({gram, wide ? x : other, wide ? other : x, side, length, side, true}, workers);
    for (std::size_t step = first; step < last; ++step) {
      if (step > first) {
        const T* const previous = step == first + 1 ? whole : factor;
        times(spare, previous, gram), times(gram, spare, previous);
      }
      auto [a, b, c] = iteration.coefficients[step];
      if (const double bound =
              step == 0 && iteration.rescales ? kernels.norm(gram, side * side) : 0) {
        a /= std::sqrt(bound), b /= std::pow(bound, 1.5), c /= std::pow(bound, 2.5);
      }
      T* const out = step == first ? whole : factor;
      kernels.multiply({out, gram, gram, side, side, side, true, T(c), gram, T(b), T(a)}, workers);
      if (step > first) times(spare, factor, whole), std::swap(spare, whole);
    }
    const T scale = T(last == count ? iteration.factor : 1);
    kernels.multiply({other, wide ? whole : x, wide ? x : whole, rows, side, columns, false, scale},
                     workers);
    std::swap(x, other);
  }
  if (x != operand.values) std::copy_n(x, size, other);
}

// L ← keep · L + (1 - keep) XXᵀ, and R likewise with XᵀX.
template <class T>
void accumulate(const Operand& operand, T keep, const MatrixKernels<T>& kernels, int workers) {
  Scratch scratch(operand.size() * sizeof(T));
  const T* const x = static_cast<T*>(operand.values);
  T* const transposed = scratch.take<T>(operand.size());
  kernels.transpose(x, operand.rows, operand.columns, transposed);
  const auto add = [&](void* mean, const T* left, const T* right, std::size_t side) {
    T* const out = static_cast<T*>(mean);
    if (!out) return;
    kernels.multiply(
        {out, left, right, side, operand.size() / side, side, true, 1 - keep, out, keep}, workers);
  };
  add(operand.of_rows, x, transposed, operand.rows);
  add(operand.of_columns, transposed, x, operand.columns);
}

// X ← LᵀXR, or `back` to LXRᵀ.
template <class T>
void rotate(const Operand& operand, bool back, const MatrixKernels<T>& kernels, int workers) {
  const std::size_t rows = operand.rows, columns = operand.columns;
  const T *left = static_cast<T*>(operand.of_rows), *right = static_cast<T*>(operand.of_columns);
  const T*& turned = back ? right : left;
  const std::size_t side = !turned ? 0 : back ? columns : rows;
  Scratch scratch((operand.size() + side * side) * sizeof(T));
  T *x = static_cast<T*>(operand.values), *other = scratch.take<T>(operand.size());
  if (turned) {
    T* const transposed = scratch.take<T>(side * side);
    kernels.transpose(std::exchange(turned, transposed), side, side, transposed);
  }
  if (left) kernels.multiply({other, left, x, rows, rows, columns}, workers), std::swap(x, other);
  if (right) {
    kernels.multiply({other, x, right, rows, columns, columns}, workers), std::swap(x, other);
  }
  if (x != operand.values) std::copy_n(x, operand.size(), other);
}

using Sides = std::tuple<py::array, py::object, py::object>;

std::vector<Operand> operands_of(const std::vector<Sides>& batch) {
  std::vector<Operand> operands;
  for (const auto& [x, of_rows, of_columns] : batch) operands.emplace_back(x, of_rows, of_columns);
  return operands;
}

}  // namespace

void bind_preconditioners(py::module_& module) {
  py::class_<Iteration>(module, "Iteration")
      .def(py::init<std::vector<std::array<double, 3>>, double, bool, double>());
  module.def("orthogonalize", [](const std::vector<std::pair<py::array, Iteration>>& batch) {
    std::vector<Operand> operands;
    for (const auto& item : batch) operands.emplace_back(item.first);
    each_operand(operands, [&](std::size_t k, const auto& kernels, int workers) {
      orthogonalize(operands[k], batch[k].second, kernels, workers);
    });
  });
  module.def(
      "accumulate_factors", [](const std::vector<Sides>& batch, const std::vector<double>& keep) {
        if (keep.size() != batch.size()) throw py::value_error("each matrix needs its own decay");
        const std::vector<Operand> operands = operands_of(batch);
        each_operand(operands,
                     [&]<class T>(std::size_t k, const MatrixKernels<T>& kernels, int workers) {
                       accumulate(operands[k], T(keep[k]), kernels, workers);
                     });
      });
  module.def("rotate", [](const std::vector<Sides>& batch, bool back) {
    const std::vector<Operand> operands = operands_of(batch);
    each_operand(operands, [&](std::size_t k, const auto& kernels, int workers) {
      rotate(operands[k], back, kernels, workers);
    });
  });
}

}  // namespace downslope
