// Walking the arrays of a pass as one range of fixed chunks.
#pragma once

#include "kernels/parallel.h"
#include "kernels/reduce.h"
#include "kernels/storage.h"

namespace downslope::DOWNSLOPE_ISA {

// The chunks of one job that fall to one task.
struct Share {
  size_t first, last;
  Tally* tallies;             // Indexed by the job's own chunk numbers.
  bool in_cache;              // See kMostCachedValues.
  const Job* next = nullptr;  // The job that this thread will start on then, if any.
};

constexpr size_t kJobOverhead = 128;  // What starting on an array costs, in values.

// A pass over no more than this fits in the last cache of most CPUs, with its state.
constexpr size_t kMostCachedValues = 3 << 19;

// The hardware's prefetcher has to learn each array afresh, which tells on shorter ones than this.
constexpr size_t kLongRun = 1 << 15;

DOWNSLOPE_INLINE Tally operator+(Tally a, Tally b) {
  return {a.gradient + b.gradient, a.step + b.step};
}

inline Tally total_of(const Tally* tallies, size_t count) {
  Tally total{};
  for (size_t c = 0; c < count; ++c) total = total + tallies[c];
  return total;
}

// Calls body(job, share) on parts of the whole range, which are the same in every step. Each task
// has its own copy of the body. Returns the sum of the tallies, if the body was to fill them.
template <class Body>
Tally each_share(const Pass& pass, bool tallied, Body body) {
  size_t cost = 0, chunks = 0;
  for (size_t j = 0; j < pass.job_count; ++j) {
    Job& job = *pass.jobs[j];
    job.start = cost, job.first_chunk = chunks;
    cost += job.count + kJobOverhead, chunks += divide_up(job.count, kChunk);
  }
  const int workers = workers_for(cost), tasks = tasks_for(cost, workers);
  in_parallel(tasks, workers, cost, [&](int task) {
    const size_t begin = share_start(cost, task, tasks), end = share_start(cost, task + 1, tasks);
    size_t first = 0;  // The last job that starts by `begin`.
    for (size_t after = pass.job_count; after - first > 1;) {
      const size_t middle = (first + after) / 2;
      (pass.jobs[middle]->start <= begin ? first : after) = middle;
    }
    Body own = body;
    for (size_t j = first; j < pass.job_count && pass.jobs[j]->start < end; ++j) {
      Job& job = *pass.jobs[j];
      const size_t start = job.start, job_chunks = divide_up(job.count, kChunk);
      const auto chunk_at = [&](size_t place) {  // The chunk whose start is nearest.
        if (place >= start + job.count) return job_chunks;
        return place <= start ? 0 : (place - start + kChunk / 2) / kChunk;
      };
      const bool goes_on = j + 1 < pass.job_count && start + job.count + kJobOverhead < end;
      const bool in_cache = cost <= kMostCachedValues && (job.count >= kLongRun || cost < kLongRun);
      const Share share{chunk_at(begin), chunk_at(end), pass.tallies + job.first_chunk, in_cache,
                        goes_on && !in_cache ? pass.jobs[j + 1] : nullptr};
      if (share.first < share.last) own(job, share);
    }
  });
  return total_of(pass.tallies, tallied ? chunks : 0);
}

// The same for one job, with body(share).
template <class Body>
void each_share_of(const Job& job, Tally* tallies, int workers, Body body) {
  each_range(divide_up(job.count, kChunk), workers, job.count,
             [&](size_t first, size_t last) { body(Share{first, last, tallies, false}); });
}

constexpr size_t kLargeJob = 1 << 17;  // Values that repay starting the threads for several passes.

// Calls body(job, tallies, workers) on each job, for work that passes over an array several times
// and so finds it in the cache. The threads share a large job, and take small ones whole.
template <class Body>
Tally each_job(const Pass& pass, bool tallied, Body body) {
  const auto cost_if_small = [](const Job& job) {
    return job.count < kLargeJob ? job.count + kJobOverhead : 0;
  };
  size_t cost = 0, chunks = 0;
  for (size_t j = 0; j < pass.job_count; ++j) {
    Job& job = *pass.jobs[j];
    if (job.count >= kLargeJob) body(job, pass.tallies + chunks, workers_for(job.count));
    cost += cost_if_small(job);
    chunks += divide_up(job.count, kChunk);
  }
  each_range(cost, workers_for(cost), cost, [&](size_t begin, size_t end) {
    Tally* tallies = pass.tallies;
    for (size_t j = 0, start = 0; j < pass.job_count && start < end; ++j) {
      Job& job = *pass.jobs[j];
      if (start >= begin && job.count > 0 && job.count < kLargeJob) body(job, tallies, 1);
      start += cost_if_small(job);
      tallies += divide_up(job.count, kChunk);
    }
  });
  return total_of(pass.tallies, tallied ? chunks : 0);
}

constexpr size_t kPrefetchRows = 6;

// Calls body(stretch) on each stretch of [begin, end) in the gradient. A block of codes is never
// split: it belongs to the range in which it starts.
template <class Body>
DOWNSLOPE_INLINE void each_stretch_of(const Job& job, size_t begin, size_t end, Body body) {
  if (const size_t width = job.code_width; width % kBlock != 0) {
    const auto next_start = [=](size_t place) {
      const size_t column = place % width;
      return place + min(-column % kBlock, width - column);
    };
    begin = next_start(begin);
    end = next_start(end);
  }
  while (begin < end) {
    size_t stop = end, shift = 0, shift_ahead = kStretch;  // Shifts may wrap.
    if (job.rows) {
      const size_t row = begin / job.width;
      const size_t later = min(row + kPrefetchRows, job.count / job.width - 1);
      stop = min(end, (row + 1) * job.width);
      shift = (size_t(job.rows[row]) - row) * job.width;
      shift_ahead = (size_t(job.rows[later]) - row) * job.width;
    }
    Stretch stretch = stretch_at(job.code_width, begin + shift, stop + shift);
    stretch.from = begin, stretch.ahead = begin + shift_ahead;
    body(stretch);
    begin += stretch.n;
  }
}

}  // namespace downslope::DOWNSLOPE_ISA
