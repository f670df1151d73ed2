// Coordinate descent, on a matrix or on the columns of a working set.
#include <pybind11/native_enum.h>

#include <algorithm>
#include <functional>

#include "bindings/matrix.h"
#include "bindings/module.h"

namespace downslope {
namespace {

// A penalty on some features. `terms` has four rows: l1, l2, and the two bounds.
class BoundPenalty {
 public:
  BoundPenalty(py::array terms, Profile profile, double parameter, py::object starts)
      : terms_(terms), count_(terms.size() / 4) {
    const double* const rows = doubles(terms, 4 * count_);
    penalty_ = {profile,           parameter,         rows,    rows + count_,
                rows + 2 * count_, rows + 3 * count_, nullptr, 0};
    if (starts.is_none()) return;
    const std::int64_t* const given = checked_indices(starts, count_ + 1);
    starts_.assign(given, given + py::len(starts));
    require(!starts_.empty() && starts_.front() == 0 && std::size_t(starts_.back()) == count_ &&
            std::adjacent_find(starts_.begin(), starts_.end(), std::greater_equal{}) ==
                starts_.end());
    penalty_.starts = starts_.data(), penalty_.blocks = starts_.size() - 1;
  }
  BoundPenalty(const BoundPenalty&) = delete;

  const py::array& terms() const { return terms_; }

  // `w` is a vector, or has a row for each task.
  Coordinates on(const py::array& w, double reduction, double negligible) const {
    const std::size_t tasks = w.ndim() == 2 ? w.shape(0) : 1;
    require(tasks == 1 || (tasks > 1 && penalty_.starts && (w.flags() & py::array::c_style)));
    return {count_, tasks, penalty_, writable_doubles(w, tasks * count_), reduction, negligible};
  }

 private:
  py::array terms_;
  std::size_t count_;
  std::vector<std::int64_t> starts_;
  PenaltyTerms penalty_;
};

// The Hessian is the top left corner of `matrix`. Returns whether the descent has ended, and the
// gain of its first sweep.
py::tuple descend_on_matrix(const py::array& matrix, py::handle gradient,
                            const BoundPenalty& penalty, double reduction, double negligible,
                            const py::array& w) {
  const Coordinates problem = penalty.on(w, reduction, negligible);
  const std::size_t side = py::len(matrix);
  require(side >= problem.count);
  const MatrixQuadratic quadratic{doubles(matrix, side * side), side,
                                  writable_doubles(gradient, problem.tasks * problem.count)};
  CoordinateProgress progress;
  {
    const ReleaseGil release(16 * problem.count * problem.count);  // It takes many sweeps.
    progress = linear_kernels().descend_on_matrix(problem, quadratic);
  }
  return py::make_tuple(progress.has_ended, progress.first_gain);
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

  py::tuple descend(py::handle members, py::handle slopes, const py::array& curvatures,
                    const BoundPenalty& penalty, bool fit_intercept, double reduction,
                    double negligible, const py::array& w, py::handle change) const {
    const std::size_t count = py::len(members), rows = curvatures.size();
    require(count == 0 || rows == kind_.columns);
    const std::int64_t* const places = checked_indices(members, columns_.size());
    std::vector<Column> chosen(count);
    std::transform(places, places + count, chosen.begin(),
                   [&](std::int64_t j) { return columns_[j]; });
    const Coordinates problem = penalty.on(w, reduction, negligible);
    require(problem.count == count);
    py::array_t<double> intercepts(problem.tasks);
    const ColumnQuadratic quadratic{.is_double = kind_.is_double,
                                    .is_sparse = kind_.starts != nullptr,
                                    .fit_intercept = fit_intercept,
                                    .rows = rows,
                                    .columns = chosen.data(),
                                    .slopes = doubles(slopes, problem.tasks * rows),
                                    .curvatures = doubles(curvatures, rows),
                                    .change = writable_doubles(change, problem.tasks * rows),
                                    .intercept_changes = intercepts.mutable_data()};
    CoordinateProgress progress;
    {
      const ReleaseGil release(8 * rows * count);  // It takes many sweeps.
      progress = linear_kernels().descend_on_columns(problem, quadratic);
    }
    return py::make_tuple(intercepts, progress.first_gain);
  }

 private:
  py::list owners_;
  Matrix kind_{};
  std::vector<Column> columns_;
};

}  // namespace

void bind_working_set(py::module_& module) {
  using namespace py::literals;
  py::native_enum<Profile>(module, "Profile", "enum.Enum")
      .value("linear", Profile::linear)
      .value("minimax_concave", Profile::minimax_concave)
      .finalize();
  py::class_<BoundPenalty>(module, "PenaltyTerms")
      .def(py::init<py::array, Profile, double, py::object>(), "terms"_a,
           "profile"_a = Profile::linear, "parameter"_a = 0.0, "starts"_a = py::none())
      .def_property_readonly("terms", &BoundPenalty::terms);
  module.def("descend_on_matrix", &descend_on_matrix);
  py::class_<WorkingSet>(module, "WorkingSet")
      .def(py::init<>())
      .def("extend", &WorkingSet::extend)
      .def("descend", &WorkingSet::descend);
}

}  // namespace downslope
