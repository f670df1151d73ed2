// How many threads run, and the library's only parallel region.
#pragma once

#include <cstddef>

namespace downslope {

// The count that was set, or else the least of OpenMP's count and the two limits below.
int thread_count();
int most_threads();
void set_thread_count(int count);  // 0 returns to the default.

// The CPUs that the process may use, or what OMP_NUM_THREADS asks for if `requested`.
void set_default_thread_count(int count, bool requested);
// threadpoolctl's limit, for all threads of the process. 0 is none.
void set_thread_limit(int limit);
int thread_limit();

// After a fork. GNU OpenMP would wait for threads that the child does not have.
void mark_forked();

// How many threads pay for `values` array entries of cheap arithmetic.
int workers_for(std::size_t values);

// run(context, task) for each task in [0, count). Tasks must not throw, and must not wait for each
// other, since any number of them may fall to one thread.
struct Tasks {
  void (*run)(void* context, int task);
  void* context;
  int count;
  std::size_t values;  // Their work, in array entries of cheap arithmetic.
};

void run_tasks(const Tasks& tasks, int threads);

// For long tasks, which may throw and may start regions of their own. Each of those gets an equal
// share of `threads`. The first exception is thrown again once all tasks have ended.
void run_in_teams(const Tasks& tasks, int threads);

// Until the end of the scope, this thread's regions run on OpenMP's threads if `wanted` and if they
// are PyTorch's. Those are awake after its backward pass, and would compete with any others.
class BorrowOpenmpThreads {
 public:
  explicit BorrowOpenmpThreads(bool wanted);
  ~BorrowOpenmpThreads();
  BorrowOpenmpThreads(const BorrowOpenmpThreads&) = delete;
  BorrowOpenmpThreads& operator=(const BorrowOpenmpThreads&) = delete;

 private:
  bool before_;
};

}  // namespace downslope
