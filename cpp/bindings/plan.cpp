#include "bindings/plan.h"

#include <pybind11/native_enum.h>
#include <pybind11/stl.h>

#include <cmath>
#include <utility>

#include "bindings/module.h"
#include "runtime/threads.h"

namespace downslope {

Plan::Plan(std::size_t size, py::function convert, OnNonfinite on_nonfinite, double clip_norm,
           bool track, py::object reduce)
    : slots_(size),
      slot_objects_(size),
      updated_(size),
      convert_(std::move(convert)),
      on_nonfinite_(on_nonfinite),
      clip_norm_(clip_norm),
      track_(track),
      reduce_(std::move(reduce)) {}

void Plan::refuse_if_busy() const {
  if (busy_) throw std::runtime_error("step was called from inside a step of the same optimizer");
}

void Plan::set_hooks(py::object transform, py::object take_totals) {
  refuse_if_busy();
  std::swap(transform_, transform), std::swap(take_totals_, take_totals);
}

void Plan::bind(std::size_t index, py::object slot) {
  refuse_if_busy();
  const Slot* const old = std::exchange(slots_.at(index), slot.cast<Slot*>());
  rebound_ = rebound_ || old;
  if (slots_[index] && !rebound_) added_.push_back(slots_[index]);
  std::swap(slot_objects_[index], slot);
}

void Plan::move_weights(std::size_t index, py::array weights) {
  refuse_if_busy();
  if (!slots_.at(index)) throw py::value_error("that parameter is not bound");
  rebound_ = true;
  slots_[index]->move_weights(std::move(weights));
}

void Plan::check_disjoint() {
  if (!rebound_ && added_.empty()) return;
  if (rebound_) written_.clear(), added_.assign(slots_.begin(), slots_.end());
  rebound_ = true;  // Until they have passed.
  const std::size_t sorted = written_.size();
  for (const Slot* slot : std::exchange(added_, {})) {
    if (!slot) continue;
    for (const Extent& extent : slot->extents()) {
      if (extent.begin != extent.end) written_.push_back({extent, slot});
    }
  }
  const auto precedes = [](Written a, Written b) { return a.extent.begin < b.extent.begin; };
  std::stable_sort(written_.begin() + sorted, written_.end(), precedes);
  std::inplace_merge(written_.begin(), written_.begin() + sorted, written_.end(), precedes);
  const auto overlap = [](Written a, Written b) { return a.extent.overlaps(b.extent); };
  const auto clash = std::adjacent_find(written_.begin(), written_.end(), overlap);
  if (clash != written_.end()) {
    throw py::value_error(clash[0].owner->name() + " and " + clash[1].owner->name() +
                          " overlap in memory, or their state does; give shared weights once, and "
                          "add up their gradients");
  }
  rebound_ = false;
}

void Plan::catch_up(std::size_t index, py::handle rows) {
  if (busy_) return;  // A callback of the step is reading the parameters.
  const BorrowOpenmpThreads threads(borrows_openmp);
  if (slots_.at(index)) slots_[index]->catch_up(rows);
}

void Plan::catch_up_all() {
  for (std::size_t i = 0; i < slots_.size(); ++i) catch_up(i, py::none());
}

void Plan::forget_missed_steps() {
  refuse_if_busy();
  for (Slot* slot : slots_) {
    if (slot) slot->backlog_.clear();
  }
}

void Plan::check_unchanged() const {
  for (const Slot* slot : slots_) {
    if (slot) slot->check_unchanged();
  }
}

Handles Plan::held() const {
  Handles all(slot_objects_.begin(), slot_objects_.end());
  all.insert(all.end(), {convert_, reduce_, transform_, take_totals_});
  return all;
}

bool Plan::is_written(Extent extent) const {
  const auto is_before = [&](Written other) { return other.extent.end <= extent.begin; };
  const auto next = std::partition_point(written_.begin(), written_.end(), is_before);
  return next != written_.end() && next->extent.overlaps(extent);
}

// Replaces `gradient` by the object that the job then reads.
void Plan::take_gradient(std::size_t index, py::object& gradient) {
  Slot& slot = *slots_[index];
  if (slot.take_dense(gradient, false) && !is_written(slot.dense_gradient())) return;
  gradient = call_python(convert_, index, gradient);
  if (py::isinstance<py::tuple>(gradient)) {
    const auto [indices, rows, axes] =
        gradient.cast<std::tuple<py::array, py::array, std::size_t>>();
    return slot.take_rows(indices, rows, axes);
  }
  if (slot.take_dense(gradient, true) && !is_written(slot.dense_gradient())) return;
  gradient = call_python(gradient.attr("copy"), "K");
  if (!slot.take_dense(gradient, true)) {
    throw py::value_error("a gradient was not converted to its parameter's layout");
  }
}

// Until the end of the scope, the plan is busy with the jobs that `add` lists.
class Plan::Busy {
 public:
  explicit Busy(Plan& plan) : plan_(plan) {
    plan.refuse_if_busy();
    plan.check_disjoint();
    plan.busy_ = true;
    plan.values_ = plan.chunks_ = 0;
    plan.stepping_.clear();
    plan.settling_.clear();
    plan.totalling_.clear();
    plan.transforming_.clear();
    for (auto* list : {&plan.taken_, &plan.projecting_, &plan.lazy_}) {
      list->clear();
    }
  }
  Busy(const Busy&) = delete;
  ~Busy() {
    plan_.gradients_.clear();
    plan_.busy_ = false;
  }

