// Gram matrices, and the solvers that factorize them.
#include <pybind11/stl.h>

#include <algorithm>

#include "bindings/matrix.h"
#include "bindings/module.h"
#include "linear/second_order_api.h"

namespace downslope {

NewtonSystem::~NewtonSystem() = default;
InteriorPoint::~InteriorPoint() = default;

namespace {

void mirror(double* matrix, std::size_t n) {
  constexpr std::size_t kBand = 16;  // Rows, whose cache lines are used up while they are there.
  for (std::size_t top = 0; top < n; top += kBand) {
    for (std::size_t j = top + 1; j < n; ++j) {
      for (std::size_t i = top; i < std::min(j, top + kBand); ++i)
        matrix[j * n + i] = matrix[i * n + j];
    }
  }
}

// The whole symmetric matrix. `extra` has the shape (rows, extras).
py::array cross_products(const BoundMatrix& bound, py::handle rows, py::handle weights,
                         py::handle means, py::handle centred, const py::array& extra) {
  const Matrix& x = bound.matrix();
  require(extra.ndim() == 2);
  const std::size_t extras = extra.shape(1), n = x.columns + extras + 1;
  py::array_t<double> out({n, n});
  const Subset subset = bound.subset(rows);
  const CrossProducts job{x,
                          subset,
                          doubles(weights, subset.count),
                          bound.centre(means, centred),
                          nullptr,
                          doubles(extra, x.rows * extras),
                          extras,
                          false,
                          1,
                          out.mutable_data()};
  const ReleaseGil release(subset.count * n);
  second_order_kernels().cross_products(job);
  mirror(job.out, n);
  return out;
}

double solve_positive(const py::array& matrix, const py::array& rights) {
  require(rights.ndim() == 2 && (rights.flags() & py::array::c_style));
  const std::size_t count = rights.shape(0), n = rights.shape(1);
  double *const a = writable_doubles(matrix, n * n), *const b = writable_doubles(rights, count * n);
  const ReleaseGil release(n * n);
  return second_order_kernels().solve_positive(a, n, b, count);
}

// `given` is fit_intercept, the centre's means and columns, and the means, spread and l2.
Features features_of(const BoundDataTerm& term, const py::tuple& given) {
  require(given.size() == 6);
  const std::size_t n = term.data().x.columns;
  return {given[0].cast<bool>(), term.x().centre(given[1], given[2]), doubles(given[3], n),
          doubles(given[4], n), doubles(given[5], n)};
}

class BoundNewtonSystem {
 public:
  BoundNewtonSystem(py::object term, py::tuple features)
      : owners_(py::make_tuple(term, features)),
        term_(term.cast<const BoundDataTerm&>()),
        system_(second_order_kernels().make_newton_system(term_.data(),
                                                          features_of(term_, features))) {}

  void use_diagonal(py::handle weights, double share, double damping, py::object free) {
    system_->use_diagonal(doubles(weights, term_.data().outputs), share, damping,
                          vector_or_null(free));
    free_ = free;
  }

  // `add_up` is None, or takes this rank's array and returns the sum over all ranks.
  void measure(py::handle slopes, py::handle curvatures, py::handle leverage, double count,
               double offset, double damping, bool keeps_blocks, py::handle add_up) {
    const auto call = [](void* context, double* sums, std::size_t n) {
      const HoldGil hold;
      const py::object total =
          call_python(*static_cast<py::handle*>(context), py::array_t<double>(n, sums));
      std::copy_n(doubles(total, n), n, sums);
    };
    const Measurement job{doubles(slopes, term_.slope_count()),
                          doubles_or_null(curvatures, term_.slope_count()),
                          doubles_or_null(leverage, term_.data().rows),
                          count,
                          offset,
                          damping,
                          keeps_blocks,
                          add_up.is_none() ? nullptr : +call,
                          &add_up};
    require(job.curvatures || term_.data().loss == kSoftmax);
    const ReleaseGil release(term_.data().x.stored * term_.data().outputs);
    system_->measure(job);
  }

