// The usual call of a PyTorch optimizer's `step`, in which the program has changed nothing since
// the last one but gradients and rates. A sweep pushes the interpreter out of the cache, so the
// Python that checks this would cost as much as 100,000 values do.
#include <pybind11/stl.h>

#include "bindings/module.h"
#include "bindings/plan.h"
#include "bindings/watch.h"

namespace downslope {
namespace {

class TorchShortcut {
 public:
  // `kernel_groups` has a Group for each parameter group. `stepped` is called with the parameters
  // that a step has changed.
  TorchShortcut(py::object plan, py::object watch, py::list kernel_groups,
                std::vector<std::size_t> sizes, py::object stepped)
      : plan_object_(std::move(plan)),
        watch_object_(std::move(watch)),
        stepped_(std::move(stepped)),
        kernel_groups_(std::move(kernel_groups)),
        plan_(plan_object_.cast<Plan&>()),
        watch_(watch_object_.cast<Watch&>()),
        sizes_(std::move(sizes)) {}

  // Takes the groups to be as the kernels have them. Their settings must be immutable objects.
  void open(const std::vector<py::dict>& groups) {
    std::vector<Seen> seen;
    for (const py::dict& group : groups) {
      seen.push_back({group, kernel_groups_[seen.size()].cast<Group*>(), {}});
      if (!seen.back().kernels) throw py::value_error("a group is missing");
      for (const auto [key, value] : group) {
        const bool is_rate = key.equal(py::str("lr"));
        seen.back().items.emplace_back(
            py::reinterpret_borrow<py::object>(key),
            is_rate ? py::object() : py::reinterpret_borrow<py::object>(value));
      }
    }
    std::swap(seen_, seen);
  }

  // False if it did nothing, and the caller has to take the step. follow(changes) is called with
  // what the Watch has found, if anything, and returns whether the shortcut may go on.
  bool step(py::handle groups, py::handle state, py::handle follow) {
    if (seen_.empty() || !PyDict_Check(state.ptr()) || !take_rates(groups)) return false;
    if (!watch_.lists_same(py::reinterpret_borrow<py::sequence>(groups), sizes_)) return false;
    const py::tuple found = watch_.gradients();
    const py::object changes = watch_.changes(py::reinterpret_borrow<py::dict>(state), found[0]);
    if (!changes.is_none() && !call_python(follow, changes).cast<bool>()) return false;
    plan_.steps = 0;
    std::exception_ptr error;
    try {
      plan_.step(found[0]);
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    if (plan_.steps != 0) call_python(stepped_, found[1]);
    if (error) std::rethrow_exception(error);
    return true;
  }

  Handles held() const {
    Handles all{plan_object_, watch_object_, stepped_, kernel_groups_};
    for (const Seen& seen : seen_) {
      all.push_back(seen.group);
      for (const auto& [key, value] : seen.items) all.insert(all.end(), {key, value});
    }
    return all;
  }

 private:
  struct Seen {
    py::object group;
    Group* kernels;
    std::vector<std::pair<py::object, py::object>> items;  // The rate's value is null.
  };

  // False if anything else has changed.
  bool take_rates(py::handle groups) const {
    static const py::handle rate_name = PyUnicode_InternFromString("lr");
    if (!PyList_Check(groups.ptr()) || py::len(groups) != seen_.size()) return false;
    for (std::size_t k = 0; k < seen_.size(); ++k) {
      const auto& [group, kernels, items] = seen_[k];
      if (!group.is(py::handle(PyList_GET_ITEM(groups.ptr(), k))) || py::len(group) != items.size())
        return false;
      PyObject* const rate = PyDict_GetItem(group.ptr(), rate_name.ptr());
      if (!rate || !PyFloat_CheckExact(rate)) return false;
      auto item = items.begin();
      for (const auto [key, value] : py::reinterpret_borrow<py::dict>(group)) {
        if (!key.is(item->first) || !(value.is(item->second) || !item->second)) return false;
        ++item;
      }
      kernels->lr = PyFloat_AS_DOUBLE(rate);
    }
    return true;
  }

  py::object plan_object_, watch_object_, stepped_;
  py::list kernel_groups_;
  Plan& plan_;
  Watch& watch_;
  std::vector<std::size_t> sizes_;
  std::vector<Seen> seen_;  // Empty while it is closed.
};

}  // namespace

void bind_torch_shortcut(py::module_& module) {
  py::class_<TorchShortcut>(module, "TorchShortcut", collected<TorchShortcut>())
      .def(py::init<py::object, py::object, py::list, std::vector<std::size_t>, py::object>())
      .def("open", &TorchShortcut::open)
      .def("step", &TorchShortcut::step);
}

}  // namespace downslope
