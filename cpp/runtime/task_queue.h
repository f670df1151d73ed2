// The tasks of one parallel region, shared out by work stealing.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "runtime/float_mode.h"
#include "runtime/threads.h"

namespace downslope {

// Each thread owns a run of consecutive tasks, the same run in every region of that size, so its
// data are still in its cache. It takes them from the front, and then takes what the others have
// left from the back. So the tasks of a thread that is late, or never comes, cost no waiting.
//
// A queue is reused from region to region, and a thread may look at it at any time. It reads
// `tasks_` only while it holds a task, and the region cannot end until that task has.
class TaskQueue {
 public:
  explicit TaskQueue(int most_threads) : runs_(most_threads) {}

  int capacity() const { return int(runs_.size()); }
  int threads() const { return threads_.load(std::memory_order_relaxed); }

  // The last region must have ended.
  void fill(const Tasks& tasks, int threads) {
    tasks_ = tasks;
    float_mode_ = current_float_mode();
    unfinished.store(tasks.count, std::memory_order_relaxed);
    threads_.store(threads, std::memory_order_relaxed);
    const auto start = [&](std::uint64_t thread) { return thread * tasks.count / threads; };
    for (int thread = 0; thread < threads; ++thread) {
      runs_[thread].ends.store(start(thread + 1) << 32 | start(thread), std::memory_order_release);
    }
  }

  // Runs tasks until none is left to take. Returns how many this thread ran.
  int drain(int thread) {
    const int count = threads();
    int task = 0, done = 0;
    const auto take = [&](int offset) {
      return runs_[(thread + offset) % count].take(offset == 0, task);
    };
    for (int offset = 0; offset < count; ++offset) {
      for (; take(offset); ++done) {
        const ScopedFloatMode mode(float_mode_);
        tasks_.run(tasks_.context, task);
      }
    }
    if (done > 0) unfinished.fetch_sub(done);
    return done;
  }

  alignas(64) std::atomic<int> unfinished{0};

 private:
  struct alignas(64) Run {
    std::atomic<std::uint64_t> ends{0};  // The back in the high half, and the front in the low.

    bool take(bool from_front, int& task) {
      std::uint64_t seen = ends.load(std::memory_order_relaxed);
      while (true) {
        const std::uint32_t front = std::uint32_t(seen), back = std::uint32_t(seen >> 32);
        if (front == back) return false;
        const std::uint64_t rest = from_front ? seen + 1 : seen - (std::uint64_t{1} << 32);
        task = int(from_front ? front : back - 1);
        if (ends.compare_exchange_weak(seen, rest, std::memory_order_acquire)) return true;
      }
    }
  };

  alignas(64) Tasks tasks_{};
  std::uint64_t float_mode_ = 0;
  std::atomic<int> threads_{0};
  std::vector<Run> runs_;
};

}  // namespace downslope
