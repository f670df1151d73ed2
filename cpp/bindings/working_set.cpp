// The columns on which coordinate descent works.
#include <algorithm>

#include "bindings/matrix.h"
#include "bindings/module.h"

namespace downslope {
namespace {

// A Cholesky factor of this many columns takes 34 MB and about a second. Beyond it, sweeps go on.
constexpr std::size_t kLargestSupport = 2048;

class WorkingSet {
 public:
  // Each row of `transposed` becomes a column. All must be of one kind.
  void extend(py::object transposed) {
    const Matrix& x = transposed.cast<const BoundMatrix&>().matrix();
    if (owners_.empty()) kind_ = x;
    require(!x.wide_indices && x.columns == kind_.columns && x.is_double == kind_.is_double &&
            !x.starts == !kind_.starts);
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
        columns_.push_back({values + item * x.row_stride * std::ptrdiff_t(j), nullptr, x.columns});
      }
    }
  }

  // `penalty` has four rows, with an entry for each member: l1, l2, and the lower and upper bounds.
  py::tuple descend(py::handle members, py::handle slopes, py::handle curvatures,
                    py::handle penalty, bool fit_intercept, double reduction, double negligible,
                    py::handle w, const py::array& change) const {
    const std::size_t count = py::len(members), rows = change.size();
    require(count == 0 || rows == kind_.columns);
    const std::int64_t* const places = checked_indices(members, columns_.size());
    std::vector<Column> chosen(count);
    std::transform(places, places + count, chosen.begin(),
                   [&](std::int64_t j) { return columns_[j]; });
    const std::size_t largest = std::min(count, kLargestSupport), side = largest + kFactorPadding;
    const auto row_scratch = uninitialized(kGramBlock * rows), factor = uninitialized(side * side);
    const auto column_scratch = uninitialized((kExtrapolationDepth + 6) * count);
    std::vector<std::size_t> lists(2 * count);
    const double* const terms = doubles(penalty, 4 * count);
    const Quadratic problem{.is_double = kind_.is_double,
                            .is_sparse = kind_.starts != nullptr,
                            .fit_intercept = fit_intercept,
                            .rows = rows,
                            .count = count,
                            .columns = chosen.data(),
                            .slopes = doubles(slopes, rows),
                            .curvatures = doubles(curvatures, rows),
                            .l1 = terms,
                            .l2 = terms + count,
                            .lower = terms + 2 * count,
                            .upper = terms + 3 * count,
                            .w = writable_doubles(w, count),
                            .change = writable_doubles(change, rows),
                            .reduction = reduction,
                            .negligible = negligible,
                            .largest_support = largest,
                            .row_scratch = row_scratch.get(),
                            .column_scratch = column_scratch.get(),
                            .factor = factor.get(),
                            .lists = lists.data()};
    CoordinateProgress progress;
    {
      const ReleaseGil release(kExtrapolationDepth * rows * count);  // It takes many sweeps.
      progress = linear_kernels().descend_coordinates(problem);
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
  py::class_<WorkingSet>(module, "WorkingSet")
      .def(py::init<>())
      .def("extend", &WorkingSet::extend)
      .def("descend", &WorkingSet::descend);
}

}  // namespace downslope
