// Memory for the solvers, which may not use the standard containers (see kernels/simd.h).
#pragma once

#include "kernels/parallel.h"

namespace downslope::DOWNSLOPE_ISA {

// Uninitialized, and aligned to a cache line. It may throw, so the only tasks that can make one are
// those of `in_teams`.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t n) { resize(n); }
  Buffer(const Buffer&) = delete;
  ~Buffer() { ::operator delete(memory_); }

  // The values are lost.
  void resize(size_t n) {
    if (n == size_) return;
    ::operator delete(memory_);
    memory_ = nullptr, values_ = nullptr, size_ = 0;
    if (n == 0) return;
    memory_ = ::operator new(n * sizeof(T) + kLine);
    values_ = reinterpret_cast<T*>((reinterpret_cast<std::uintptr_t>(memory_) + kLine) & -kLine);
    size_ = n;
  }

  DOWNSLOPE_INLINE T* data() const { return values_; }
  DOWNSLOPE_INLINE T& operator[](size_t i) const { return values_[i]; }

 private:
  static constexpr std::uintptr_t kLine = 64;
  void* memory_ = nullptr;
  T* values_ = nullptr;
  size_t size_ = 0;
};

template <class T>
DOWNSLOPE_INLINE void clear(T* x, size_t n) {
  if (n) __builtin_memset(x, 0, n * sizeof(T));
}

// Adds `count` arrays of this size, which follow each other, to `total`.
inline void add_copies(double* total, const double* copies, size_t size, size_t count) {
  each_range(size, workers_for(size * count), size * count, [=](size_t begin, size_t end) {
    each_block<kSegmentUnit>(begin, end, [=](size_t at, size_t n) {
      for (size_t k = 0; k < count; ++k) {
        each(n, [to = total + at, from = copies + k * size + at](size_t i)
                    DOWNSLOPE_LAMBDA { to[i] += from[i]; });
      }
    });
  });
}

// As `in_parallel`, for tasks that may throw or start regions of their own.
template <class Task>
void in_teams(int count, int threads, size_t values, Task task) {
  if (count == 1) return task(0);
  const auto run = [](void* context, int k) { (*static_cast<Task*>(context))(k); };
  run_in_teams({run, &task, count, values}, threads);
}

}  // namespace downslope::DOWNSLOPE_ISA
