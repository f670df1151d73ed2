// A set that has been fitted to one array layout.
#pragma once

#include "bindings/arrays.h"
#include "kernels/project_api.h"

namespace downslope {

class BoundRegion {
 public:
  // Lines run along `axis` of arrays laid out as `like`, or over all entries.
  BoundRegion(SetKind kind, const py::array& like, std::optional<int> axis, double size,
              const py::object& normal, const py::object& lower, const py::object& upper);

  const Region& region() const { return region_; }
  const Layout& layout() const { return layout_; }

  // Returns None, having done nothing, unless x and out have this layout and are the same array or
  // do not overlap.
  py::object project(py::handle x, py::handle out) const;

 private:
  Layout layout_;
  Region region_{};
  py::tuple arrays_;  // Keeps the region's pointers alive.
};

// Scratch memory for `project`, which it grows as needed.
using Workspace = std::vector<double>;

// Runs the kernel. Needs no GIL.
bool project(const Region& region, const void* x, void* out, const void* metric, double threshold,
             Workspace& workspace);

}  // namespace downslope
