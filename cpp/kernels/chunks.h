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

// Prefetching pays beyond this many values a worker. Narrow vectors are busy enough until the data
// leave the last cache, and wide ones wait as soon as they leave the second.
#if defined(__AVX512F__)
constexpr size_t kStreamingValues = 1 << 16;
#else
constexpr size_t kStreamingValues = 1 << 21;
#endif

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
  Tally total{};
  for (size_t c = 0; tallied && c < chunks; ++c) {
    total = {total.gradient + pass.tallies[c].gradient, total.step + pass.tallies[c].step};
  }
  return total;
}

constexpr size_t kPrefetchBytes = 1024;
constexpr size_t kPrefetchRows = 6;

// Calls body(at, from, n, ahead) on each block of [begin, end). `at` is the block's place in the
// weights and `from` its place in the gradient; `ahead` is a place in the weights worth
// prefetching.
template <class T, class Body>
DOWNSLOPE_INLINE void each_block_of(const Job& job, size_t begin, size_t end, Body body) {
  while (begin < end) {
    size_t stop = end, shift = 0, shift_ahead = kPrefetchBytes / sizeof(T);  // Shifts may wrap.
    if (job.rows) {
      const size_t row = begin / job.width;
      const size_t later = min(row + kPrefetchRows, job.count / job.width - 1);
      stop = min(end, (row + 1) * job.width);
      shift = (size_t(job.rows[row]) - row) * job.width;
      shift_ahead = (size_t(job.rows[later]) - row) * job.width;
    }
    each_block<kBlock>(begin, stop, [&](size_t from, auto n) DOWNSLOPE_LAMBDA {
      body(from + shift, from, n, from + shift_ahead);
    });
    begin = stop;
  }
}

}  // namespace downslope::DOWNSLOPE_ISA
