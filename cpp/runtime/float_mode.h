// The floating-point mode of the calling thread.
#pragma once

#include <cstdint>

namespace downslope {

// Treats subnormal numbers as zero until the end of the scope. Moments decay through the subnormal
// range when gradients vanish, and arithmetic there is many times slower. The mode belongs to the
// thread, and OpenMP's threads also run other libraries' code, so each worker holds its own guard.
class FlushSubnormals {
 public:
  FlushSubnormals();
  ~FlushSubnormals();
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;

 private:
  std::uint64_t saved_;
};

}  // namespace downslope
