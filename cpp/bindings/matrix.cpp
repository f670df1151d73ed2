#include "bindings/matrix.h"

#include <pybind11/native_enum.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "bindings/module.h"
#include "kernels/loss_api.h"
#include "runtime/threads.h"

namespace downslope {
namespace {

py::array moments(const BoundMatrix& bound, py::handle weights, py::handle shift) {
  const Matrix& x = bound.matrix();
  const int workers = x.by_column ? 1 : bound.workers(x.rows, 3 * x.columns);
  py::array_t<double> sums({std::size_t(workers), std::size_t{3}, x.columns});
  const double *const shares = doubles(weights, x.rows), *const origin = doubles(shift, x.columns);
  double* const out = sums.mutable_data();
  const ReleaseGil release(x.stored);
  std::fill_n(out, 3 * x.columns * workers, 0.0);
  linear_kernels().moments(x, shares, origin, out, workers);
  return sums;
}

// Adds to sums of shape (3, columns), at a cost that follows the entries and not the columns.
void add_moments(const BoundMatrix& bound, py::handle weights, py::handle shift, py::handle sums) {
  const Matrix& x = bound.matrix();
  const double *const shares = doubles(weights, x.rows), *const origin = doubles(shift, x.columns);
  double* const out = writable_doubles(sums, 3 * x.columns);
  const ReleaseGil release(x.stored);
  linear_kernels().moments(x, shares, origin, out, 1);
}

py::array row_norms(const BoundMatrix& bound, py::handle factors, py::handle means) {
  const Matrix& x = bound.matrix();
  py::array_t<double> norms(x.rows);
  const double *const scales = doubles(factors, x.columns), *const origin =
                                                                doubles(means, x.columns);
  double* const out = norms.mutable_data();
  const ReleaseGil release(x.stored);
  linear_kernels().row_norms(x, scales, origin, out);
  return norms;
}

}  // namespace

std::int64_t* checked_indices(py::handle array, std::size_t limit) {
  const std::size_t count = py::len(array);
  auto* const indices = static_cast<std::int64_t*>(writable(array, Element::int64, count));
  if (std::any_of(indices, indices + count, [=](std::size_t i) { return i >= limit; })) {
    throw py::index_error("a kernel was given an index out of range");
  }
  return indices;
}

BoundMatrix::BoundMatrix(py::array values, py::object indices, py::object starts, std::size_t rows,
                         std::size_t columns)
    : owners_(py::make_tuple(values, indices, starts)), squared_norms_(py::array_t<double>(rows)) {
  Matrix& x = matrix_;
  x.is_double = element_of(values) == Element::float64;
  x.rows = rows;
  x.columns = columns;
  x.stored = values.size();
  if (starts.is_none()) {
    const py::ssize_t item = values.itemsize();
    if (element_of(values) != real_element(x.is_double) || !is_aligned(values) ||
        values.ndim() != 2 || std::size_t(values.shape(0)) != rows ||
        std::size_t(values.shape(1)) != columns ||
        (rows > 0 && columns > 1 && values.strides(1) != item) ||
        (rows > 1 && values.strides(0) % item != 0)) {
      throw py::value_error("a kernel was given a matrix of the wrong shape, dtype or layout");
    }
    x.values = values.data();
    x.stride = values.strides(0) / item;
  } else {
    x.wide_indices = element_of(starts) == Element::int64;
    const Element index = x.wide_indices ? Element::int64 : Element::int32;
    x.values = readable(values, real_element(x.is_double), x.stored);
    x.indices = readable(indices, index, x.stored);
    x.starts = readable(starts, index, rows + 1);
  }
  const int count = workers(rows, columns / 64);
  std::vector<std::uint64_t> seen(x.starts ? count * (columns / 64 + 1) : 0);
  double* const norms = writable_doubles(squared_norms_, rows);
  const ReleaseGil release(x.stored);
  defect_ = linear_kernels().survey(x, norms, seen.data(), count);
}

const Matrix& BoundMatrix::matrix() const {
  if (defect_ != Defect::none) throw py::value_error("the matrix is malformed");
  return matrix_;
}

BoundMatrix BoundMatrix::transposed() const {
  require(!matrix_.starts && !matrix_.by_column);
  BoundMatrix other = *this;
  std::swap(other.matrix_.rows, other.matrix_.columns);
  other.matrix_.by_column = true;
  return other;
}

Subset BoundMatrix::subset(py::handle rows) const {
  if (rows.is_none()) return {nullptr, matrix_.rows};
  return {checked_indices(rows, matrix_.rows), py::len(rows)};
}

Centre BoundMatrix::centre(py::handle means, py::handle columns) const {
  if (py::len(columns) == 0) return {};
  return {doubles(means, matrix_.columns), checked_indices(columns, matrix_.columns),
          py::len(columns)};
}

int BoundMatrix::workers(std::size_t rows, std::size_t total, std::size_t outputs) const {
  const double work = (double(matrix_.stored) / std::max<double>(matrix_.rows, 1) + 8) * rows;
  const int threads = workers_for(std::size_t(work * std::sqrt(outputs) / 4));
  return int(std::clamp<double>(work / (total + 1), 1, threads));
}

BoundTargets::BoundTargets(const std::string& loss, double parameter, std::size_t outputs,
                           py::array y, py::array weights, py::object offsets)
    : owners_(py::make_tuple(y, weights, offsets)) {
  const LossKernels& losses = loss_kernels();
  const std::size_t rows = weights.size();
  const bool by_output = outputs == 1 || y.ndim() == 2;
  targets_ = {loss == "softmax" ? kSoftmax : find_by_name(losses.losses, losses.loss_count, loss),
              parameter,
              rows,
              outputs,
              by_output,
              doubles(y, by_output ? rows * outputs : rows),
              doubles(weights, rows),
              doubles_or_null(offsets, rows * outputs)};
  const auto is_class = [=](double label) { return label >= 0 && label < double(outputs); };
  if (outputs == 0 ||
      (targets_.loss == kSoftmax && !std::all_of(targets_.y, targets_.y + rows, is_class))) {
    throw py::value_error("a class number is out of range");
  }
}

BoundDataTerm::BoundDataTerm(py::object matrix, py::object targets)
    : owners_(py::make_tuple(matrix, targets)),
      x_(&matrix.cast<const BoundMatrix&>()),
      data_{targets.cast<const BoundTargets&>().targets(), x_->matrix()} {
  require(data_.rows == data_.x.rows);
}

BoundDataTerm::BoundDataTerm(const BoundMatrix& matrix, std::size_t outputs)
    : x_(&matrix), data_{{}, matrix.matrix()} {
  require(outputs > 0);
  data_.outputs = outputs;
}

// Replaces each index by its rank among the distinct ones, and returns those in their order.
static py::array renumber(py::handle listed, std::size_t columns) {
  const std::size_t count = py::len(listed);
  auto* const indices = static_cast<std::int64_t*>(writable(listed, Element::int64, count));
  checked_indices(listed, columns);
  std::vector<std::uint64_t> is_used(columns / 64 + 1);
  for (std::size_t at = 0; at < count; ++at) is_used[indices[at] / 64] |= 1ull << indices[at] % 64;
  std::vector<std::int64_t> before(is_used.size()), used;
  for (std::size_t word = 0; word < is_used.size(); ++word) {
    before[word] = std::int64_t(used.size());
    for (std::uint64_t bits = is_used[word]; bits; bits &= bits - 1)
      used.push_back(std::int64_t(64 * word) + std::countr_zero(bits));
  }
  for (std::size_t at = 0; at < count; ++at) {
    const std::int64_t word = indices[at] / 64, bit = indices[at] % 64;
    indices[at] = before[word] + std::popcount(is_used[word] & ((1ull << bit) - 1));
  }
  return py::array_t<std::int64_t>(used.size(), used.data());
}

void bind_matrix(py::module_& module) {
  module.def("renumber", &renumber);
  py::native_enum<Defect>(module, "Defect", "enum.Enum")
      .value("none", Defect::none)
      .value("row_starts", Defect::row_starts)
      .value("column_index", Defect::column_index)
      .value("not_finite", Defect::not_finite)
      .value("repeated_column", Defect::repeated_column)
      .finalize();

  py::class_<BoundMatrix>(module, "Matrix")
      .def(py::init<py::array, py::object, py::object, std::size_t, std::size_t>())
      .def_property_readonly("defect", &BoundMatrix::defect)
      .def_property_readonly("squared_norms", &BoundMatrix::squared_norms)
      .def("moments", &moments)
      .def("add_moments", &add_moments)
      .def("row_norms", &row_norms)
      .def("transposed", &BoundMatrix::transposed);
}

}  // namespace downslope
