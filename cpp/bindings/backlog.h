// The steps that a table's rows have missed, because their sparse gradients passed them over.
//
// Each row has a stamp: the time up to which it has felt the decay, the soft threshold and the
// averaging. For each time, one MissedSteps says what has happened since. Every step updates them
// all, which needs no division and loses no digits. So the record is kept short: when it is full,
// all rows catch up and time starts afresh.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/step_api.h"

namespace downslope {

class Backlog {
 public:
  bool is_empty() const { return since_.size() <= 1; }
  std::size_t width() const { return width_; }

  // Before the sweep of a job with rows: they catch up. `size` is that of the whole table.
  void before_rows(const Job& job, std::size_t size) {
    if (job.width != width_ || keep_of(job) <= 0) catch_up_all(job);
    if (is_empty()) stamps_.resize(size / (width_ = job.width));
    // Updating the record and catching up the table then cost about the same.
    longest_ = std::size_t(std::sqrt(double(size))) + 1;
    since_.reserve(longest_ + 2);
    if (since_.empty()) since_.emplace_back();
    catch_up(job, job.rows, job.count / width_);
  }

  // After a step in which the job had rows, or no gradient at all.
  void after_step(const Job& job, bool had_rows) {
    const double keep = had_rows ? keep_of(job) : 1, threshold = had_rows ? job.threshold : 0;
    const double share = job.average ? job.group->average_weight : 0;
    for (MissedSteps& missed : since_) {
      missed.keep *= keep;
      missed.threshold = keep * missed.threshold + threshold;
      missed.mean_keep *= 1 - share;
      missed.mean_weight += share * (missed.keep - missed.mean_weight);
      missed.mean_threshold += share * (missed.threshold - missed.mean_threshold);
    }
    since_.emplace_back();
    for (std::size_t k = 0; had_rows && k < job.count / width_; ++k) stamps_[job.rows[k]] = now();
    const bool divides = job.average && since_[0].threshold != 0 && since_[0].keep < kLeastKept;
    if (now() >= longest_ || keep <= 0 || divides) catch_up_all(job);
  }

  void catch_up(const Job& job, const std::int64_t* rows, std::size_t count) {
    if (is_empty() || count == 0) return;
    step_kernels().catch_up(job, {since_.data(), now(), stamps_.data(), rows, count, width_});
  }

  void catch_up_all(const Job& job) {
    catch_up(job, nullptr, stamps_.size());
    clear();
  }

  void clear() {
    if (is_empty()) return;
    since_.assign(1, {});
    std::fill(stamps_.begin(), stamps_.end(), 0);
  }

 private:
  // Finding when an entry reached zero divides by the decay so far, which must not cost digits.
  static constexpr double kLeastKept = 1.0 / 16;

  // Coupled decay comes here under plain SGD alone, where it is the same as decoupled decay.
  static double keep_of(const Job& job) {
    return 1 - job.group->lr * (job.group->weight_decay + job.group->decoupled_decay);
  }

  std::uint32_t now() const { return std::uint32_t(since_.size() - 1); }

  std::vector<MissedSteps> since_;
  std::vector<std::uint32_t> stamps_;
  std::size_t width_ = 0, longest_ = 0;
};

}  // namespace downslope
