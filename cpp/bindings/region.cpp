#include "bindings/region.h"

#include <pybind11/native_enum.h>
#include <pybind11/stl.h>

#include "bindings/module.h"
#include "runtime/threads.h"

namespace downslope {

BoundRegion::BoundRegion(SetKind kind, const py::array& like, std::optional<int> axis, double size,
                         const py::object& normal, const py::object& lower, const py::object& upper)
    : layout_(like), arrays_(py::make_tuple(normal, lower, upper)) {
  const bool is_double = layout_.element() == Element::float64;
  const std::size_t count = layout_.size();
  if (layout_.element() != real_element(is_double)) throw py::type_error("not a float array");
  region_ = {kind, is_double, 1, count, 1, size, nullptr, {}};

  if (kind == SetKind::halfspace || kind == SetKind::hyperplane) {
    region_.normal = static_cast<const double*>(readable(normal, Element::float64, count));
  } else if (kind == SetKind::box && py::isinstance<py::array>(lower)) {
    region_.bounds = {true, 0, 0, readable(lower, layout_.element(), count),
                      readable(upper, layout_.element(), count)};
  } else if (kind == SetKind::box) {
    region_.bounds = {true, lower.cast<double>(), upper.cast<double>(), nullptr, nullptr};
  } else if (axis) {
    const auto& shape = layout_.shape();
    region_.length = shape.at(*axis);
    for (int d = 0; d < int(shape.size()); ++d) {
      if (d != *axis)
        ((d < *axis) == layout_.c_order() ? region_.outer : region_.inner) *= shape[d];
    }
  }
}

py::object BoundRegion::project(py::handle x, py::handle out) const {
  const auto fits = [&](py::handle object) {
    if (!is_plain_array(object)) return false;
    const auto array = py::reinterpret_borrow<py::array>(object);
    return layout_.matches(array) && is_aligned(array);
  };
  if (!fits(x) || !(out.is_none() || fits(out))) return py::none();
  const auto source = py::reinterpret_borrow<py::array>(x);
  auto target = out.is_none() ? layout_.allocate() : py::reinterpret_borrow<py::array>(out);
  const void* const from = source.data();
  if (!target.writeable() || (from != target.data() && Extent(source).overlaps(Extent(target)))) {
    return py::none();
  }
  void* const to = target.mutable_data();

  // One line is checked before it is written. Several must all be checked before any is.
  const bool look_first = !out.is_none() && region_.outer * region_.inner > 1;
  bool finite;
  {
    const ReleaseGil release(layout_.size());
    Workspace workspace;
    finite =
        (!look_first || project_kernels().all_finite(from, layout_.size(), region_.is_double)) &&
        downslope::project(region_, from, to, nullptr, 0, workspace);
  }
  if (!finite) {
    throw py::value_error("x has NaN or infinite entries, or overflows: it has no nearest point");
  }
  return target;
}

bool project(const Region& region, const void* x, void* out, const void* metric, double threshold,
             Workspace& workspace) {
  const ProjectKernels& kernels = project_kernels();
  const int workers = workers_for(region.outer * region.length * region.inner);
  const std::size_t needed = kernels.workspace_bytes(region, workers) / sizeof(double);
  if (workspace.size() < needed) workspace.resize(needed);
  return kernels.project(region, {x, out, metric, threshold, workspace.data(), workers});
}

void bind_regions(py::module_& module) {
  py::native_enum<SetKind>(module, "SetKind", "enum.Enum")
      .value("box", SetKind::box)
      .value("l2_ball", SetKind::l2_ball)
      .value("l1_ball", SetKind::l1_ball)
      .value("simplex", SetKind::simplex)
      .value("halfspace", SetKind::halfspace)
      .value("hyperplane", SetKind::hyperplane)
      .finalize();

  py::class_<BoundRegion>(module, "Region")
      .def(py::init<SetKind, const py::array&, std::optional<int>, double, const py::object&,
                    const py::object&, const py::object&>(),
           py::arg("kind"), py::arg("like"), py::arg("axis") = py::none(), py::arg("size") = 0.0,
           py::arg("normal") = py::none(), py::arg("lower") = py::none(),
           py::arg("upper") = py::none())
      .def("project", &BoundRegion::project);
}

}  // namespace downslope
