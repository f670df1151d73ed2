// Finds what a PyTorch program has changed in its parameters and their state since the last step.
#pragma once

#include <unordered_map>

#include "bindings/collector.h"
#include "bindings/tensors.h"

namespace downslope {

class Watch {
 public:
  // `names` are the keys of a parameter's state that belong to the optimizer. Others are ignored.
  Watch(const py::list& params, const py::tuple& names);

  // Takes parameter `index` and its state, a dict or None, to be as expected from now on. One that
  // is not `bound` has no slot, and counts as changed once it has a gradient.
  void record(std::size_t index, py::handle entries, bool bound);

  // Whether the groups hold the same parameters, in the same order and in groups of these sizes.
  bool lists_same(const py::sequence& groups, const std::vector<std::size_t>& sizes) const;

  // None if all is as recorded. Otherwise two lists of indices: the parameters that have only moved
  // to other memory, and those that have changed in any other way.
  //
  // If `gradients` is a list, it looks at the parameters that have one, and at a few of the others
  // in turn. So a step costs what its own parameters do, and memory that idle ones have let go of
  // is still freed soon.
  py::object changes(const py::dict& state, const py::object& gradients);

  // Whether one parameter is bound, and it and its state, a dict or None, are as recorded.
  bool is_unchanged(std::size_t index, py::handle entries);

  // The gradient of each parameter, or None; and the parameters that have one.
  py::tuple gradients() const;

  Handles held() const;

 private:
  // An object, and if it is a tensor, its address and a hash of its dtype, shape and strides.
  struct Sighting {
    py::object object;
    bool is_sharded = false;  // A DTensor, whose memory is its local tensor's.
    std::uintptr_t address = 0;
    std::uint64_t layout = 0;
    const void* hint = nullptr;  // See `prefetch`.

    Sighting() = default;
    explicit Sighting(py::handle seen);
    std::pair<std::uintptr_t, std::uint64_t> locate() const;
    void prefetch() const;
    bool is_unmoved() const { return locate() == std::pair(address, layout); }
  };

  struct Record {
    Sighting param;
    std::vector<Sighting> entries;  // One for each name, or none if it has no state.
    std::size_t count = 0;          // Of those that it has.
    bool bound = false;
    py::handle current;  // Its state, during `changes`.
  };

  bool has_same_state(const Record& record) const;

  std::vector<Record> records_;
  std::unordered_map<PyObject*, std::size_t> index_of_;
  py::tuple names_;
  std::size_t turn_ = 0;
};

}  // namespace downslope
