// The parts of the extension module.
#pragma once

#include <pybind11/pybind11.h>

namespace downslope {

void bind_regions(pybind11::module_& module);
void bind_plan(pybind11::module_& module);
void bind_shortcut(pybind11::module_& module);
void bind_torch_shortcut(pybind11::module_& module);
void bind_preconditioners(pybind11::module_& module);
void bind_codecs(pybind11::module_& module);
void bind_losses(pybind11::module_& module);
void bind_vectors(pybind11::module_& module);
void bind_quadratic(pybind11::module_& module);
void bind_differences(pybind11::module_& module);
void bind_least_squares(pybind11::module_& module);
void bind_judges(pybind11::module_& module);
void bind_batch(pybind11::module_& module);
void bind_limits(pybind11::module_& module);
void bind_sparse(pybind11::module_& module);
void bind_sqp(pybind11::module_& module);
void bind_watch(pybind11::module_& module);
void bind_matrix(pybind11::module_& module);
void bind_linear(pybind11::module_& module);
void bind_working_set(pybind11::module_& module);
void bind_second_order(pybind11::module_& module);

}  // namespace downslope
