// The floating-point mode of the calling thread.
#pragma once

#include <cstdint>

namespace downslope {

std::uint64_t current_float_mode();

// Puts the thread in another mode until the end of the scope.
class ScopedFloatMode {
 public:
  explicit ScopedFloatMode(std::uint64_t mode);
  ~ScopedFloatMode();
  ScopedFloatMode(const ScopedFloatMode&) = delete;
  ScopedFloatMode& operator=(const ScopedFloatMode&) = delete;

 private:
  std::uint64_t saved_;
};

// Treats subnormal numbers as zero until the end of the scope. Moments decay through the subnormal
// range when gradients vanish, and arithmetic there is many times slower. Threads that help with a
// parallel region take on the mode of the thread that started it.
class FlushSubnormals : ScopedFloatMode {
 public:
  FlushSubnormals();
  ~FlushSubnormals();  // Not inline, since the kernels of every instruction set call it.
};

}  // namespace downslope
