// The usual call of a NumPy optimizer's `step`, without the Python that would cost as much as a
// thousand values do: taking the lock, and listing the gradients of parameters that are not nested.
#include "bindings/module.h"
#include "bindings/plan.h"

namespace downslope {
namespace {

class Shortcut {
 public:
  // `params` is like the gradients that it takes: a dict, a list or tuple, or else one array.
  Shortcut(py::object plan, const py::object& lock, py::object params)
      : plan_object_(std::move(plan)),
        plan_(plan_object_.cast<Plan&>()),
        acquire_(lock.attr("acquire")),
        release_(lock.attr("release")),
        params_(std::move(params)) {}

  // False if it did nothing, and the caller has to take the step.
  bool step(py::handle gradients) {
    if (!open) return false;
    call_python(acquire_);
    bool stepped = false;
    try {
      if (const py::object listed = open ? list(gradients) : py::object()) {
        plan_.step(py::reinterpret_borrow<py::sequence>(listed));
        stepped = true;
      }
    } catch (...) {
      call_python(release_);
      throw;
    }
    call_python(release_);
    return stepped;
  }

  Handles held() const { return {plan_object_, acquire_, release_, params_}; }

  bool open = false;  // Set under the lock.

 private:
  // Null unless they have the structure of the parameters, in containers of the built-in types.
  py::object list(py::handle gradients) const {
    PyObject *const given = gradients.ptr(), *const params = params_.ptr();
    if (PyList_Check(params) || PyTuple_Check(params)) {
      const bool same = (PyList_CheckExact(given) || PyTuple_CheckExact(given)) &&
                        Py_SIZE(given) == Py_SIZE(params);
      return same ? py::reinterpret_borrow<py::object>(gradients) : py::object();
    }
    if (!PyDict_Check(params)) return py::make_tuple(gradients);
    if (!PyDict_CheckExact(given) || PyDict_Size(given) != PyDict_Size(params)) return {};
    py::list values;
    for (const auto item : py::reinterpret_borrow<py::dict>(params_)) {
      const py::handle value = PyDict_GetItem(given, item.first.ptr());
      if (!value) return {};
      values.append(value);
    }
    return values;
  }

  py::object plan_object_;
  Plan& plan_;
  py::object acquire_, release_, params_;
};

}  // namespace

void bind_shortcut(py::module_& module) {
  py::class_<Shortcut>(module, "Shortcut", collected<Shortcut>())
      .def(py::init<py::object, const py::object&, py::object>())
      .def("step", &Shortcut::step)
      .def_readwrite("open", &Shortcut::open);
}

}  // namespace downslope
