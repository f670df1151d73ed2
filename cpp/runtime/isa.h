// Which build of the kernels runs on this CPU.
#pragma once

namespace downslope {

enum class Isa { baseline, avx2, avx512 };

bool cpu_supports(Isa isa);
Isa active_isa();
void activate(Isa isa);  // The CPU must support it.

}  // namespace downslope

// Declares a table of kernels that each build defines as `<name>_table`, and `<name>()`, which
// returns the active build's table. Use it inside namespace downslope.
// clang-format off
#if defined(DOWNSLOPE_AVX)
#define DOWNSLOPE_DISPATCH(Table, name)                        \
  namespace baseline { extern const Table name##_table; }      \
  namespace avx2 { extern const Table name##_table; }          \
  namespace avx512 { extern const Table name##_table; }        \
  static inline const Table& name() {                          \
    switch (active_isa()) {                                    \
      case Isa::avx512: return avx512::name##_table;           \
      case Isa::avx2: return avx2::name##_table;               \
      default: return baseline::name##_table;                  \
    }                                                          \
  }
#else
#define DOWNSLOPE_DISPATCH(Table, name)                        \
  namespace baseline { extern const Table name##_table; }      \
  static inline const Table& name() { return baseline::name##_table; }
#endif
// clang-format on
