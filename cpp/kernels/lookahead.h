// Prefetching for a sweep whose stages each run over a whole stretch.
//
// A core can wait for only some twenty cache lines at once. If one stage asked for all that the
// next stretch needs, it would stall, and memory would be idle during the others. So each stage
// gets a part of the lines, and asks for a few with each block that it works on.
#pragma once

#include "kernels/simd.h"
#include "kernels/step_api.h"

namespace downslope::DOWNSLOPE_ISA {

// One of the cache lines that a block of some array has.
struct BlockLine {
  std::uintptr_t first;  // That of the array's first block.
  size_t value_size;
};

struct Prefetch {
  const BlockLine *begin = nullptr, *end = nullptr;
  size_t place = 0;

  // For the block at `offset` in the stretch. The addresses may lie past the arrays' ends.
  DOWNSLOPE_INLINE void operator()(size_t offset) const {
    for (const BlockLine* line = begin; line != end; ++line) {
      const std::uintptr_t address = line->first + (place + offset) * line->value_size;
      __builtin_prefetch(reinterpret_cast<const void*>(address));
    }
  }
};

class Lookahead {
 public:
  Lookahead() {}  // Leaves the lines unset, since there are many.

  void add(const void* array, size_t value_size) {
    static_assert(kBlock == 64, "a block has as many cache lines as a value has bytes");
    for (size_t k = 0; array && k < value_size; ++k) {
      lines_[count_++] = {reinterpret_cast<std::uintptr_t>(array) + 64 * k, value_size};
    }
  }

  void divide_among(int stages) { share_ = (count_ + stages - 1) / stages; }

  DOWNSLOPE_INLINE Prefetch part(int stage, size_t place) const {
    return {lines_ + min(stage * share_, count_), lines_ + min((stage + 1) * share_, count_),
            place};
  }

 private:
  BlockLine lines_[(kMostStates + 3) * sizeof(double)];  // With gradient, weights and average.
  int count_ = 0, share_ = 0;
};

}  // namespace downslope::DOWNSLOPE_ISA