 private:
  Plan& plan_;
};

// Checks a gradient, which may be None, and readies its job.
void Plan::add(std::size_t index, py::object gradient) {
  Slot& slot = *slots_[index];
  Job& job = slot.job;
  const bool idle = gradient.is_none();
  if (updated_[index]) {
    if (idle) return;
    throw std::runtime_error(slot.name() + " has a new gradient, but has taken this step already");
  }
  if (idle && !job.average && slot.backlog_.is_empty()) return;  // Nothing will touch it.
  slot.read_mirrors();
  idle ? slot.take_nothing() : take_gradient(index, gradient);
  gradients_.push_back(std::move(gradient));
  taken_.push_back(&slot);
  const bool lazy = slot.is_lazy(), averages = job.average && job.group->average_weight != 0;
  const bool settles = idle ? averages && !lazy : !!job.proposal;
  if (lazy) lazy_.push_back(&slot);
  const Trial trial = idle ? Trial::none : step_kernels().rules[job.rule].trial;
  if (trial == Trial::transform) {
    if (!transform_ || !job.direction) throw py::value_error("the rule needs a transform");
    transforming_.push_back(index);
  } else if (trial == Trial::totals) {
    if (!take_totals_ || double(slot.stride_) != job.group->settings[kStrideSetting]) {
      throw py::value_error("the rule needs totals");
    }
    totalling_.push_back(&job);
  }
  if (!idle) stepping_.push_back(&job);
  if (!idle && settles) projecting_.push_back(&slot);
  if (settles) settling_.push_back(&job);
  if (!idle || settles) {
    values_ += job.count;
    chunks_ += job.count / kChunk + 1;
  }
}

Pass Plan::pass_over(const std::vector<Job*>& jobs) {
  return {.jobs = jobs.data(),
          .job_count = jobs.size(),
          .tallies = tallies_.data(),
          .guard = false,
          .track_gradient = false,
          .track_step = track_,
          .clip_norm = clip_norm_,
          .gradient_norm = {0, 1}};
}

Norm Plan::whole_norm(SumOfSquares sums) const {
  if (reduce_.is_none()) return square_root(sums);
  const HoldGil hold;
  using Three = std::array<double, 3>;
  const auto [tiny, plain, huge] =
      call_python(reduce_, Three{sums.tiny, sums.plain, sums.huge}).cast<Three>();
  return square_root({tiny, plain, huge});
}

void Plan::raise_nonfinite(const std::string& names) const {
  const std::string message =
      "the gradient of " + names + " has NaN or infinite entries; " +
      (skipped ? "nothing was changed"
               : "those entries kept their weights and state, and all others took the step");
  py::set_error(PyExc_FloatingPointError, message.c_str());
  throw py::error_already_set();
}

// Narrow state has the range of float32, which the gradients of a float64 array may leave.
void Plan::check_range(Slot& slot, const Pass& pass) {
  const auto [least, most] = slot.gradient_range_;
  if (most == INFINITY || !slot.job.gradient.data) return;
  Job copy = slot.job;
  const std::vector<Job*> alone{&copy};
  step_kernels().measure(pass_over(alone));
  double size = 0;  // The norm of the largest chunk, which is near enough to the largest entry.
  for (std::size_t chunk = 0; chunk * kChunk < copy.count; ++chunk) {
    const Norm norm = square_root(tallies_[chunk].gradient);
    if (std::isfinite(norm.scaled)) size = std::max(size, value_of(norm));
  }
  size *= std::min(1.0, clip_norm_ / value_of(pass.gradient_norm));
  size = std::min(size, copy.group->clip_value);
  if (size <= most && (size >= least || size == 0)) return;
  throw py::value_error("the gradient of " + slot.name() + " is too " +
                        (size > most ? "large" : "small") +
                        " for its state_dtype, which has the range of float32; nothing was "
                        "changed. Rescale the loss, or use state_dtype=None");
}

// It changes no weight, so a transform may raise.
void Plan::transform_directions(const Pass& pass) {
  {
    const ReleaseGil release(values_);
    step_kernels().find_directions(pass);
  }
  const auto is_due = std::make_shared<bool>(true);  // The hook could keep the function.
  const py::cpp_function step_inner_rules([this, weak = std::weak_ptr(is_due)] {
    const std::shared_ptr<bool> due = weak.lock();
    if (!due || !std::exchange(*due, false)) throw std::runtime_error("no inner step is due");
    std::vector<Job*> jobs;
    for (const std::size_t index : transforming_) {
      if (Job* const job = slots_[index]->inner_job()) jobs.push_back(job);
    }
    Pass inner = pass_over(jobs);
    inner.track_step = false;
    const ReleaseGil release(values_);
    step_kernels().sweep(inner);
  });
  call_python(transform_, transforming_, step_inner_rules);
  for (const Slot* slot : taken_) slot->check_unchanged();
}

// Every rank has to take part, even one with no gradient.
void Plan::take_totals(Pass pass) {
  pass.jobs = totalling_.data(), pass.job_count = totalling_.size();
  std::array<double, 3> totals{};
  {
    const ReleaseGil release(values_);
    const Tally sums = step_kernels().add_up(pass);
    totals = {sums.gradient.plain, sums.step.plain, 0};
  }
  if (!reduce_.is_none()) totals = call_python(reduce_, totals).cast<decltype(totals)>();
  call_python(take_totals_, totals[0], totals[1]);
  for (const Slot* slot : taken_) slot->check_unchanged();
}

// A parameter whose projection raises keeps its weights. Returns the first such error.
std::exception_ptr Plan::run_user_projections() {
  std::exception_ptr error;
  for (Slot* slot : projecting_) {
    if (!slot->user_projection()) continue;
    try {
      if (!error) call_python(slot->user_projection());
    } catch (const py::error_already_set&) {
      error = std::current_exception();
    }
    if (error) slot->job.gradient = {};
  }
  return error;
}

bool Plan::looks_first() const {
  return std::isfinite(clip_norm_) || on_nonfinite_ == OnNonfinite::skip;
}

// Steps the jobs that were added, and adds what it learns to `progress_`.
Plan::Outcome Plan::run() {
  if (tallies_.size() < chunks_) tallies_.resize(chunks_);
  // Only now, since converting a gradient can run the caller's code.
  for (const Slot* slot : taken_) slot->check_unchanged();
  const BorrowOpenmpThreads threads(borrows_openmp);
  const StepKernels& kernels = step_kernels();
  const bool checks = on_nonfinite_ != OnNonfinite::propagate;

  Pass pass = pass_over(stepping_);
  pass.guard = checks && !looks_first();
  pass.track_gradient = track_ && !looks_first();
  Outcome outcome{};
  if (looks_first()) {
    const ReleaseGil release(values_);
    outcome.gradient_norm = pass.gradient_norm = whole_norm(kernels.measure(pass).gradient);
    outcome.dropped = checks && !std::isfinite(pass.gradient_norm.scaled);
  }

  Tally sums{};
  if (!outcome.dropped) {
    for (Slot* slot : taken_) check_range(*slot, pass);
    if (!transforming_.empty()) transform_directions(pass);
    if (take_totals_ && !take_totals_.is_none()) take_totals(pass);
    {
      const ReleaseGil release(values_);
      for (Slot* slot : lazy_) slot->catch_up_for_step();
      sums = kernels.sweep(pass);
      for (Slot* slot : projecting_) slot->project_proposal(workspace_);
    }
    outcome.error = run_user_projections();
    if (!settling_.empty()) {
      const ReleaseGil release(values_);
      sums.step = sums.step + kernels.settle(pass_over(settling_)).step;
    }
    for (Job* job : stepping_) *job->clock = job->next;
    for (Slot* slot : lazy_) slot->note_missed_step();
  }
  progress_.sums = {progress_.sums.gradient + sums.gradient, progress_.sums.step + sums.step};
  std::string& names = progress_.nonfinite;
  for (const Slot* slot : taken_) {
    slot->write_mirrors();
    if (slot->job.nonfinite) names += (names.empty() ? "" : ", ") + slot->name();
  }
  return outcome;
}

void Plan::update(std::size_t index, py::object gradient) {
  if (!slots_.at(index)) throw py::value_error("that parameter is not bound");
  if (looks_first() || (take_totals_ && !take_totals_.is_none())) {
    throw py::value_error("a sum over all gradients is needed before any parameter can step");
  }
  const Busy busy(*this);
  add(index, std::move(gradient));
  const Outcome outcome = run();
  updated_[index] = true;
  if (outcome.error) std::rethrow_exception(outcome.error);
}

void Plan::step(const py::sequence& gradients) {
  if (gradients.size() != slots_.size()) throw py::value_error("wrong number of gradients");
  const Busy busy(*this);
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    if (slots_[i]) add(i, gradients[i]);
  }
  const Outcome outcome = run();

