// The library's own threads.
//
// A step usually follows a matrix product, whose BLAS threads are still spinning. OpenMP would wait
// for its whole team to get a core, which takes a scheduler's time slice, and would then spin
// through the next product. Here the caller starts at once and waits only for tasks that a helper
// has taken, and a helper gives its core to any thread that wants it.
#pragma once

#include "runtime/threads.h"

namespace downslope {

// Runs the tasks on this thread and up to `threads` - 1 helpers. If another region has the helpers,
// this thread runs them all. A region within another takes its helpers from another `number`.
void run_on_pool(const Tasks& tasks, int threads, int number);

// For the benchmarks. While it is on, every region runs on its caller alone. Each call returns the
// seconds that regions of several tasks have taken since the last.
double time_regions(bool is_on);

// For a forked child, which has none of the parent's threads.
void abandon_pool();

}  // namespace downslope
