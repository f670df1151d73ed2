// Turns a sparse gradient into sorted, distinct rows.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

namespace downslope {

class DistinctRows {
 public:
  // Returns the first index that lies outside [0, table_rows), or null.
  const std::int64_t* sort(const std::int64_t* indices, std::size_t count, std::size_t table_rows) {
    order_.resize(count);
    for (std::size_t i = 0; i < count; ++i) {
      order_[i] = {indices[i], i};
      if (std::uint64_t(order_[i].first) >= table_rows) return indices + i;
    }
    count < kLeastForRadixSort ? std::sort(order_.begin(), order_.end()) : radix_sort(table_rows);
    return nullptr;
  }

  // For rows without values.
  const std::vector<std::int64_t>& list() {
    rows_.clear();
    for (const auto& [row, place] : order_) {
      if (rows_.empty() || rows_.back() != row) rows_.push_back(row);
    }
    return rows_;
  }

  // Copies the values in sorted order. Repeated rows add up, in double and in the order given.
  template <class T>
  T* gather(const T* values, std::size_t width) {
    rows_.clear();
    sums_.resize(width);
    storage_.resize(order_.size() * width * sizeof(T) / sizeof(double) + 1);
    T* const out = reinterpret_cast<T*>(storage_.data());
    for (std::size_t first = 0, last; first < order_.size(); first = last) {
      for (last = first + 1; last < order_.size() && order_[last].first == order_[first].first;) {
        ++last;
      }
      T* const row = out + rows_.size() * width;
      rows_.push_back(order_[first].first);
      if (last == first + 1) {
        std::copy_n(values + order_[first].second * width, width, row);
        continue;
      }
      std::fill(sums_.begin(), sums_.end(), 0.0);
      for (std::size_t k = first; k < last; ++k) {
        for (std::size_t j = 0; j < width; ++j) sums_[j] += values[order_[k].second * width + j];
      }
      std::copy(sums_.begin(), sums_.end(), row);
    }
    return out;
  }

  const std::vector<std::int64_t>& rows() const { return rows_; }

 private:
  static constexpr int kDigitBits = 8;
  static constexpr std::size_t kLeastForRadixSort = 100;  // Fewer cost less than its counters.

  // Stable, so repeated rows stay in the order given.
  void radix_sort(std::size_t table_rows) {
    spare_.resize(order_.size());
    for (int shift = 0; shift < 64 && (table_rows - 1) >> shift; shift += kDigitBits) {
      std::array<std::size_t, 1 << kDigitBits> starts{};
      const auto digit = [&](std::int64_t row) {
        return std::size_t(row >> shift) % starts.size();
      };
      for (const auto& entry : order_) ++starts[digit(entry.first)];
      std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), std::size_t{0});
      for (const auto& entry : order_) spare_[starts[digit(entry.first)]++] = entry;
      order_.swap(spare_);
    }
  }

  std::vector<std::pair<std::int64_t, std::size_t>> order_, spare_;
  std::vector<std::int64_t> rows_;
  std::vector<double> storage_, sums_;
};

}  // namespace downslope
