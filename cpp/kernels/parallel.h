// Splitting a range over threads so that the result does not depend on their number.
#pragma once

#include "kernels/simd.h"
#include "runtime/threads.h"

namespace downslope::DOWNSLOPE_ISA {

template <class Task>
void in_parallel(int workers, Task task) {
  if (workers == 1) return task(0);
  run_workers(
      workers, [](void* context, int worker) { (*static_cast<Task*>(context))(worker); }, &task);
}

DOWNSLOPE_INLINE size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

// Where a worker's share of n items begins.
DOWNSLOPE_INLINE size_t share_start(size_t n, int worker, int workers) {
  return n / workers * worker + n % workers * worker / workers;
}

constexpr size_t kMostSegments = 256;
constexpr size_t kSegmentUnit = 4096;

// Calls body(index, begin, end) on segments of [0, n) that depend on n alone. Returns their number.
template <class Body>
size_t each_segment(size_t n, int workers, Body body) {
  const size_t length = kSegmentUnit * (1 + n / (kSegmentUnit * kMostSegments));
  const size_t segments = divide_up(n, length);
  in_parallel(workers, [&](int worker) {
    const size_t last = share_start(segments, worker + 1, workers);
    for (size_t s = share_start(segments, worker, workers); s < last; ++s) {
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
