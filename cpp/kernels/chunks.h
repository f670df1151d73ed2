// Walking the arrays of a pass as one range of fixed chunks.
#pragma once

#include "kernels/parallel.h"
#include "kernels/reduce.h"
#include "kernels/storage.h"

namespace downslope::DOWNSLOPE_ISA {

// The chunks of one job that fall to one task.
struct Share {
  size_t first, last;
  Tally* tallies;  // Indexed by the job's own chunk numbers.
  bool streams;    // The pass is large enough for prefetching to pay.
};

constexpr size_t kJobOverhead = 128;  // What starting on an array costs, in values.

// Prefetching pays beyond this many values a worker, where the data leave the second cache.
constexpr size_t kStreamingValues = 1 << 16;

DOWNSLOPE_INLINE Tally operator+(Tally a, Tally b) {
  return {a.gradient + b.gradient, a.step + b.step};
}

inline Tally total_of(const Tally* tallies, size_t count) {
  Tally total{};
  for (size_t c = 0; c < count; ++c) total = total + tallies[c];
  return total;
}

// Calls body(job, share) on stretches of the whole range, which are the same in every step.
// Returns the sum of the tallies, if the body was to fill them.
template <class Body>
Tally each_share(const Pass& pass, bool tallied, Body body) {
  size_t cost = 0, chunks = 0;
  for (size_t j = 0; j < pass.job_count; ++j) {
    cost += pass.jobs[j]->count + kJobOverhead;
    chunks += divide_up(pass.jobs[j]->count, kChunk);
  }
  const int workers = workers_for(cost), tasks = tasks_for(cost, workers);
  const bool streams = cost / workers > kStreamingValues;
  in_parallel(tasks, workers, cost, [&](int task) {
    const size_t begin = share_start(cost, task, tasks), end = share_start(cost, task + 1, tasks);
    Tally* tallies = pass.tallies;
    for (size_t j = 0, start = 0; j < pass.job_count && start < end; ++j) {
      Job& job = *pass.jobs[j];
      const size_t job_chunks = divide_up(job.count, kChunk);
      const auto chunk_at = [&](size_t place) {  // The chunk whose start is nearest.
        if (place >= start + job.count) return job_chunks;
        return place <= start ? 0 : (place - start + kChunk / 2) / kChunk;
      };
      const Share share{chunk_at(begin), chunk_at(end), tallies, streams};
      if (share.first < share.last) body(job, share);
      start += job.count + kJobOverhead;
      tallies += job_chunks;
    }
  });
  return total_of(pass.tallies, tallied ? chunks : 0);
}

// The same for one job, with body(share).
template <class Body>
void each_share_of(const Job& job, Tally* tallies, int workers, Body body) {
  const bool streams = job.count / workers > kStreamingValues;
  each_range(divide_up(job.count, kChunk), workers, job.count,
             [&](size_t first, size_t last) { body(Share{first, last, tallies, streams}); });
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

constexpr size_t kPrefetchBytes = 1024;
constexpr size_t kPrefetchRows = 6;

// Calls body(at, from, n, ahead) on each stretch of [begin, end). `at` is its place in the weights
// and `from` its place in the gradient; `ahead` is a place in the weights worth prefetching. A
// block of codes is never split: it belongs to the range in which it starts.
template <class Body>
DOWNSLOPE_INLINE void each_stretch_of(const Job& job, size_t begin, size_t end, Body body) {
  const size_t ragged = job.code_width % kBlock ? job.code_width : 0;
  if (ragged) {
    const auto next_start = [=](size_t place) {
      const size_t column = place % ragged;
      return place + min(-column % kBlock, ragged - column);
    };
    begin = next_start(begin);
    end = next_start(end);
  }
  while (begin < end) {
    size_t stop = end, shift = 0, shift_ahead = 2 * kStretch;  // Shifts may wrap.
    if (ragged) stop = min(end, (begin / ragged + 1) * ragged);
    if (job.rows) {
      const size_t row = begin / job.width;
      const size_t later = min(row + kPrefetchRows, job.count / job.width - 1);
      stop = min(end, (row + 1) * job.width);
      shift = (size_t(job.rows[row]) - row) * job.width;
      shift_ahead = (size_t(job.rows[later]) - row) * job.width;
    }
    for (size_t from = begin; from < stop; from += kStretch) {
      body(from + shift, from, min(kStretch, stop - from), from + shift_ahead);
    }
    begin = stop;
  }
}

}  // namespace downslope::DOWNSLOPE_ISA
