// Coordinate descent, on a matrix or on the columns of a working set.
#include <algorithm>

#include "bindings/matrix.h"
#include "bindings/module.h"

namespace downslope {
namespace {

// `penalty` has four rows, with an entry for each coordinate: l1, l2, and the two bounds.
Coordinates coordinates_of(py::handle penalty, py::handle w, double reduction, double negligible) {
  const std::size_t n = py::len(w);
  const double* const terms = doubles(penalty, 4 * n);
  return {n,         terms,     terms + n, terms + 2 * n, terms + 3 * n, writable_doubles(w, n),
          reduction, negligible};
}

// The Hessian is the top left corner of `matrix`. Returns whether the descent has ended.
bool descend_on_matrix(const py::array& matrix, py::handle gradient, py::handle penalty,
                       double reduction, double negligible, py::handle w) {
  const Coordinates problem = coordinates_of(penalty, w, reduction, negligible);
  const std::size_t side = py::len(matrix);
  require(side >= problem.count);
  const MatrixQuadratic quadratic{doubles(matrix, side * side), side,
                                  writable_doubles(gradient, problem.count)};
  const ReleaseGil release(16 * problem.count * problem.count);  // It takes many sweeps.
  return linear_kernels().descend_on_matrix(problem, quadratic).has_ended;
}

class WorkingSet {
 public:
  // Each row of `transposed` becomes a column. All must be of one kind.
  void extend(py::object transposed) {
    const Matrix& x = transposed.cast<const BoundMatrix&>().matrix();
    if (owners_.empty()) kind_ = x;
    require(!x.wide_indices && !x.by_column && x.columns == kind_.columns &&
            x.is_double == kind_.is_double && !x.starts == !kind_.starts);
    owners_.append(transposed);
    const auto* const values = static_cast<const char*>(x.values);
    const auto* const starts = static_cast<const std::int32_t*>(x.starts);
    const std::ptrdiff_t item = x.is_double ? sizeof(double) : sizeof(float);
    for (std::size_t j = 0; j < x.rows; ++j) {
      if (starts) {
        columns_.push_back({values + item * starts[j],
                            static_cast<const std::int32_t*>(x.indices) + starts[j],
                            std::size_t(starts[j + 1] - starts[j])});
      } else {
        columns_.push_back({values + item * x.stride * std::ptrdiff_t(j), nullptr, x.columns});
      }
    }
  }

  py::tuple descend(py::handle members, py::handle slopes, py::handle curvatures,
                    py::handle penalty, bool fit_intercept, double reduction, double negligible,
                    py::handle w, const py::array& change) const {
    const std::size_t count = py::len(members), rows = change.size();
    require(count == 0 || rows == kind_.columns);
    const std::int64_t* const places = checked_indices(members, columns_.size());
    std::vector<Column> chosen(count);
    std::transform(places, places + count, chosen.begin(),
                   [&](std::int64_t j) { return columns_[j]; });
    const Coordinates problem = coordinates_of(penalty, w, reduction, negligible);
    require(problem.count == count);
    const ColumnQuadratic quadratic{.is_double = kind_.is_double,
                                    .is_sparse = kind_.starts != nullptr,
                                    .fit_intercept = fit_intercept,
                                    .rows = rows,
                                    .columns = chosen.data(),
                                    .slopes = doubles(slopes, rows),
                                    .curvatures = doubles(curvatures, rows),
                                    .change = writable_doubles(change, rows)};
    CoordinateProgress progress;
    {
      const ReleaseGil release(8 * rows * count);  // It takes many sweeps.
      progress = linear_kernels().descend_on_columns(problem, quadratic);
    }
    return py::make_tuple(progress.intercept_change, progress.first_gain);
  }

 private:
  py::list owners_;
  Matrix kind_{};
  std::vector<Column> columns_;
};

}  // namespace

void bind_working_set(py::module_& module) {
  module.def("descend_on_matrix", &descend_on_matrix);
  py::class_<WorkingSet>(module, "WorkingSet")
      .def(py::init<>())
      .def("extend", &WorkingSet::extend)
      .def("descend", &WorkingSet::descend);
}

}  // namespace downslope
