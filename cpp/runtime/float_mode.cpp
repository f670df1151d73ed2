#include "runtime/float_mode.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace downslope {
namespace {

#if defined(__x86_64__)
constexpr std::uint64_t kFlush = 0x8040;  // MXCSR: flush to zero, and denormals are zero.
std::uint64_t read_mode() { return _mm_getcsr(); }
void write_mode(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr std::uint64_t kFlush = 1 << 24;  // FPCR.FZ
std::uint64_t read_mode() {
  std::uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void write_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
constexpr std::uint64_t kFlush = 0;
std::uint64_t read_mode() { return 0; }
void write_mode(std::uint64_t) {}
#endif

}  // namespace

std::uint64_t current_float_mode() { return read_mode(); }

ScopedFloatMode::ScopedFloatMode(std::uint64_t mode) : saved_(read_mode()) { write_mode(mode); }

ScopedFloatMode::~ScopedFloatMode() { write_mode(saved_); }

FlushSubnormals::FlushSubnormals() : ScopedFloatMode(read_mode() | kFlush) {}

FlushSubnormals::~FlushSubnormals() = default;

}  // namespace downslope
