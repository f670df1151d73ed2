#include "runtime/threads.h"

#include <algorithm>
#include <atomic>
#include <thread>

#include "runtime/openmp.h"
#include "runtime/pool.h"
#include "runtime/task_queue.h"

namespace downslope {
namespace {

// A share smaller than this takes less time than handing it to a thread that is awake.
constexpr std::size_t kValuesPerWorker = 8192;

std::atomic<int> chosen_count{0}, default_count{1}, count_limit{0};
std::atomic<bool> default_is_requested{false}, forked{false};
thread_local bool is_serial = false, borrows_openmp = false;

// OpenMP's count is how PyTorch's set_num_threads reaches us.
int default_thread_count() {
  const Openmp* const openmp = shared_openmp();
  if (!openmp) return default_count;
  const int count = openmp->max_threads();
  return default_is_requested ? count : std::min({count, openmp->processors(), +default_count});
}

bool try_run_on_openmp(const Tasks& tasks, int threads) {
  if (!borrows_openmp || forked || !shared_openmp()) return false;
  TaskQueue queue(threads);
  queue.fill(tasks, threads);
  const auto drain = [](void* data) {
    TaskQueue& shared = *static_cast<TaskQueue*>(data);
    if (const int thread = shared_openmp()->thread_number(); thread < shared.threads()) {
      shared.drain(thread);
    }
  };
  // The team is always whole, even for fewer threads: GNU OpenMP ends the threads that a smaller
  // team leaves out, and the next region, ours or PyTorch's, would have to start them again.
  shared_openmp()->parallel(drain, &queue, thread_count(), 0);
  return true;
}

}  // namespace

// OpenMP ends the process when it cannot start a thread, so absurd counts must not reach it.
int most_threads() {
  static const int most = std::max(64, 4 * int(std::thread::hardware_concurrency()));
  return most;
}

int thread_count() {
  if (is_serial) return 1;
  if (const int count = chosen_count) return count;
  const int limit = count_limit;
  return std::min({default_thread_count(), most_threads(), limit ? limit : most_threads()});
}

void set_thread_count(int count) { chosen_count = std::clamp(count, 0, most_threads()); }

void set_default_thread_count(int count, bool requested) {
  default_count = std::max(count, 1);
  default_is_requested = requested;
}

void set_thread_limit(int limit) { count_limit = std::max(limit, 0); }

int thread_limit() { return count_limit; }

void make_this_thread_serial() { is_serial = true; }

void mark_forked() {
  forked = true;
  abandon_pool();
}

int workers_for(std::size_t values) {
  const std::size_t shares = values / kValuesPerWorker;
  return shares < 2 ? 1 : static_cast<int>(std::min<std::size_t>(shares, thread_count()));
}

void run_tasks(const Tasks& tasks, int threads) {
  if (!try_run_on_openmp(tasks, threads)) run_on_pool(tasks, threads);
}

BorrowOpenmpThreads::BorrowOpenmpThreads(bool wanted) : before_(borrows_openmp) {
  borrows_openmp = wanted;
}

BorrowOpenmpThreads::~BorrowOpenmpThreads() { borrows_openmp = before_; }

}  // namespace downslope
