// How many threads run, and the library's only parallel region.
#pragma once

#include <cstddef>

namespace downslope {

bool has_openmp();

// The count that was set, or else OpenMP's count. Always 1 after a fork, where GNU OpenMP would
// wait for threads that the child does not have.
int thread_count();
void set_thread_count(int count);  // 0 returns to the default.
// Caps the default at `limit`, and at the CPUs that the process may run on.
void limit_default_thread_count(int limit);
void mark_forked();

// How many workers pay for `values` array entries of cheap arithmetic.
int workers_for(std::size_t values);

// Calls task(context, worker) once for each worker in [0, workers). Tasks must not throw, and must
// not wait for each other: they share threads when OpenMP grants fewer than were asked for.
void run_workers(int workers, void (*task)(void*, int), void* context);

}  // namespace downslope
