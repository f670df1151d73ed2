// The passes that a rule may ask for before its sweep. See reducing_rules.h.
//
// Under a guard, a gradient that is not finite counts as zero here, so that it spoils no other
// entry. How the work is divided depends on the shape alone, so threads change no bit.
#pragma once

#include "kernels/chunks.h"
#include "kernels/rule_parts.h"
#include "kernels/stages.h"

namespace downslope::DOWNSLOPE_ISA {

// Site::given, for a stretch of the gradient.
template <class T>
class Given {
 public:
  Given(const Job& job, Factors factors)
      : matrices_(job.matrices), direction_(job.direction), factors_(factors) {}

  // Null for a rule that asks for none.
  DOWNSLOPE_INLINE const T* load(size_t from, size_t n, T* spare) const {
    if (factors_ != Factors::none) return multiply(from, n, spare), spare;
    return direction_ ? static_cast<const T*>(direction_) + from : nullptr;
  }

 private:
  [[gnu::noinline]] void multiply(size_t from, size_t n, T* out) const {
    const size_t width = matrices_.width;
    for (size_t row = from / width, column = from % width; n > 0; ++row, column = 0) {
      const size_t part = min(n, width - column);
      const T of_row = static_cast<const T*>(matrices_.row_factors)[row];
      if (factors_ == Factors::rows) {
        each(part, [=](size_t i) DOWNSLOPE_LAMBDA { out[i] = of_row; });
      } else {
        const size_t matrix = row < matrices_.height ? 0 : row / matrices_.height;
        const T* of_column = static_cast<const T*>(matrices_.column_factors);
        of_column += matrix * width + column;
        each(part, [=](size_t i) DOWNSLOPE_LAMBDA { out[i] = of_row * of_column[i]; });
      }
      out += part, n -= part;
    }
  }

  Matrices matrices_;
  const void* direction_;
  Factors factors_;
};

// The gradient as the rule will see it.
template <class T>
class PreparedGradient {
 public:
  PreparedGradient(const Pass& pass, const Job& job)
      : gradient_{job.gradient}, prepare_(pass, *job.group), guard_(pass.guard) {}

  // `w` is read only for a weight decay.
  [[gnu::noinline]] const T* load(const Stretch& stretch, const T* w) {
    const size_t n = stretch.n;
    T* const out = spare_.values;
    const T* g = gradient_.load(stretch.in_gradient(), out);
    if (guard_ && has_nonfinite(g, n)) [[unlikely]] {
      for (size_t i = 0; i < n; ++i) out[i] = is_finite(g[i]) ? g[i] : 0;
      g = out;
    }
    if (!prepare_.active()) return g;
    each_pack<T>(n,
                 [=, prepare = prepare_, other = w ? w : g]<class V>(size_t i, V) DOWNSLOPE_LAMBDA {
                   store(prepare(DOWNSLOPE_ISA::load<V>(g + i), DOWNSLOPE_ISA::load<V>(other + i),
                                 prepare.active()),
                         out + i);
                 });
    return out;
  }

