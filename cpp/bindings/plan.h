// All the parameters of an optimizer, and the passes that make up a step.
#pragma once

#include <algorithm>

#include "bindings/slot.h"

namespace downslope {

enum class OnNonfinite { raise, skip, propagate };

class Plan {
 public:
  // Room for `size` parameters, none of them bound yet.
  //
  // convert(index, gradient) is called for a gradient that cannot be used as it is. It raises, or
  // returns an array that is laid out as the parameter is, or (indices, values, axes).
  // `reduce`, unless it is None, adds up a list of numbers over the ranks that share the model.
  Plan(std::size_t size, py::function convert, OnNonfinite on_nonfinite, double clip_norm,
       bool track, py::object reduce);

  // For rules with a transform: transform(indices, step_inner_rules) changes the directions of
  // those parameters in place, and calls the latter once if they have inner rules. For rules with
  // totals: take_totals(first, second) may change the groups' settings. Both come before the sweep.
  void set_hooks(py::object transform, py::object take_totals);

  void bind(std::size_t index, py::object slot);  // None unbinds. Its gradient must then be None.
  void move_weights(std::size_t index, py::array weights);
  void check_disjoint();  // Raises if two bound arrays share memory. `step` calls it too.

  // A step begins when the caller sets the groups' rates. `update` may then step single parameters.
  // `step` steps the others, and finishes: it averages idle ones, and reports norms and errors.
  void update(std::size_t index, py::object gradient);
  bool has_updated(std::size_t index) const { return updated_.at(index); }
  bool is_begun() const { return std::count(updated_.begin(), updated_.end(), true) > 0; }
  bool is_busy() const { return busy_; }  // Seen only by a callback.
  void step(const py::sequence& gradients);

  // For rows that sparse gradients have passed over: see Backlog.
  void catch_up(std::size_t index, py::handle rows);  // None for all of that parameter's.
  void catch_up_all();
  void forget_missed_steps();

  void check_unchanged() const;

  Handles held() const;

  std::uint64_t steps = 0;
  bool borrows_openmp = false;  // See BorrowOpenmpThreads.
  bool skipped = false;
  std::optional<double> gradient_norm, step_norm;

 private:
  struct Written {
    Extent extent;
    const Slot* owner;
  };

  struct Progress {
    Tally sums;
    std::string nonfinite;  // The names of the parameters concerned.
  };

  struct Outcome {
    Norm gradient_norm;  // If it `looks_first`.
    bool dropped;
    std::exception_ptr error;  // Of a user's projection.
  };

  class Busy;

  void refuse_if_busy() const;
  void take_gradient(std::size_t index, py::object& gradient);
  void add(std::size_t index, py::object gradient);
  bool looks_first() const;  // At all the gradients, before it steps any.
  Outcome run();
  bool is_written(Extent extent) const;
  Pass pass_over(const std::vector<Job*>& jobs);
  Norm whole_norm(SumOfSquares sums) const;
  [[noreturn]] void raise_nonfinite(const std::string& names) const;
  void check_range(Slot& slot, const Pass& pass);
  void transform_directions(const Pass& pass);
  void take_totals(Pass pass);
  std::exception_ptr run_user_projections();

  std::vector<Slot*> slots_;  // Null where none is bound.
  std::vector<py::object> slot_objects_;
  std::vector<char> updated_;  // In the step under way.
  Progress progress_{};
  py::function convert_;
  OnNonfinite on_nonfinite_;
  double clip_norm_;
  bool track_;
  py::object reduce_, transform_, take_totals_;
  std::vector<Written> written_;    // Sorted and disjoint, unless `rebound_`.
  std::vector<const Slot*> added_;  // Bound since then, where none was.
  bool rebound_ = false;
  bool busy_ = false;

  // Reused from step to step.
  std::vector<py::object> gradients_;
  std::vector<Job*> stepping_, settling_, totalling_;
  std::vector<std::size_t> transforming_;
  std::vector<Slot*> taken_, projecting_, lazy_;
  std::size_t values_ = 0, chunks_ = 0;  // That the jobs cover.
  std::vector<Tally> tallies_;
  Workspace workspace_;
};

}  // namespace downslope
