#include "bindings/watch.h"

#include <pybind11/stl.h>

#include "bindings/module.h"

namespace downslope {
namespace {

py::object gradient_of(py::handle param) {
  static const py::handle name = PyUnicode_InternFromString("grad");
  return py::getattr(param, name);
}

py::handle local_tensor_name() {
  static const py::handle name = PyUnicode_InternFromString("_local_tensor");
  return name;
}

// Null if the state is not a dict or lacks the name. None counts as lacking.
py::handle entry_of(py::handle entries, py::handle name) {
  if (!entries || !PyDict_Check(entries.ptr())) return {};
  const py::handle entry = PyDict_GetItem(entries.ptr(), name.ptr());
  return entry.is_none() ? py::handle() : entry;
}

// Older releases of PyTorch have no C interface to their tensors, so Python has to be asked.
std::pair<std::uintptr_t, std::uint64_t> locate_by_methods(py::handle tensor) {
  if (offers_views(tensor) || !py::hasattr(tensor, "data_ptr")) return {};
  try {
    const py::tuple facts = py::make_tuple(tensor.attr("dtype"), tensor.attr("device"),
                                           tensor.attr("shape"), tensor.attr("stride")());
    return {tensor.attr("data_ptr")().cast<std::uintptr_t>(), py::hash(facts)};
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return {};  // It has no strided memory of its own.
  }
}

}  // namespace

Watch::Sighting::Sighting(py::handle seen) : object(py::reinterpret_borrow<py::object>(seen)) {
  is_sharded = seen && py::hasattr(seen, local_tensor_name());
  std::tie(address, layout) = locate();
  if (address) hint = *reinterpret_cast<void* const*>(seen.ptr() + 1);
}

// A tensor's object begins with a pointer to what describes it. Were that to change, this would
// only fetch a line in vain.
void Watch::Sighting::prefetch() const {
  if (!hint) return;
  __builtin_prefetch(object.ptr(), 1);
  for (int byte = 0; byte < 192; byte += 64)
    __builtin_prefetch(static_cast<const char*>(hint) + byte, 1);
}

std::pair<std::uintptr_t, std::uint64_t> Watch::Sighting::locate() const {
  if (!object) return {};
  const py::object holder = is_sharded ? py::getattr(object, local_tensor_name()) : object;
  const std::optional<Tensor> tensor = tensor_of(holder);
  if (!tensor) return locate_by_methods(holder);
  std::uint64_t hash = 0;
  const auto absorb = [&](std::uint64_t fact) {
    hash = (hash ^ fact) * 0x9E3779B97F4A7C15;
    hash ^= hash >> 32;
  };
  absorb(tensor->device_type << 24 | tensor->ndim << 16 | tensor->type_code << 8 | tensor->bits);
  for (int axis = 0; axis < tensor->ndim; ++axis) {
    absorb(tensor->shape[axis]);
    absorb(tensor->strides[axis]);
  }
  return {reinterpret_cast<std::uintptr_t>(tensor->data) + tensor->byte_offset, hash};
}

Watch::Watch(const py::list& params, const py::tuple& names)
    : records_(params.size()), names_(names) {
  for (std::size_t i = 0; i < records_.size(); ++i) {
    records_[i].param.object = params[i];
    index_of_[records_[i].param.object.ptr()] = i;
  }
}

void Watch::record(std::size_t index, py::handle entries, bool bound) {
  Record fresh{Sighting(records_.at(index).param.object), {}, 0, bound, {}};
  for (const py::handle name : names_) {
    fresh.count += !!fresh.entries.emplace_back(entry_of(entries, name)).object;
  }
  std::swap(records_[index], fresh);
}

bool Watch::lists_same(const py::sequence& groups, const std::vector<std::size_t>& sizes) const {
  if (groups.size() != sizes.size()) return false;
  std::size_t index = 0;
  for (std::size_t k = 0; k < sizes.size(); ++k) {
    const py::list params(groups[k]["params"]);
    if (params.size() != sizes[k] || index + sizes[k] > records_.size()) return false;
    for (const py::handle param : params) {
      if (!param.is(records_[index++].param.object)) return false;
    }
  }
  return true;
}

bool Watch::has_same_state(const Record& record) const {
  static const Sighting nothing;
  // A state that has no more entries than were recorded needs no search for the other names.
  const py::handle state = record.current;
  const bool has_no_more = !state || (PyDict_Check(state.ptr()) &&
                                      std::size_t(PyDict_Size(state.ptr())) == record.count);
  for (std::size_t k = 0; k < names_.size(); ++k) {
    const Sighting& seen = record.entries.empty() ? nothing : record.entries[k];
    if (has_no_more && !seen.object) continue;
    const py::handle entry = entry_of(record.current, PyTuple_GET_ITEM(names_.ptr(), k));
    if (!entry.is(seen.object) || !seen.is_unmoved()) return false;
  }
  return true;
}

py::object Watch::changes(const py::dict& state, const py::object& gradients) {
  constexpr std::size_t kIdleTurns = 32;  // Each idle parameter is looked at once in so many calls.
  const bool sees_all = gradients.is_none();
  if (!sees_all && (!PyList_Check(gradients.ptr()) || py::len(gradients) != records_.size())) {
    throw py::value_error("wrong number of gradients");
  }
  ++turn_;
  // The keys are matched by address, since hashing a tensor calls into Python.
  std::vector<py::object> alive;
  alive.reserve(state.size());
  for (Record& record : records_) record.current = {};
  for (const auto [param, entries] : state) {
    if (const auto found = index_of_.find(param.ptr()); found != index_of_.end()) {
      records_[found->second].current = entries;
      alive.push_back(py::reinterpret_borrow<py::object>(entries));
    }
  }
  std::vector<std::size_t> moved, changed;
  for (std::size_t i = 0; i < records_.size(); ++i) {
    const bool is_idle = !sees_all && PyList_GET_ITEM(gradients.ptr(), i) == Py_None;
    if (is_idle && (i + turn_) % kIdleTurns != 0) continue;
    const Record& record = records_[i];
    if (i + 2 < records_.size() && !is_idle) {
      __builtin_prefetch(records_[i + 2].entries.data());
      for (const Sighting& entry : records_[i + 1].entries) entry.prefetch();
    }
    if (!has_same_state(record)) {
      changed.push_back(i);
    } else if (!record.bound) {
      if (!gradient_of(record.param.object).is_none()) changed.push_back(i);
    } else if (const auto [address, layout] = record.param.locate();
               layout != record.param.layout) {
      changed.push_back(i);
    } else if (address != record.param.address) {
      moved.push_back(i);
    }
  }
  if (moved.empty() && changed.empty()) return py::none();
  return py::make_tuple(moved, changed);
}

bool Watch::is_unchanged(std::size_t index, py::handle entries) {
  Record& record = records_.at(index);
  record.current = entries;
  return record.bound && has_same_state(record) && record.param.is_unmoved();
}

py::tuple Watch::gradients() const {
  py::list gradients(records_.size()), stepping;
  for (std::size_t i = 0; i < records_.size(); ++i) {
    const Record& record = records_[i];
    if (i + 4 < records_.size()) records_[i + 4].param.prefetch();
    py::object gradient = gradient_of(record.param.object);
    if (!gradient.is_none()) stepping.append(record.param.object);
    PyList_SET_ITEM(gradients.ptr(), i, gradient.release().ptr());
  }
  return py::make_tuple(gradients, stepping);
}

Handles Watch::held() const {
  Handles all{names_};
  for (const Record& record : records_) {
    all.push_back(record.param.object);
    for (const Sighting& entry : record.entries) all.push_back(entry.object);
  }
  return all;
}

void bind_watch(py::module_& module) {
  py::class_<Watch>(module, "Watch", collected<Watch>())
      .def(py::init<const py::list&, const py::tuple&>())
      .def("record", &Watch::record)
      .def("lists_same", &Watch::lists_same)
      .def("changes", &Watch::changes)
      .def("is_unchanged", &Watch::is_unchanged)
      .def("gradients", &Watch::gradients);
}

}  // namespace downslope
