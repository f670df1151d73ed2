#include "runtime/isa.h"

#include <atomic>

namespace downslope {
namespace {

std::atomic<Isa> active{Isa::baseline};

}  // namespace

bool cpu_supports(Isa isa) {
#if defined(DOWNSLOPE_AVX)
  // These builtins also check that the operating system saves the wide registers.
  if (isa == Isa::avx2) return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (isa == Isa::avx512) {
    return cpu_supports(Isa::avx2) && __builtin_cpu_supports("avx512f") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl");
  }
#endif
  return isa == Isa::baseline;
}

Isa active_isa() { return active.load(std::memory_order_relaxed); }

void activate(Isa isa) { active.store(isa, std::memory_order_relaxed); }

}  // namespace downslope
