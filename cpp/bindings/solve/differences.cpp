// Finite differences of a Python function.
#include "solve/differences.h"

#include "bindings/module.h"
#include "bindings/solve/vectors.h"
#include "solve/sparsity.h"

namespace downslope {
namespace {

// A parallel map gets at most so many points at once, since each is a copy of x.
constexpr std::size_t kPointsPerMap = 512;

void read_values(py::handle result, std::size_t m, double* values) {
  if (m == 1 && PyFloat_Check(result.ptr())) {
    *values = PyFloat_AS_DOUBLE(result.ptr());
  } else {
    std::copy_n(doubles(result, m), m, values);
  }
}

// Calls the function on `count` points, and hands each result to `read`. `function` takes one
// point. `map`, unless it is None, takes a list of them and returns one.
template <class MakePoint, class Read>
void call_on_points(py::handle function, py::handle map, std::size_t count, MakePoint point,
                    Read read) {
  for (std::size_t first = 0, share = 1; first < count; first += share) {
    if (map.is_none()) {
      read(first, call_python(function, point(first)));
      continue;
    }
    share = std::min(kPointsPerMap, count - first);
    py::list points;
    for (std::size_t k = 0; k < share; ++k) points.append(point(first + k));
    const py::list results = call_python(map, points);
    for (std::size_t k = 0; k < share; ++k) read(first + k, py::object(results[k]));
  }
}

using Probes = std::vector<solve::Probe>;

// The probes that can share a call. The two sides of a variable follow each other.
std::vector<Probes> by_colour(const Probes& probes, const solve::Sparsity& pattern) {
  std::vector<Probes> groups(2 * pattern.colour_count);
  for (std::size_t k = 0; k < probes.size(); ++k) {
    const bool is_second = k && probes[k - 1].variable == probes[k].variable;
    groups[2 * pattern.colours[probes[k].variable] + is_second].push_back(probes[k]);
  }
  std::erase_if(groups, [](const Probes& group) { return group.empty(); });
  return groups;
}

struct BoundDifferences : solve::Differences {
  using Differences::Differences;
  bool is_in_use = false;

  DoubleArray of(py::handle function, py::handle map, py::handle x, const py::array& values,
                 double eps) {
    const InUse guard(is_in_use);
    const std::size_t n = size(), m = values.size();
    const double* const centre = doubles(x, n);
    const auto evaluate = [&](const Probes& probes) {
      const auto point = [&](std::size_t k) {
        DoubleArray moved = to_numpy(centre, n);
        moved.mutable_data()[probes[k].variable] = probes[k].target;
        return moved;
      };
      call_on_points(function, map, probes.size(), point, [&](std::size_t k, py::handle result) {
        read_values(result, m, probes[k].values);
      });
    };
    DoubleArray rows({n, m});
    take({centre, doubles(values, m), m, eps, evaluate}, rows.mutable_data());
    return rows;
  }

  // The entries of the pattern, in its order.
  DoubleArray of_sparse(py::handle function, py::handle map, py::handle x, py::handle values,
                        double eps, const solve::Sparsity& pattern) {
    const InUse guard(is_in_use);
    const std::size_t n = size(), m = pattern.m;
    if (pattern.colours.size() != n) throw py::value_error("the pattern has another width");
    const double *const centre = doubles(x, n), *const at_x = doubles(values, m);
    const std::size_t *const starts = pattern.starts.data(), *const rows = pattern.rows.data();
    const auto evaluate = [&](const Probes& probes) {
      const std::vector<Probes> groups = by_colour(probes, pattern);
      const auto point = [&](std::size_t k) {
        DoubleArray moved = to_numpy(centre, n);
        double* const entries = moved.mutable_data();
        for (const solve::Probe& probe : groups[k]) entries[probe.variable] = probe.target;
        return moved;
      };
      call_on_points(function, map, groups.size(), point, [&](std::size_t k, py::handle result) {
        const double* const moved = doubles(result, m);
        for (const auto& [i, target, out] : groups[k]) {
          std::transform(rows + starts[i], rows + starts[i + 1], out,
                         [=](std::size_t row) { return moved[row]; });
        }
      });
    };
    const DoubleArray by_entry = tabulate(starts[n], [&](std::size_t k) { return at_x[rows[k]]; });
    DoubleArray entries(starts[n]);
    take({centre, at_x, m, eps, evaluate, starts, by_entry.data()}, entries.mutable_data());
    return entries;
  }
};

using Indices = py::array_t<std::size_t, py::array::c_style | py::array::forcecast>;

solve::Sparsity checked_sparsity(std::size_t m, const Indices& indptr, const Indices& indices) {
  std::vector<std::size_t> starts(indptr.data(), indptr.data() + indptr.size());
  std::vector<std::size_t> rows(indices.data(), indices.data() + indices.size());
  const bool is_sound = m < std::size_t(PY_SSIZE_T_MAX) && !starts.empty() && starts[0] == 0 &&
                        starts.back() == rows.size() &&
                        std::is_sorted(starts.begin(), starts.end()) &&
                        std::all_of(rows.begin(), rows.end(), [=](auto row) { return row < m; });
  if (!is_sound) throw py::value_error("the sparsity pattern has indices that are out of range");
  return {m, std::move(starts), std::move(rows)};
}

}  // namespace

void bind_differences(py::module_& module) {
  py::class_<solve::Sparsity>(module, "Sparsity")
      .def(py::init(&checked_sparsity))
      .def_property_readonly("colours", [](const solve::Sparsity& self) {
        return Indices(self.colours.size(), self.colours.data());
      });
  using Self = BoundDifferences;
  py::class_<Self>(module, "Differences")
      .def(py::init([](std::size_t n, py::handle lower, py::handle upper, bool may_go_forward,
                       py::handle absolute, py::handle relative) {
        return new Self(bounds_of(n, lower, upper), may_go_forward, doubles_or_null(absolute, n),
                        doubles_or_null(relative, n));
      }))
      .def("of", &Self::of)
      .def("of_sparse", &Self::of_sparse)
      .def("set_scales",
           [](Self& self, py::handle scales) {
             self.set_scales(doubles_or_null(scales, self.size()));
           })
      .def("set_noise", &Self::set_noise)
      .def("go_central", &Self::go_central)
      .def("noise", &Self::noise)
      .def("lengths",
           [](const Self& self, py::handle at) {
             const double* const x = doubles(at, self.size());
             return tabulate(self.size(), [&](std::size_t i) { return self.length(i, x[i]); });
           })
      .def("central_steps",
           [](const Self& self, py::handle at, double eps) {
             const double* const x = doubles(at, self.size());
             return tabulate(self.size(),
                             [&](std::size_t i) { return self.central_step(i, x[i], eps); });
           })
      .def_property_readonly("curvatures",
                             [](const Self& self) { return to_numpy(self.curvatures()); })
      .def_property_readonly("was_forward", &Self::was_forward)
      .def_property_readonly("suspects_noise", &Self::suspects_noise);
}

}  // namespace downslope
