#include "runtime/isa.h"

#include <atomic>

#if defined(DOWNSLOPE_AVX)
#include <cpuid.h>
#endif

namespace downslope {
namespace {

std::atomic<Isa> active{Isa::baseline};

#if defined(DOWNSLOPE_AVX)

// From CPUID itself, since __builtin_cpu_supports needs a runtime library that clang-cl omits.
Isa widest_isa() {
  // Bits of XCR0, which say that the operating system saves the YMM and the ZMM registers.
  constexpr unsigned kSavesYmm = 0x06, kSavesZmm = 0xe6;
  const auto has = [](unsigned word, unsigned bits) { return (word & bits) == bits; };
  unsigned a, b, c, d, saved;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA)) {
    return Isa::baseline;
  }
  asm volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(saved, kSavesYmm) || !has(b, bit_AVX2)) {
    return Isa::baseline;
  }
  const bool has_avx512 = has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  return has_avx512 && has(saved, kSavesZmm) ? Isa::avx512 : Isa::avx2;
}

#else

Isa widest_isa() { return Isa::baseline; }

#endif

}  // namespace

bool cpu_supports(Isa isa) {
  static const Isa widest = widest_isa();
  return isa <= widest;
}

Isa active_isa() { return active.load(std::memory_order_relaxed); }

void activate(Isa isa) { active.store(isa, std::memory_order_relaxed); }

}  // namespace downslope
