// Which entries of a Jacobian can be other than zero, and which variables can be moved together.
#pragma once

#include <numeric>

#include "solve/numbers.h"

namespace downslope::solve {

struct Sparsity {
  size_t m;
  std::vector<size_t> starts, rows;  // Of each variable's entries, as in a CSC matrix.
  std::vector<size_t> colours;       // Variables of one colour share no row.
  size_t colour_count = 0;

  // Each variable takes the first colour that is free (Curtis, Powell and Reid, 1974). That costs
  // no more than the differences do, since a row with k entries needs k colours.
  Sparsity(size_t row_count, std::vector<size_t> column_starts, std::vector<size_t> row_indices)
      : m(row_count), starts(std::move(column_starts)), rows(std::move(row_indices)) {
    const size_t n = starts.size() - 1;
    // The colours that each row has so far lie in `used`, from its first place to its next.
    std::vector<size_t> first(m + 1), used(rows.size()), taken_for(n, n);
    for (size_t row : rows) ++first[row + 1];
    std::partial_sum(first.begin(), first.end(), first.begin());
    std::vector<size_t> next = first;
    for (size_t i = 0; i < n; ++i) {
      for (size_t k = starts[i]; k < starts[i + 1]; ++k) {
        for (size_t at = first[rows[k]]; at < next[rows[k]]; ++at) taken_for[used[at]] = i;
      }
      size_t colour = 0;
      while (taken_for[colour] == i) ++colour;
      for (size_t k = starts[i]; k < starts[i + 1]; ++k) used[next[rows[k]]++] = colour;
      colours.push_back(colour), colour_count = std::max(colour_count, colour + 1);
    }
  }
};

}  // namespace downslope::solve
