// One parameter with everything that is bound to it.
#pragma once

#include <memory>

#include "bindings/backlog.h"
#include "bindings/collector.h"
#include "bindings/region.h"
#include "bindings/rows.h"
#include "bindings/tensors.h"

namespace downslope {

class Slot {
 public:
  // Each `state` is an array, or a tuple of codes and their scales.
  // The list ends with that of the rows and of the columns, for a rule that has factors.
  // `project` is None, a Region, or a function that projects `proposal` in place.
  Slot(std::string name, py::array weights, py::object group, const std::string& rule,
       const std::vector<py::object>& state, py::array clock, std::uint64_t seed,
       py::object average, py::object project, py::object proposal, py::object metric);

  // For a rule with a transform: the array that the plan's hook changes in place.
  void bind_direction(py::object direction);

  // The two states of Trial::totals, each with a value for every `stride`th entry.
  void bind_totals(const py::object& first, const py::object& second, std::size_t stride);

  // A rule of two states that steps the direction in the middle of its transform, from zero and at
  // a rate of -1. So the direction becomes that rule's step.
  void bind_inner_rule(const std::string& rule, const py::object& first, const py::object& second);
  Job* inner_job();  // For this step, or null if there is no such rule.

  // For 16-bit weights: the low bits of bfloat16 ones, or float16 ones in float32.
  void bind_master(const py::array& master);

  // A step is then refused unless the gradient's size is zero or lies between these.
  void limit_gradient(double least, double most) { gradient_range_ = {least, most}; }

  // Gradients that are tensors have their axes in another order: see TensorLayout.
  void expect_axes(const std::vector<int>& axes);

  // Keeps entry `index` of the clock in a float32 or float64 array of one value, which the caller
  // may change between steps, from this process or another.
  void mirror_clock(std::size_t index, const py::array& value);
  void read_mirrors();
  void write_mirrors() const;

  // Raises if the caller has changed the parameter's shape, dtype, data or flags in place.
  void check_unchanged() const;

  // Each readies `job` for one step.
  bool take_dense(py::handle gradient, bool converted);  // False if it cannot be read in place.
  void take_rows(py::handle indices, py::handle values, std::size_t axes);  // That they index.
  void take_nothing();
  Extent dense_gradient() const;

  void project_proposal(Workspace& workspace);  // Onto a built-in set. Needs no GIL.

  // Around a step, for rows that wait for their decay, threshold and average. They need no GIL.
  bool is_lazy() const;
  void catch_up_for_step();
  void note_missed_step();

  void catch_up(py::handle rows);  // None for all.

  const std::vector<Extent>& extents() const { return extents_; }  // Of all that a step writes.
  const py::object& user_projection() const { return user_projection_; }

  const std::string& name() const { return name_; }
  Handles held() const;

  Job job{};

 private:
  friend class Plan;

  struct Mirror {
    double* entry;
    void* value;
    bool is_double;
  };

  void move_weights(py::array weights);  // To an array with the same layout.
  Buffer buffer_of_weights(const py::array& weights) const;
  Buffer bind_state(const py::object& state, bool may_be_narrow);
  void bind_factors(const py::object* state, bool columns);
  void check_rows(const std::int64_t* wrong, std::size_t table_rows) const;
  void bind_projection(const py::object& project, const py::object& proposal,
                       const py::object& metric, bool adaptive);
  void* bind(const py::object& array, Element element, std::size_t size);

  std::string name_;
  py::array weights_;
  Layout layout_;
  TensorLayout tensor_layout_;
  std::vector<Mirror> mirrors_;
  std::vector<py::object> owners_;  // Of the memory that `job` points to.
  std::vector<Extent> extents_;
  std::optional<Region> region_;
  py::object user_projection_;
  std::size_t stride_ = 0;  // Of the totals.
  std::optional<int> inner_rule_;
  std::size_t inner_code_width_ = 0;
  Group inner_group_{};
  Job inner_job_{};
  std::unique_ptr<double[]> scratch_;
  DistinctRows rows_;
  bool has_rows_ = false;
  bool has_met_unreadable_ = false;  // In the last gradient that was not an array.
  Backlog backlog_;
  std::pair<double, double> gradient_range_{0, INFINITY};
};

}  // namespace downslope
