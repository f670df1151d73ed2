// Lets Python's garbage collector see the objects that a bound class holds.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

namespace downslope {

// For py::class_<T>. T::held() lists its references. Without this, a cycle through a T, such as
// from a model to its optimizer and back, would never be freed. The collector breaks such a cycle
// at one of its Python objects, so a T never loses a reference while it can still be used.
template <class T>
pybind11::custom_type_setup collected() {
  return pybind11::custom_type_setup([](PyHeapTypeObject* heap_type) {
    PyTypeObject& type = heap_type->ht_type;
    type.tp_flags |= Py_TPFLAGS_HAVE_GC;
    type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
      Py_VISIT(Py_TYPE(self));
      if (!pybind11::detail::is_holder_constructed(self)) return 0;
      for (const pybind11::handle held : pybind11::handle(self).cast<const T&>().held()) {
        Py_VISIT(held.ptr());
      }
      return 0;
    };
  });
}

using Handles = std::vector<pybind11::handle>;

}  // namespace downslope
