// The sparse matrices of the solvers, with single passes for which SciPy would make several.
#include "bindings/module.h"
#include "bindings/solve/vectors.h"
#include "solve/block_jacobi.h"

namespace downslope {
namespace {

using Index = std::uint32_t;

// One row's entries.
struct SparseRow {
  std::size_t count;
  const Index* columns;
  const double* values;

  double times(const double* x) const {
    double sum = 0;
    for (std::size_t k = 0; k < count; ++k) sum += values[k] * x[columns[k]];
    return sum;
  }
  void add_to(double* sum, double weight) const {
    for (std::size_t k = 0; k < count; ++k) sum[columns[k]] += weight * values[k];
  }
};

// A copy of a matrix, whose indices are checked once. Its maker may then reuse the arrays.
class SparseRows {
 public:
  using Indices = py::array_t<Index, py::array::c_style | py::array::forcecast>;
  using Starts = py::array_t<std::size_t, py::array::c_style | py::array::forcecast>;
  using Values = py::array_t<double, py::array::c_style | py::array::forcecast>;

  SparseRows(std::size_t n, const Starts& starts, const Indices& columns, const Values& values)
      : n_(n), starts_(starts.data(), starts.data() + starts.size()) {
    const bool are_sound = n <= std::numeric_limits<Index>::max() && !starts_.empty() &&
                           starts_[0] == 0 && std::is_sorted(starts_.begin(), starts_.end()) &&
                           starts_.back() <= std::size_t(std::min(columns.size(), values.size()));
    if (are_sound) {
      columns_.assign(columns.data(), columns.data() + starts_.back());
      values_.assign(values.data(), values.data() + starts_.back());
    }
    if (!are_sound ||
        std::any_of(columns_.begin(), columns_.end(), [=](Index j) { return j >= n; })) {
      throw py::value_error("a sparse matrix has indices that are out of range");
    }
    check_values();
  }

  // The entries of a dense matrix that are not zero.
  explicit SparseRows(const Values& dense)
      : n_(dense.ndim() == 2 ? dense.shape(1) : 0), starts_{0} {
    if (dense.ndim() != 2 || n_ > std::numeric_limits<Index>::max()) {
      throw py::value_error("a matrix has two dimensions, and fewer than 2^32 columns");
    }
    const double* entry = dense.data();
    // One place more takes the zeros, so that the loop has no branch.
    const std::size_t count = dense.size() - std::count(entry, entry + dense.size(), 0.0);
    columns_.resize(count + 1), values_.resize(count + 1);
    for (std::size_t i = 0, k = 0; i < std::size_t(dense.shape(0)); ++i) {
      for (Index j = 0; j < n_; ++j) {
        const double value = *entry++;
        columns_[k] = j, values_[k] = value, k += value != 0 && k < count;
      }
      starts_.push_back(k);
    }
    columns_.resize(starts_.back()), values_.resize(starts_.back());
    check_values();
  }

  bool is_diagonal() const {
    for (std::size_t i = 0; i < m(); ++i) {
      for (std::size_t k = starts_[i]; k < starts_[i + 1]; ++k) {
        if (columns_[k] != i) return false;
      }
    }
    return true;
  }

  // Adds the matrix, with its rows and columns scaled, to a dense one that lies by rows.
  void add_to(py::handle dense, py::handle row_scales, py::handle column_scales) const {
    double* const sums = writable_doubles(dense, m() * n_);
    const double *const left = doubles(row_scales, m()), *const right = doubles(column_scales, n_);
    for (std::size_t i = 0; i < m(); ++i) {
      for (std::size_t k = starts_[i]; k < starts_[i + 1]; ++k) {
        sums[i * n_ + columns_[k]] += left[i] * values_[k] * right[columns_[k]];
      }
    }
  }

  std::size_t m() const { return starts_.size() - 1; }
  bool is_finite() const { return is_finite_; }
  bool has_pattern_of(const SparseRows& other) const {
    return starts_ == other.starts_ && columns_ == other.columns_;
  }

  // The row and the column of each entry.
  py::tuple coordinates() const {
    py::array_t<std::int64_t> rows(size()), columns(size());
    std::copy(columns_.begin(), columns_.end(), columns.mutable_data());
    for (std::size_t i = 0; i < m(); ++i) {
      std::fill(rows.mutable_data() + starts_[i], rows.mutable_data() + starts_[i + 1], i);
    }
    return py::make_tuple(rows, columns);
  }

  // Adds each entry to its place in `sums`.
  void scatter(py::handle places, const py::array& sums) const {
    const auto* const at =
        static_cast<const std::int64_t*>(readable(places, Element::int64, size()));
    const std::size_t count = sums.size();
    double* const out = writable_doubles(sums, count);
    for (std::size_t k = 0; k < size(); ++k) {
      if (std::size_t(at[k]) >= count) throw py::value_error("a place is out of range");
      out[at[k]] += values_[k];
    }
  }

