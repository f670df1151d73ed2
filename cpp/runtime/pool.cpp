#include "runtime/pool.h"

#include <algorithm>
#include <chrono>
#include <memory>
#include <system_error>
#include <thread>
#include <utility>

#include "runtime/futex.h"
#include "runtime/task_queue.h"

namespace downslope {
namespace {

using namespace std::chrono_literals;
using Time = std::chrono::steady_clock;

// How long a thread polls before it sleeps. Being woken takes about this long, and so does the
// Python code between two kernels of one iteration.
constexpr auto kPollTime = 50us;

// For this part of that time it keeps its core. Yielding is a system call, which would delay
// regions that follow each other closely.
constexpr auto kSpinTime = 4us;

// Sleeping helpers are woken once regions in close succession have added up to this many values,
// which take one thread about twice kPollTime. Less work would be over before they came.
constexpr std::size_t kValuesWorthWaking = 1 << 18;

// Helpers that took less than this share of the work found the cores busy. They are then woken half
// as often, down to once in kMostBackoff times, until they are of use again.
constexpr double kUsefulShare = 0.125;
constexpr int kMostBackoff = 32;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Whether ready() came true within kPollTime.
template <class Ready>
bool poll(Ready ready) {
  if (ready()) return true;
  for (const auto start = Time::now(); !ready();) {
    const auto waited = Time::now() - start;
    if (waited > kPollTime) return false;
    waited < kSpinTime ? relax() : std::this_thread::yield();
  }
  return true;
}

// Never destroyed, since its helpers outlive the interpreter.
class Pool {
 public:
  bool try_run(const Tasks& tasks, int threads) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    threads = std::min(threads, queue_.capacity());
    queue_.fill(tasks, threads);
    regions_.fetch_add(1);
    if (Time::now() - last_end_ > kPollTime) recent_values_ = 0;
    recent_values_ += tasks.values;
    if (recent_values_ >= kValuesWorthWaking) wake(threads - 1);
    const int own_tasks = queue_.drain(0);
    if (own_tasks < tasks.count) wait_for_helpers();
    if (wakings_skipped_ == 0) {
      tasks_since_waking_ += tasks.count;
      own_tasks_since_waking_ += own_tasks;
    }
    last_end_ = Time::now();
    busy_.store(false, std::memory_order_release);
    return true;
  }

 private:
  void wake(int helpers) {
    const int due = int(std::min<std::size_t>(recent_values_ / kValuesWorthWaking, kMostBackoff));
    recent_values_ = 0;
    if (polling_.load() >= helpers) return;
    if (tasks_since_waking_ > 0) {
      const bool helped = 1 - own_tasks_since_waking_ / tasks_since_waking_ >= kUsefulShare;
      backoff_ = helped ? 1 : std::min(2 * backoff_, kMostBackoff);
      tasks_since_waking_ = own_tasks_since_waking_ = 0;
    }
    if ((wakings_skipped_ += due) < backoff_) return;
    wakings_skipped_ = 0;
    hire(helpers);
    wake_sleepers(regions_);
  }

  void hire(int helpers) {
    try {
      for (; helpers_ < helpers; ++helpers_) std::thread(&Pool::help, this, helpers_ + 1).detach();
    } catch (const std::system_error&) {
      // The process may start no more threads, so those that it has take the work.
    }
  }

  // A helper that has lost its core in the middle of a task can move to ours once we sleep.
  void wait_for_helpers() {
    std::atomic<int>& unfinished = queue_.unfinished;
    if (poll([&] { return unfinished.load() == 0; })) return;
    while (const int left = unfinished.load()) sleep_while_equal(unfinished, left);
  }

  [[noreturn]] void help(int thread) {
    while (true) {
      int seen = regions_.load();
      const auto is_new = [&] { return regions_.load() != seen; };
      polling_.fetch_add(1);
      while (thread < queue_.threads()) {
        seen = regions_.load();
        if (queue_.drain(thread) > 0) wake_sleepers(queue_.unfinished);
        if (!poll(is_new)) break;
      }
      polling_.fetch_sub(1);
      sleep_while_equal(regions_, seen);
    }
  }

  TaskQueue queue_{most_threads()};
  alignas(64) std::atomic<int> regions_{0};  // Started so far. It may wrap.
  alignas(64) std::atomic<int> polling_{0};  // Helpers that need no waking.

  // These belong to the thread that holds `busy_`.
  alignas(64) std::atomic<bool> busy_{false};
  int helpers_ = 0;
  std::size_t recent_values_ = 0;
  Time::time_point last_end_;
  int backoff_ = 1, wakings_skipped_ = 0;
  double tasks_since_waking_ = 0, own_tasks_since_waking_ = 0;
};

constexpr int kMostPools = 256;  // Teams beyond these share them, and may find them busy.
std::atomic<Pool*> pools[kMostPools];

std::atomic<bool> is_timing{false};
thread_local Time::duration in_regions{};

// Null if there is no memory for it.
Pool* pool_of(int number) {
  std::atomic<Pool*>& slot = pools[number % kMostPools];
  Pool* known = slot.load(std::memory_order_acquire);
  if (known) return known;
  try {
    auto made = std::make_unique<Pool>();
    return slot.compare_exchange_strong(known, made.get()) ? made.release() : known;
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

}  // namespace

double time_regions(bool is_on) {
  is_timing = is_on;
  return std::chrono::duration<double>(std::exchange(in_regions, {})).count();
}

void run_on_pool(const Tasks& tasks, int threads, int number) {
  if (is_timing && threads > 1) {
    const auto start = Time::now();
    const auto before = in_regions;  // Regions within this one add to it too.
    for (int task = 0; task < tasks.count; ++task) tasks.run(tasks.context, task);
    in_regions = before + (Time::now() - start);
    return;
  }
  if (Pool* const pool = threads > 1 ? pool_of(number) : nullptr) {
    if (pool->try_run(tasks, threads)) return;
  }
  for (int task = 0; task < tasks.count; ++task) tasks.run(tasks.context, task);
}

void abandon_pool() {
  for (std::atomic<Pool*>& slot : pools) slot = nullptr;
}

}  // namespace downslope
