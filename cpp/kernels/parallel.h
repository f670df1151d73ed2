// Splitting a range over threads so that the result does not depend on their number.
#pragma once

#include "kernels/simd.h"
#include "runtime/threads.h"

namespace downslope::DOWNSLOPE_ISA {

// Calls task(k) for k in [0, count), on up to `workers` threads. `values` is their whole work.
template <class Task>
void in_parallel(int count, int workers, size_t values, Task task) {
  if (count == 1) return task(0);
  const auto run = [](void* context, int k) { (*static_cast<Task*>(context))(k); };
  run_tasks({run, &task, count, values}, workers);
}

// A thread's share is cut into several tasks, so that others can take over from one that is late.
// Starting a task costs about as much as a few hundred values.
constexpr size_t kValuesPerTask = 16384, kMostTasksPerWorker = 32;

DOWNSLOPE_INLINE int tasks_for(size_t values, int workers) {
  if (workers == 1) return 1;
  return workers * int(clamp<size_t>(values / workers / kValuesPerTask, 1, kMostTasksPerWorker));
}

DOWNSLOPE_INLINE size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

// Where share k of n items begins.
DOWNSLOPE_INLINE size_t share_start(size_t n, int k, int shares) {
  return n / shares * k + n % shares * k / shares;
}

// Calls body(first, last) on ranges that cover n independent items, whose whole work is `values`.
template <class Body>
void each_range(size_t n, int workers, size_t values, Body body) {
  const int tasks = int(clamp<size_t>(n, 1, tasks_for(values, workers)));
  in_parallel(tasks, workers, values, [&](int task) {
    body(share_start(n, task, tasks), share_start(n, task + 1, tasks));
  });
}

constexpr size_t kMostSegments = 256;
constexpr size_t kSegmentUnit = 4096;

// Calls body(index, begin, end) on segments of [0, n) that depend on n alone. Returns their number.
template <class Body>
size_t each_segment(size_t n, int workers, Body body) {
  const size_t length = kSegmentUnit * (1 + n / (kSegmentUnit * kMostSegments));
  const size_t segments = divide_up(n, length);
  const int tasks = tasks_for(n, workers);
  in_parallel(tasks, workers, n, [&](int task) {
    const size_t last = share_start(segments, task + 1, tasks);
    for (size_t s = share_start(segments, task, tasks); s < last; ++s) {
      body(s, s * length, min(n, (s + 1) * length));
    }
  });
  return segments;
}

// Calls body(i) for i in [0, n), vectorized and threaded.
template <class Body>
void parallel_each(size_t n, int workers, Body body) {
  if (n <= kSegmentUnit) return each(n, body);
  each_segment(n, workers, [&](size_t, size_t begin, size_t end) {
    each(end - begin, [=](size_t i) DOWNSLOPE_LAMBDA { body(begin + i); });
  });
}

// Adds up part(begin, end) over the segments, in their order.
template <class Part>
auto parallel_total(size_t n, int workers, Part part) {
  if (n <= kSegmentUnit) return part(size_t{0}, n);
  decltype(part(n, n)) parts[kMostSegments];
  const size_t segments = each_segment(
      n, workers, [&](size_t s, size_t begin, size_t end) { parts[s] = part(begin, end); });
  auto total = parts[0];
  for (size_t s = 1; s < segments; ++s) total = total + parts[s];
  return total;
}

}  // namespace downslope::DOWNSLOPE_ISA