  DoubleArray times(py::handle vector) const {
    const double* const x = doubles(vector, n_);
    return tabulate(m(), [&](std::size_t i) { return row(i).times(x); });
  }

  DoubleArray transposed_times(py::handle vector) const {
    const double* const y = doubles(vector, m());
    return sum_of_rows([&](std::size_t i) { return y[i]; });
  }

  // Jᵀ·W·J·x, for the diagonal W of `weights`, or for none.
  DoubleArray normal_times(py::handle vector, py::handle weights) const {
    const double *const x = doubles(vector, n_), *const w = doubles_or_null(weights, m());
    return sum_of_rows([&](std::size_t i) { return row(i).times(x) * (w ? w[i] : 1); });
  }

  solve::BlockJacobi normal_blocks(py::handle weights) const {
    return {m(), n_, [this](std::size_t i) { return row(i); }, doubles_or_null(weights, m())};
  }

  // As `row_sizes` of a dense matrix.
  py::tuple row_sizes(py::handle at, py::handle variable_sizes) const {
    const double *const x = doubles(at, n_), *const sizes = doubles(variable_sizes, n_);
    const auto slope = [&](std::size_t i) {
      const auto [count, columns, entries] = row(i);
      return solve::peak(count,
                         [&, c = columns, e = entries](auto k) { return e[k] * sizes[c[k]]; });
    };
    const auto terms = [&](std::size_t i) {
      const auto [count, columns, entries] = row(i);
      return solve::total(
          count, [&, c = columns, e = entries](auto k) { return std::abs(e[k] * x[c[k]]); });
    };
    return py::make_tuple(tabulate(m(), slope), tabulate(m(), terms));
  }

  // For each column: the largest magnitude among its entries, times their rows' weights.
  DoubleArray column_peaks(py::handle weights) const {
    const double* const w = doubles(weights, m());
    DoubleArray result = tabulate(n_, [](std::size_t) { return 0; });
    double* const peaks = result.mutable_data();
    for (std::size_t i = 0; i < m(); ++i) {
      for (std::size_t k = starts_[i]; k < starts_[i + 1]; ++k) {
        peaks[columns_[k]] = std::max(peaks[columns_[k]], std::abs(values_[k] * w[i]));
      }
    }
    return result;
  }

  std::size_t size() const { return values_.size(); }

 private:
  void check_values() { is_finite_ = std::isfinite(solve::norm(values_)); }
  const double* values() const { return values_.data(); }
  SparseRow row(std::size_t i) const {
    return {starts_[i + 1] - starts_[i], columns_.data() + starts_[i], values() + starts_[i]};
  }
  template <class Weight>
  DoubleArray sum_of_rows(Weight weight) const {
    DoubleArray result = tabulate(n_, [](std::size_t) { return 0; });
    double* const sums = result.mutable_data();
    const ReleaseGil release(size());
    for (std::size_t i = 0; i < m(); ++i) row(i).add_to(sums, weight(i));
    return result;
  }

  std::size_t n_;
  std::vector<std::size_t> starts_;
  std::vector<Index> columns_;
  solve::Vector values_;
  bool is_finite_ = false;
};

}  // namespace

void bind_sparse(py::module_& module) {
  using Blocks = solve::BlockJacobi;
  py::class_<Blocks>(module, "BlockJacobi")
      .def("diagonal",
           [](const Blocks& self) {
             return tabulate(self.size(), [&](std::size_t j) { return self.diagonal(j); });
           })
      .def("factorize",
           [](Blocks& self, py::handle added) { self.factorize(doubles(added, self.size())); })
      .def("solve", [](const Blocks& self, py::handle vector) {
        DoubleArray x = to_numpy(doubles(vector, self.size()), self.size());
        self.solve(x.mutable_data());
        return x;
      });
  using Self = SparseRows;
  py::class_<Self>(module, "SparseRows")
      .def(py::init<std::size_t, const Self::Starts&, const Self::Indices&, const Self::Values&>())
      .def(py::init<const Self::Values&>())
      .def_property_readonly("rows", &Self::m)
      .def_property_readonly("size", &Self::size)
      .def("is_diagonal", &Self::is_diagonal)
      .def("add_to", &Self::add_to)
      .def("is_finite", &Self::is_finite)
      .def("has_pattern_of", &Self::has_pattern_of)
      .def("coordinates", &Self::coordinates)
      .def("scatter", &Self::scatter)
      .def("times", &Self::times)
      .def("transposed_times", &Self::transposed_times)
      .def("normal_times", &Self::normal_times)
      .def("normal_blocks", &Self::normal_blocks)
      .def("row_sizes", &Self::row_sizes)
      .def("column_peaks", &Self::column_peaks);
}

}  // namespace downslope
