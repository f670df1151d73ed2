#include "runtime/threads.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <utility>

#include "runtime/openmp.h"
#include "runtime/pool.h"
#include "runtime/task_queue.h"

namespace downslope {
namespace {

// A share smaller than this takes less time than handing it to a thread that is awake.
constexpr std::size_t kValuesPerWorker = 8192;

std::atomic<int> chosen_count{0}, default_count{1}, count_limit{0};
std::atomic<bool> default_is_requested{false}, forked{false};
thread_local bool borrows_openmp = false;

// Of a thread that is in a task of run_in_teams. The others have a size of 0, and the first pool.
struct Team {
  int size, pool;
};
thread_local Team team{};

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
  if (team.size) return team.size;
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

void mark_forked() {
  forked = true;
  abandon_pool();
}

int workers_for(std::size_t values) {
  const std::size_t shares = values / kValuesPerWorker;
  return shares < 2 ? 1 : static_cast<int>(std::min<std::size_t>(shares, thread_count()));
}

void run_tasks(const Tasks& tasks, int threads) {
  if (team.size == 1) threads = 1;
  if (!try_run_on_openmp(tasks, threads)) run_on_pool(tasks, threads, team.pool);
}

void run_in_teams(const Tasks& tasks, int threads) {
  struct Shared {
    Tasks tasks;
    int size, first_pool;
    std::atomic<bool> has_failed;
    std::exception_ptr error;
  } region{tasks, std::max(threads / std::max(tasks.count, 1), 1), team.pool + 1, false, nullptr};
  const auto run = [](void* context, int task) {
    Shared& shared = *static_cast<Shared*>(context);
    const Team before = std::exchange(team, {shared.size, shared.first_pool + task * shared.size});
    try {
      shared.tasks.run(shared.tasks.context, task);
    } catch (...) {
      if (!shared.has_failed.exchange(true)) shared.error = std::current_exception();
    }
    team = before;
  };
  run_on_pool({run, &region, tasks.count, tasks.values}, std::min(threads, tasks.count), team.pool);
  if (region.error) std::rethrow_exception(region.error);
}

BorrowOpenmpThreads::BorrowOpenmpThreads(bool wanted) : before_(borrows_openmp) {
  borrows_openmp = wanted;
}

BorrowOpenmpThreads::~BorrowOpenmpThreads() { borrows_openmp = before_; }

}  // namespace downslope
