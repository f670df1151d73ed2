#include "bindings/slot.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <utility>

#include "bindings/buffers.h"

namespace downslope {

Slot::Slot(std::string name, py::array weights, py::object group, const std::string& rule_name,
           const std::vector<py::object>& state, py::array clock, std::uint64_t seed,
           py::object average, py::object project, py::object proposal, py::object metric)
    : name_(std::move(name)),
      weights_(std::move(weights)),
      layout_(weights_),
      tensor_layout_(layout_, {}),
      owners_{group, project},
      extents_{Extent(weights_)} {
  job.is_double = layout_.element() == Element::float64;
  job.group = group.cast<const Group*>();
  job.weights = buffer_of_weights(weights_);
  job.clock = static_cast<Clock*>(bind(clock, Element::float64, sizeof(Clock) / sizeof(double)));
  job.seed = seed;

  job.rule = find_by_name(step_kernels().rules, step_kernels().rule_count, rule_name);
  const RuleInfo& rule = step_kernels().rules[job.rule];
  const bool rows = rule.factors != Factors::none,
             columns = rule.factors == Factors::rows_and_columns;
  if (int(state.size()) != rule.states + rows + columns) {
    throw py::value_error("wrong number of state arrays");
  }
  if (rows) bind_factors(&state[rule.states], columns);
  for (int k = 0; k < rule.states; ++k) job.state[k] = bind_state(state[k], !rule.averages);
  if (!average.is_none()) {
    job.average_is_double = job.is_double || element_of(average) == Element::float64;
    job.average = bind(average, real_element(job.average_is_double), layout_.size());
  }
  bind_projection(project, proposal, metric, rule.adaptive);
}

void* Slot::bind(const py::object& array, Element element, std::size_t size) {
  void* const data = writable(array, element, size);
  owners_.push_back(array);
  extents_.emplace_back(array);
  return data;
}

Buffer Slot::buffer_of_weights(const py::array& weights) const {
  const std::optional<Buffer> buffer = buffer_of(weights, job.is_double);
  if (!buffer)
    throw py::type_error(name_ + " is not a float array, or has unaligned 16-bit values");
  return *buffer;
}

Buffer Slot::bind_state(const py::object& state, bool may_be_narrow) {
  if (may_be_narrow && py::isinstance<py::tuple>(state)) {
    const auto [codes, scales] = state.cast<std::pair<py::array, py::array>>();
    if (!layout_.c_order() || !layout_.matches_but_for_element(codes)) {
      throw py::value_error("codes must be laid out as their parameter is");
    }
    bind(codes, element_of(codes), layout_.size());
    bind(scales, Element::int16, scales.size());
    const Buffer buffer = buffer_of_codes(codes, scales);
    job.code_width = buffer.width;
    return buffer;
  }
  const bool narrow = may_be_narrow && element_of(state) == Element::bfloat16;
  return {bind(state, narrow ? Element::bfloat16 : real_element(job.is_double), layout_.size()),
          narrow ? Storage::bfloat16 : Storage::native};
}

void Slot::bind_master(const py::array& master) {
  bind(master, element_of(master), layout_.size());
  job.weights = buffer_with_master(weights_, master);
}

void Slot::bind_factors(const py::object* state, bool columns) {
  const std::vector<py::ssize_t>& shape = layout_.shape();
  if (shape.size() < 2 || !layout_.c_order()) throw py::value_error(name_ + " has no rows");
  const std::size_t size = layout_.size();
  if (size == 0) return;
  const std::size_t width = columns ? shape.back() : size / shape[0], rows = size / width;
  const std::size_t height = columns ? shape.end()[-2] : rows;
  const std::size_t all_columns = columns ? rows / height * width : 0;
  scratch_.reset(new double[rows + all_columns * (1 + bands_of(height, width))]);
  const Element real = real_element(job.is_double);
  job.matrices = {.height = height,
                  .width = width,
                  .row_state = bind(state[0], real, rows),
                  .column_state = columns ? bind(state[1], real, all_columns) : nullptr,
                  .row_factors = scratch_.get(),
                  .column_factors = scratch_.get() + rows,
                  .column_sums = scratch_.get() + rows + all_columns};
}

void Slot::bind_direction(py::object direction) {
  job.direction = bind(direction, real_element(job.is_double), layout_.size());
}

void Slot::bind_totals(const py::object& first, const py::object& second, std::size_t stride) {
  stride_ = std::max<std::size_t>(stride, 1);
  const std::size_t size = (layout_.size() + stride_ - 1) / stride_;
  job.inner[0] = {bind(first, real_element(job.is_double), size)};
  job.inner[1] = {bind(second, real_element(job.is_double), size)};
}

void Slot::bind_inner_rule(const std::string& rule, const py::object& first,
                           const py::object& second) {
  const int index = find_by_name(step_kernels().rules, step_kernels().rule_count, rule);
  const RuleInfo& info = step_kernels().rules[index];
  if (!job.direction || info.states != 2 || info.trial != Trial::none) {
    throw py::value_error("that is no inner rule for " + name_);
  }
  const std::size_t own_width = std::exchange(job.code_width, 0);
  job.inner[0] = bind_state(first, true), job.inner[1] = bind_state(second, true);
  inner_code_width_ = std::exchange(job.code_width, own_width), inner_rule_ = index;
}

Job* Slot::inner_job() {
  if (!inner_rule_) return nullptr;
  inner_group_ = {};
  std::copy_n(job.group->settings, kMostSettings, inner_group_.settings);
  inner_group_.lr = inner_group_.decoupled_decay = -1, inner_group_.clip_value = INFINITY;
  Job& inner = inner_job_ = {};
  inner.group = &inner_group_, inner.rule = *inner_rule_, inner.is_double = job.is_double;
  inner.weights = inner.gradient = {job.direction};
  inner.state[0] = job.inner[0], inner.state[1] = job.inner[1],
  inner.code_width = inner_code_width_;
  inner.clock = job.clock, inner.seed = job.seed, inner.count = job.count;
  return &inner;
}

void Slot::bind_projection(const py::object& project, const py::object& proposal,
                           const py::object& metric, bool adaptive) {
  job.threshold_in_sweep = true;
  if (project.is_none()) return;
  if (py::isinstance<BoundRegion>(project)) {
    const auto& bound = project.cast<const BoundRegion&>();
    const Region& region = bound.region();
    if (bound.layout().shape() != layout_.shape() || region.is_double != job.is_double) {
      throw py::value_error("the set was fitted to another array");
    }
    job.bounds = region.bounds;
    if (region.kind == SetKind::box) return;
    job.threshold_in_sweep = !thresholds_itself(region.kind);
    region_ = region;
  } else {
    user_projection_ = project;
  }
  job.proposal = bind(proposal, real_element(job.is_double), layout_.size());
  if (adaptive) job.metric = bind(metric, real_element(job.is_double), layout_.size());
}

void Slot::expect_axes(const std::vector<int>& axes) {
  std::vector<int> sorted = axes;
  std::sort(sorted.begin(), sorted.end());
  if (std::adjacent_find(sorted.begin(), sorted.end()) != sorted.end()) {
    throw py::value_error("an axis repeats");
  }
  tensor_layout_ = TensorLayout(layout_, axes);
}

void Slot::mirror_clock(std::size_t index, const py::array& value) {
  if (index >= sizeof(Clock) / sizeof(double)) throw py::index_error("a clock has no such entry");
  const bool is_double = element_of(value) == Element::float64;
  void* const data = writable(value, real_element(is_double), 1);
  owners_.push_back(value);
  mirrors_.push_back({reinterpret_cast<double*>(job.clock) + index, data, is_double});
}

void Slot::read_mirrors() {
  for (const auto [entry, value, is_double] : mirrors_) {
    if (is_double) {
      *entry = *static_cast<double*>(value);
    } else if (const float given = *static_cast<float*>(value); given != float(*entry)) {
      *entry = given;  // Otherwise the clock keeps the digits that a float lacks.
    }
  }
}

void Slot::write_mirrors() const {
  for (const auto [entry, value, is_double] : mirrors_) {
    if (is_double) {
      *static_cast<double*>(value) = *entry;
    } else {
      *static_cast<float*>(value) = float(*entry);
    }
  }
}

void Slot::move_weights(py::array weights) {
  if (!layout_.matches(weights)) throw py::value_error(name_ + " has another layout");
  const Buffer buffer = buffer_of_weights(weights);
  job.weights.data = buffer.data;
  if (!job.weights.extra) job.weights.storage = buffer.storage;
  extents_[0] = Extent(weights);
  weights_ = std::move(weights);
}

Handles Slot::held() const {
  Handles all(owners_.begin(), owners_.end());
  all.insert(all.end(), {weights_, user_projection_});
  return all;
}

void Slot::check_unchanged() const {
  if (weights_.data() != job.weights.data || !layout_.matches(weights_)) {
    throw py::value_error(name_ +
                          " was reshaped, resized or retyped in place after the optimizer was "
                          "built; undo that, or build a new optimizer");
  }
  if (!weights_.writeable()) throw py::value_error(name_ + " has been made read-only");
}

void Slot::take_nothing() {
  job.gradient = {};
  job.count = layout_.size();
  job.rows = nullptr;
  job.nonfinite = false;
  has_rows_ = false;
}

bool Slot::take_dense(py::handle gradient, bool converted) {
  take_nothing();
  if (is_plain_array(gradient)) {
    const auto array = py::reinterpret_borrow<py::array>(gradient);
    const std::optional<Buffer> buffer = buffer_of(array, job.is_double);
    if (!buffer || !layout_.matches_but_for_element(array)) return false;
    if (buffer->storage == Storage::bfloat16 && !converted) return false;  // They are integers.
    job.gradient = *buffer;
    return true;
  }
  if (has_met_unreadable_ && is_sparse(gradient)) return false;
  const std::optional<TensorValues> values = values_if_like(gradient, tensor_layout_);
  has_met_unreadable_ = !values;
  if (values) job.gradient = {values->data, storage_of(values->element, job.is_double).value()};
  return values.has_value();
}

Extent Slot::dense_gradient() const {
  const std::size_t size = value_size(job.gradient.storage, job.is_double ? 8 : 4);
  return {job.gradient.data, layout_.size() * size};
}

void Slot::check_rows(const std::int64_t* wrong, std::size_t table_rows) const {
  if (!wrong) return;
  throw py::index_error("row index " + std::to_string(*wrong) + " is out of range for " + name_ +
                        ", which has " + std::to_string(table_rows) + " rows");
}

void Slot::take_rows(py::handle indices, py::handle values, std::size_t axes) {
  std::size_t table_rows = 1;
  for (std::size_t axis = 0; axis < axes; ++axis) table_rows *= layout_.shape().at(axis);
  const std::size_t width = table_rows == 0 ? 0 : layout_.size() / table_rows;
  const bool within_rows = !region_ || (table_rows > 0 && region_->outer % table_rows == 0);
  const RuleInfo& rule = step_kernels().rules[job.rule];
  const bool needs_all = rule.trial != Trial::none || (rule.factors != Factors::none && axes != 1);
  if (job.code_width != 0 && job.code_width != width && layout_.size() > 0) {
    throw py::value_error(name_ +
                          " has int8 state, whose blocks this sparse gradient would split; "
                          "give it state_dtype='bfloat16'");
  }
  if (!layout_.c_order() || !within_rows || user_projection_ || needs_all || axes == 0) {
    throw py::value_error(name_ + " cannot take a sparse gradient");
  }
  const std::size_t count = py::len(indices);
  const auto* const index =
      static_cast<const std::int64_t*>(readable(indices, Element::int64, count));
  check_rows(rows_.sort(index, count, table_rows), table_rows);
  const void* const data = readable(values, real_element(job.is_double), count * width);
  take_nothing();
  if (job.is_double) {
    job.gradient.data = rows_.gather(static_cast<const double*>(data), width);
  } else {
    job.gradient.data = rows_.gather(static_cast<const float*>(data), width);
  }
  has_rows_ = true;
  job.rows = rows_.rows().data();
  job.width = width;
  job.count = rows_.rows().size() * width;
}

bool Slot::is_lazy() const {
  if (!backlog_.is_empty()) return true;
  const Group& group = *job.group;
  return has_rows_ && layout_.size() > 0 &&
         (job.average || group.l1 != 0 || group.weight_decay != 0 || group.decoupled_decay != 0);
}

void Slot::catch_up_for_step() {
  if (has_rows_) {
    backlog_.before_rows(job, layout_.size());
  } else if (job.gradient.data) {
    backlog_.catch_up_all(job);
  }
}

void Slot::note_missed_step() {
  if (has_rows_ || !backlog_.is_empty()) backlog_.after_step(job, has_rows_);
}

void Slot::catch_up(py::handle rows) {
  if (backlog_.is_empty()) return;
  check_unchanged();
  const std::size_t table_rows = layout_.shape()[0];
  if (rows.is_none() || backlog_.width() * table_rows != layout_.size()) {
    return backlog_.catch_up_all(job);
  }
  const std::size_t count = py::len(rows);
  const auto* const index = static_cast<const std::int64_t*>(readable(rows, Element::int64, count));
  check_rows(rows_.sort(index, count, table_rows), table_rows);
  const std::vector<std::int64_t>& distinct = rows_.list();
  backlog_.catch_up(job, distinct.data(), distinct.size());
}

void Slot::project_proposal(Workspace& workspace) {
  if (!region_ || job.count == 0) return;
  Region region = *region_;
  region.outer = job.count / (region.length * region.inner);  // Fewer for a sparse gradient.
  // A line that is not finite stays as it is, so that the fault shows in the weights.
  project(region, job.proposal, job.proposal, job.metric, job.threshold, workspace);
}

}  // namespace downslope