 private:
  Stream<T> gradient_;
  PrepareGradient<T> prepare_;
  bool guard_;
  Spare<T> spare_;
};

// Takes rows [first, last) of the gradient into their states, and adds their squares to `columns`.
template <class T, class Rule>
void accumulate_rows(const Pass& pass, const Job& job, const Rule& rule, size_t first, size_t last,
                     double* columns) {
  constexpr bool kRowsAlone = Rule::kInfo.factors == Factors::rows;
  const size_t width = job.matrices.width;
  const Stream<T> weights{job.weights};
  PreparedGradient<T> gradient(pass, job);
  Spare<T> spare;
  for (size_t row = first; row < last; ++row) {
    const size_t place = job.rows ? size_t(job.rows[row]) : row;
    double total = 0;
    for (size_t column = 0; column < width; column += kStretch) {
      const size_t n = min(kStretch, width - column), at = place * width + column;
      const Stretch stretch{at, row * width + column, n, at};
      const T* const w =
          job.group->weight_decay != 0 ? weights.load(stretch, spare.values) : nullptr;
      const T* const g = gradient.load(stretch, w);
      total += sum(n, [=](size_t i) DOWNSLOPE_LAMBDA {
        const double square = double(g[i]) * g[i];
        if constexpr (!kRowsAlone) columns[column + i] += square;
        return square;
      });
    }
    T& state = static_cast<T*>(job.matrices.row_state)[place];
    state = rule.accumulate(state, total / double(width));
    if constexpr (kRowsAlone)
      static_cast<T*>(job.matrices.row_factors)[row] = rule.row_factor(state, 0);
  }
}

// Once all bands of one matrix are done: its columns' states, and both kinds of factor.
template <class T, class Rule>
void finish_matrix(const Matrices& all, const Rule& rule, size_t matrix, size_t bands) {
  const size_t height = all.height, width = all.width;
  double* const sums = all.column_sums + matrix * bands * width;
  for (size_t band = 1; band < bands; ++band) {
    each(width, [=](size_t j) DOWNSLOPE_LAMBDA { sums[j] += sums[band * width + j]; });
  }
  T* const columns = static_cast<T*>(all.column_state) + matrix * width;
  T* const of_column = static_cast<T*>(all.column_factors) + matrix * width;
  each(width, [=](size_t j) DOWNSLOPE_LAMBDA {
    of_column[j] =
        rule.column_factor(columns[j] = rule.accumulate(columns[j], sums[j] / double(height)));
  });
  const T* const rows = static_cast<T*>(all.row_state) + matrix * height;
  T* const of_row = static_cast<T*>(all.row_factors) + matrix * height;
  const double mean =
      sum(height, [=](size_t i) DOWNSLOPE_LAMBDA { return double(rows[i]); }) / double(height);
  each(height, [=](size_t i) DOWNSLOPE_LAMBDA { of_row[i] = rule.row_factor(rows[i], mean); });
}

template <class T, class Rule>
void update_factors(const Pass& pass, const Job& job, const Rule& rule, int workers) {
  const Matrices& all = job.matrices;
  const size_t rows = job.count / all.width;
  if constexpr (Rule::kInfo.factors == Factors::rows) {
    each_range(rows, workers, job.count, [&](size_t first, size_t last) {
      accumulate_rows<T>(pass, job, rule, first, last, nullptr);
    });
  } else {
    const size_t matrices = rows / all.height, bands = bands_of(all.height, all.width);
    each_range(matrices * bands, workers, job.count, [&](size_t first, size_t last) {
      for (size_t unit = first; unit < last; ++unit) {
        const size_t top = unit / bands * all.height;
        const int band = int(unit % bands);
        double* const sums = all.column_sums + unit * all.width;
        each(all.width, [=](size_t j) DOWNSLOPE_LAMBDA { sums[j] = 0; });
        accumulate_rows<T>(pass, job, rule, top + share_start(all.height, band, int(bands)),
                           top + share_start(all.height, band + 1, int(bands)), sums);
      }
    });
    each_range(matrices, workers, job.count, [&](size_t first, size_t last) {
      for (size_t matrix = first; matrix < last; ++matrix)
        finish_matrix<T>(all, rule, matrix, bands);
    });
  }
}

// Finds the rule's direction on some chunks of a dense job, and changes no state. It is stored for
// a transform. Otherwise each tally takes the squares of the weights and of the direction, or of
// the rule's own two terms.
template <class T, class Rule>
void try_share(const Pass& pass, const Job& job, const Rule rule, const Share share) {
  constexpr int kStates = Rule::kInfo.states;
  constexpr bool kHasFactors = Rule::kInfo.factors != Factors::none;
  constexpr bool kStores = Rule::kInfo.trial == Trial::transform;
  const Stream<T> weights{job.weights}, states[] = {{job.state[0]}, {job.state[1]}, {job.state[2]}};
  const Given<T> factors(job, Rule::kInfo.factors);
  PreparedGradient<T> gradient(pass, job);
  Spare<T> spare_weights, spare_state[kMostStates], spare, own, other;
  for (size_t chunk = share.first; chunk < share.last; ++chunk) {
    Tally tally{};
    const size_t end = min(job.count, (chunk + 1) * kChunk);
    each_stretch_of(job, chunk * kChunk, end, [&](const Stretch& stretch) DOWNSLOPE_LAMBDA {
      const size_t at = stretch.at, n = stretch.n;
      const T* const w = weights.load(stretch, spare_weights.values);
      const T* const g = gradient.load(stretch, w);
      const T* const given = kHasFactors ? factors.load(at, n, spare.values) : w;
      const T* const s = kStates > 0 ? states[0].load(stretch, spare_state[0].values) : w;
      const T* const r = kStates > 1 ? states[1].load(stretch, spare_state[1].values) : w;
      const T* const t = kStates > 2 ? states[2].load(stretch, spare_state[2].values) : w;
      T* const out = kStores ? static_cast<T*>(job.direction) + at : own.values;
      constexpr bool kHasTerms = requires(T x) { rule.terms(x, x, x, x, x, x); };
      each(n, [&](size_t i) DOWNSLOPE_LAMBDA {
        T first = s[i], second = r[i];
        if constexpr (kHasTerms) {
          rule.terms(g[i], first, second, t[i], other.values[i], out[i]);
        } else {
          out[i] = rule.direction(g[i], first, second, Site<T>{w[i], given[i]}).step;
        }
      });
      if (!kStores)
        tally = tally + Tally{squares_of(kHasTerms ? other.values : w, n), squares_of(out, n)};
    });
    if (!kStores) share.tallies[chunk] = tally;
  }
}

// Runs what the rule needs before its sweep over a job that is not empty, a transform aside.
template <class T, class Rule>
void reduce(const Pass& pass, const Job& job, Rule& rule, Tally* tallies, int workers) {
  if constexpr (Rule::kInfo.factors != Factors::none) update_factors<T>(pass, job, rule, workers);
  if constexpr (Rule::kInfo.trial == Trial::norms) {
    each_share_of(job, tallies, workers,
                  [&](Share share) { try_share<T>(pass, job, rule, share); });
    const auto [weights, direction] = total_of(tallies, divide_up(job.count, kChunk));
    rule.normalize(value_of(square_root(weights)), value_of(square_root(direction)), job.count);
  }
}

}  // namespace downslope::DOWNSLOPE_ISA
