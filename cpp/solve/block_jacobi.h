// The diagonal blocks of JᵀWJ, as a preconditioner.
//
// A block is a run of variables that appear in the same rows, such as the coordinates of one point.
// They are the ones that JᵀJ couples most strongly.
#pragma once

#include "solve/numbers.h"

namespace downslope::solve {

class BlockJacobi {
 public:
  // `row(i)` has `count` entries, with their `columns` and `values`. `weights` may be null.
  template <class Row>
  BlockJacobi(size_t m, size_t n, Row row, const double* weights) {
    std::vector<size_t> counts(n), after_neighbour(n);
    for (size_t i = 0; i < m; ++i) {
      const auto own = row(i);
      for (size_t k = 0; k < own.count; ++k) {
        ++counts[own.columns[k]];
        after_neighbour[own.columns[k]] += k && own.columns[k - 1] + 1 == own.columns[k];
      }
    }
    std::vector<size_t> place_in_block(n);
    for (size_t j = 0; j < n; ++j) {
      const bool joins = j && counts[j] == counts[j - 1] && after_neighbour[j] == counts[j] &&
                         place_in_block[j - 1] + 1 < kLargestBlock;
      place_in_block[j] = joins ? place_in_block[j - 1] + 1 : 0;
      starts_.push_back(starts_.back() + place_in_block[j] + 1);
    }
    entries_.resize(starts_.back());
    for (size_t i = 0; i < m; ++i) {
      const auto own = row(i);
      for (size_t k = 0; k < own.count; ++k) {
        // The earlier variables of its block come just before it in the row.
        const size_t j = own.columns[k], earlier = std::min(place_in_block[j], k);
        const double weighted = own.values[k] * (weights ? weights[i] : 1);
        double* const diagonal = entries_.data() + starts_[j + 1] - 1;
        for (size_t back = 0; back <= earlier; ++back) {
          *(diagonal - back) += weighted * own.values[k - back];
        }
      }
    }
    factor_.resize(entries_.size());
  }

  size_t size() const { return starts_.size() - 1; }
  double diagonal(size_t j) const { return entries_[starts_[j + 1] - 1]; }

  // Cholesky's factors of the blocks plus this diagonal, with the reciprocals of the pivots.
  void factorize(const double* added) {
    for (size_t j = 0; j < size(); ++j) {
      const size_t earlier = earlier_of(j);
      double* const own = factor_.data() + starts_[j];
      for (size_t k = 0; k < earlier; ++k) {
        const double* const other = factor_.data() + starts_[j - earlier + k];
        own[k] = (entries_[starts_[j] + k] - dot(k, own, other)) * other[k];
      }
      const double whole = diagonal(j) + added[j];
      own[earlier] = 1 / std::sqrt(std::max(whole - dot(earlier, own, own), kLeastPivot * whole));
    }
  }

  void solve(double* x) const {
    for (size_t j = 0; j < size(); ++j) {
      const size_t earlier = earlier_of(j);
      const double* const own = factor_.data() + starts_[j];
      double rest = x[j];
      for (size_t k = 0; k < earlier; ++k) rest -= own[k] * x[j - earlier + k];
      x[j] = rest * own[earlier];
    }
    for (size_t j = size(); j-- > 0;) {
      const size_t earlier = earlier_of(j);
      const double* const own = factor_.data() + starts_[j];
      const double known = x[j] *= own[earlier];
      for (size_t k = 0; k < earlier; ++k) x[j - earlier + k] -= own[k] * known;
    }
  }

 private:
  static constexpr size_t kLargestBlock = 16;  // Up to it, the blocks cost a few products to build.
  static constexpr double kLeastPivot = 1e-8;  // Of the diagonal, where a block is singular.

  size_t earlier_of(size_t j) const { return starts_[j + 1] - starts_[j] - 1; }

  std::vector<size_t> starts_{0};  // Of each variable's row of the lower triangle of its block.
  Vector entries_, factor_;
};

}  // namespace downslope::solve
