// A checked data matrix, and the loss on it.
#pragma once

#include <memory>

#include "bindings/arrays.h"
#include "linear/linear_api.h"

namespace downslope {

class BoundMatrix {
 public:
  // `indices` and `starts` are None for dense values of shape (rows, columns).
  BoundMatrix(py::array values, py::object indices, py::object starts, std::size_t rows,
              std::size_t columns);

  Defect defect() const { return defect_; }
  const py::array& squared_norms() const { return squared_norms_; }
  const Matrix& matrix() const;  // Raises unless it is free of defects.
  // A view of a dense matrix, which lies by column. Its `squared_norms` are those of the columns.
  BoundMatrix transposed() const;

  Subset subset(py::handle rows) const;  // None is all rows.
  Centre centre(py::handle means, py::handle columns) const;
  // How many workers pay for `rows` rows, if each has to add up `total` numbers of its own.
  int workers(std::size_t rows, std::size_t total, std::size_t outputs = 1) const;

 private:
  py::tuple owners_;
  py::array squared_norms_;
  Matrix matrix_{};
  Defect defect_;
};

class BoundTargets {
 public:
  // `y` has one entry for each row, or one for each row and output. `offsets` may be None.
  BoundTargets(const std::string& loss, double parameter, std::size_t outputs, py::array y,
               py::array weights, py::object offsets);

  const Targets& targets() const { return targets_; }

 private:
  py::tuple owners_;
  Targets targets_;
};

class BoundDataTerm {
 public:
  BoundDataTerm(py::object matrix, py::object targets);
  BoundDataTerm(const BoundMatrix& matrix,
                std::size_t outputs);  // For passes that read no targets.

  const BoundMatrix& x() const { return *x_; }
  const DataTerm& data() const { return data_; }
  std::size_t model_size() const { return data_.outputs * (data_.x.columns + 1); }
  std::size_t slope_count() const { return data_.outputs * data_.x.rows; }
  std::size_t scratch_size(int workers, bool totals) const {
    return workers * scores_room(data_) + (totals ? (workers - 1) * model_size() : 0);
  }

 private:
  py::tuple owners_;
  const BoundMatrix* x_;
  DataTerm data_;
};

inline std::unique_ptr<double[]> uninitialized(std::size_t size) {
  return std::unique_ptr<double[]>(new double[size]);
}

inline void require(bool condition) {
  if (!condition) throw py::value_error("a kernel was given arguments that do not go together");
}

// The entries of an int64 array. Raises IndexError unless all are below `limit`.
std::int64_t* checked_indices(py::handle array, std::size_t limit);

}  // namespace downslope