  void factorize(double damping, py::handle free) {
    const double* const marks = vector_or_null(free);
    const ReleaseGil release(term_.model_size() * term_.data().x.columns);
    system_->factorize(damping, marks);
  }

  py::array solve(py::handle right, bool is_symmetric) const {
    py::array_t<double> out(term_.model_size());
    const double* const from = doubles(right, term_.model_size());
    double* const to = out.mutable_data();
    const ReleaseGil release(term_.model_size());
    system_->solve(from, is_symmetric, to);
    return out;
  }

  void regularize(py::handle v, double damping, py::handle free, py::handle image) const {
    const double *const from = doubles(v, term_.model_size()), *const marks = vector_or_null(free);
    double* const to = writable_doubles(image, term_.model_size());
    const ReleaseGil release(term_.model_size());
    system_->regularize(from, damping, marks, to);
  }

  bool is_exact() const { return system_->is_exact(); }
  double least_eigenvalue() const { return system_->least_eigenvalue(); }

  py::tuple block(std::size_t output, double damping) const {
    const std::size_t n = term_.data().x.columns;
    require(output < term_.data().outputs);
    py::array_t<double> matrix({n, n}), means(n);
    const double weight =
        system_->block(output, damping, matrix.mutable_data(), means.mutable_data());
    require(weight != 0);
    return py::make_tuple(matrix, means, weight);
  }

 private:
  const double* vector_or_null(py::handle v) const {
    return doubles_or_null(v, term_.model_size());
  }

  py::object owners_, free_;
  const BoundDataTerm& term_;
  std::unique_ptr<NewtonSystem> system_;
};

class BoundInteriorPoint {
 public:
  BoundInteriorPoint(py::object bound, py::tuple features, py::handle l1, py::object model,
                     double scale)
      : owners_(py::make_tuple(bound, features, model)), term_(bound.cast<const BoundDataTerm&>()) {
    const DataTerm& data = term_.data();
    require(data.outputs == 1 && data.rows > 0);
    method_.reset(second_order_kernels().make_interior_point(
        data, features_of(term_, features), doubles(l1, data.x.columns),
        writable_doubles(model, term_.model_size()), scale));
  }

  std::pair<double, double> advance() {
    const ReleaseGil release(term_.data().x.stored * 8);
    const InteriorProgress progress = method_->advance();
    return {progress.objective, progress.gap};
  }

  double finish(py::handle duals) {
    double* const to = writable_doubles(duals, term_.data().rows);
    const ReleaseGil release(term_.data().x.stored);
    return method_->finish(to);
  }

 private:
  py::object owners_;
  const BoundDataTerm& term_;
  std::unique_ptr<InteriorPoint> method_;
};

}  // namespace

void bind_second_order(py::module_& module) {
  module.def("cross_products", &cross_products);
  module.def("solve_positive", &solve_positive);
  py::class_<BoundNewtonSystem>(module, "NewtonSystem")
      .def(py::init<py::object, py::tuple>())
      .def("use_diagonal", &BoundNewtonSystem::use_diagonal)
      .def("measure", &BoundNewtonSystem::measure)
      .def("factorize", &BoundNewtonSystem::factorize)
      .def("solve", &BoundNewtonSystem::solve)
      .def("regularize", &BoundNewtonSystem::regularize)
      .def("is_exact", &BoundNewtonSystem::is_exact)
      .def("least_eigenvalue", &BoundNewtonSystem::least_eigenvalue)
      .def("block", &BoundNewtonSystem::block);
  py::class_<BoundInteriorPoint>(module, "InteriorPoint")
      .def(py::init<py::object, py::tuple, py::handle, py::object, double>())
      .def("advance", &BoundInteriorPoint::advance)
      .def("finish", &BoundInteriorPoint::finish);
}

}  // namespace downslope
