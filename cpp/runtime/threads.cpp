#include "runtime/threads.h"

#include <algorithm>
#include <atomic>

#if defined(_OPENMP)
#include <omp.h>
#endif

namespace downslope {
namespace {

// A share smaller than this takes less time than starting and joining a spinning thread.
constexpr std::size_t kValuesPerWorker = 8192;

std::atomic<int> chosen{0};
std::atomic<int> default_limit{0};
std::atomic<bool> forked{false};

}  // namespace

void set_thread_count(int count) { chosen = count; }

void limit_default_thread_count(int limit) { default_limit = limit; }

void mark_forked() { forked = true; }

int workers_for(std::size_t values) {
  const std::size_t shares = values / kValuesPerWorker;
  return shares < 2 ? 1 : static_cast<int>(std::min<std::size_t>(shares, thread_count()));
}

#if defined(_OPENMP)

bool has_openmp() { return true; }

int thread_count() {
  if (forked) return 1;
  if (const int count = chosen) return count;
  const int limit = default_limit, wanted = omp_get_max_threads();
  return limit == 0 ? wanted : std::min({wanted, omp_get_num_procs(), limit});
}

void run_workers(int workers, void (*task)(void*, int), void* context) {
  if (workers == 1) return task(context, 0);
  // The team is always whole, even for fewer workers: GNU OpenMP ends the threads that a smaller
  // team leaves out, and the next region, ours or PyTorch's, would have to start them again.
#pragma omp parallel num_threads(thread_count())
  for (int worker = omp_get_thread_num(); worker < workers; worker += omp_get_num_threads()) {
    task(context, worker);
  }
}

#else

bool has_openmp() { return false; }

int thread_count() { return 1; }

void run_workers(int workers, void (*task)(void*, int), void* context) {
  for (int worker = 0; worker < workers; ++worker) task(context, worker);
}

#endif

}  // namespace downslope