  const auto [sums, nonfinite] = std::exchange(progress_, {});
  std::fill(updated_.begin(), updated_.end(), false);
  skipped = outcome.dropped;
  steps += !skipped;
  if (track_ || looks_first()) {
    gradient_norm = value_of(looks_first() ? outcome.gradient_norm : whole_norm(sums.gradient));
  }
  if (track_) step_norm = value_of(whole_norm(sums.step));
  if (outcome.error) std::rethrow_exception(outcome.error);
  if (on_nonfinite_ == OnNonfinite::raise && (skipped || !nonfinite.empty())) {
    raise_nonfinite(nonfinite);
  }
}

void bind_plan(py::module_& module) {
  py::native_enum<OnNonfinite>(module, "OnNonfinite", "enum.Enum")
      .value("RAISE", OnNonfinite::raise)
      .value("SKIP", OnNonfinite::skip)
      .value("PROPAGATE", OnNonfinite::propagate)
      .finalize();

  py::class_<Group>(module, "Group")
      .def(py::init([](const std::string& rule) {
        Group group{};
        group.rule = find_by_name(step_kernels().rules, step_kernels().rule_count, rule);
        group.clip_value = INFINITY;
        return group;
      }))
      .def("configure",
           [](Group& group, const std::vector<double>& settings) {
             if (settings.size() > kMostSettings) throw py::value_error("too many settings");
             std::copy(settings.begin(), settings.end(), group.settings);
           })
      .def_property_readonly(
          "adaptive", [](const Group& group) { return step_kernels().rules[group.rule].adaptive; })
      .def_property_readonly(
          "rests", [](const Group& group) { return step_kernels().rules[group.rule].rests; })
      .def_readwrite("lr", &Group::lr)
      .def_readwrite("maximize", &Group::maximize)
      .def_readwrite("clip_value", &Group::clip_value)
      .def_readwrite("weight_decay", &Group::weight_decay)
      .def_readwrite("decoupled_decay", &Group::decoupled_decay)
      .def_readwrite("l1", &Group::l1)
      .def_readwrite("average_weight", &Group::average_weight);

  py::class_<Slot>(module, "Slot", collected<Slot>())
      .def(py::init<std::string, py::array, py::object, const std::string&,
                    const std::vector<py::object>&, py::array, std::uint64_t, py::object,
                    py::object, py::object, py::object>())
      .def("bind_direction", &Slot::bind_direction)
      .def("bind_totals", &Slot::bind_totals)
      .def("bind_inner_rule", &Slot::bind_inner_rule)
      .def("bind_master", &Slot::bind_master)
      .def("limit_gradient", &Slot::limit_gradient)
      .def("expect_axes", &Slot::expect_axes)
      .def("mirror_clock", &Slot::mirror_clock);

  py::class_<Plan>(module, "Plan", collected<Plan>())
      .def(py::init<std::size_t, py::function, OnNonfinite, double, bool, py::object>())
      .def("set_hooks", &Plan::set_hooks)
      .def("bind", &Plan::bind)
      .def("move_weights", &Plan::move_weights)
      .def("check_disjoint", &Plan::check_disjoint)
      .def("update", &Plan::update)
      .def("has_updated", &Plan::has_updated)
      .def_property_readonly("is_begun", &Plan::is_begun)
      .def_property_readonly("is_busy", &Plan::is_busy)
      .def("step", &Plan::step)
      .def("catch_up", &Plan::catch_up)
      .def("catch_up_all", &Plan::catch_up_all)
      .def("forget_missed_steps", &Plan::forget_missed_steps)
      .def("check_unchanged", &Plan::check_unchanged)
      .def_readwrite("steps", &Plan::steps)
      .def_readwrite("borrows_openmp", &Plan::borrows_openmp)
      .def_readonly("skipped", &Plan::skipped)
      .def_readonly("gradient_norm", &Plan::gradient_norm)
      .def_readonly("step_norm", &Plan::step_norm);
}

}  // namespace downslope
