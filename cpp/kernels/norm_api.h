// A Euclidean norm that neither overflows nor underflows.
#pragma once

namespace downslope {

constexpr double kNormScale = 0x1p600;

// Sums of squares of values that were multiplied by kNormScale, by 1 and by 1 / kNormScale.
struct SumOfSquares {
  double tiny, plain, huge;
};

static inline SumOfSquares operator+(SumOfSquares a, SumOfSquares b) {
  return {a.tiny + b.tiny, a.plain + b.plain, a.huge + b.huge};
}

// The number scaled · unit. `scaled` is finite if and only if every value was.
struct Norm {
  double scaled, unit;
};

static inline double value_of(Norm norm) { return norm.scaled * norm.unit; }

static inline Norm square_root(SumOfSquares sum) {
  constexpr double k = kNormScale;
  if (sum.huge != 0) return {__builtin_sqrt(sum.huge + sum.plain / k / k), k};
  if (sum.plain != 0) return {__builtin_sqrt(sum.plain + sum.tiny / k / k), 1};
  return {__builtin_sqrt(sum.tiny), 1 / k};
}

}  // namespace downslope
