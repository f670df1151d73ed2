// The directions that a set of rows does not span.
#pragma once

#include "solve/numbers.h"

namespace downslope::solve {

// An orthonormal basis, one vector after another. Rows are scaled to a largest entry of 1, and span
// a direction if they have more than the share `least` in it. It is empty if any is not finite.
inline Vector complement(size_t n, Vector rows, double least) {
  for (size_t at = 0; at < rows.size(); at += n) {
    const double length = peak(n, entries(rows.data() + at));
    if (!std::isfinite(length)) return {};
    for (size_t i = 0; length > 0 && i < n; ++i) rows[at + i] /= length;
  }
  Vector axes(n * n), basis;
  for (size_t i = 0; i < n; ++i) axes[i * (n + 1)] = 1;
  // Gram-Schmidt with pivoting: on the rows while they have anything left, and then on the axes.
  for (size_t found = 0; found < n;) {
    const Vector& candidates = rows.empty() ? axes : rows;
    const double* longest = nullptr;
    double most = rows.empty() ? 0 : least * least;
    for (size_t at = 0; at < candidates.size(); at += n) {
      const double* const row = candidates.data() + at;
      if (const double squares = dot(n, row, row); squares > most) most = squares, longest = row;
    }
    if (!longest && rows.empty()) break;
    if (!longest) {
      rows.clear();
      continue;
    }
    Vector unit(longest, longest + n);
    for (double& entry : unit) entry /= std::sqrt(most);
    if (rows.empty()) basis.insert(basis.end(), unit.begin(), unit.end());
    for (Vector* others : {&rows, &axes}) {
      for (size_t at = 0; at < others->size(); at += n) {
        const double along = dot(n, others->data() + at, unit.data());
        for (size_t i = 0; i < n; ++i) (*others)[at + i] -= along * unit[i];
      }
    }
    ++found;
  }
  return basis;
}

}  // namespace downslope::solve
