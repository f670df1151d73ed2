// Gram matrices. Threads share the rows if a matrix for each is small beside the data, and
// otherwise the entries of the one matrix.
#include "linear/panel.h"
#include "linear/solvers.h"

namespace downslope::DOWNSLOPE_ISA {
namespace {

constexpr size_t kDepth = 128;  // Two strips of so many rows fit the first cache.
// The threads' own matrices may take this share of the data's memory, or else this many bytes.
constexpr size_t kDataPerCopy = 32, kFreeBytes = 1 << 19;
// A product of two sparse entries takes as long as this many of a dense panel.
constexpr size_t kSparseProductCost = 24;

size_t side_of(const CrossProducts& job) { return job.x.columns + job.extras + 1; }

// Writes members [first + begin, first + end) of the subset to rows [begin, end) of the panel.
template <class Out, class Rows>
[[gnu::noinline]] void fill(const Panel<Out, kDepth>& panel, Rows rows, const CrossProducts& job,
                            const double* means, const double* units, size_t first, size_t begin,
                            size_t end) {
  constexpr size_t kStrip = Panel<Out, kDepth>::kStrip;
  const size_t columns = job.x.columns, whole = columns / kStrip * kStrip;
  double roots[kDepth];
  size_t members[kDepth];
  for (size_t r = begin; r < end; ++r) members[r] = row_at(job.subset, first + r);
  each(end - begin,
       [&](size_t r) DOWNSLOPE_LAMBDA { roots[begin + r] = sqrt(job.weights[first + begin + r]); });
  const auto write_column = [&](size_t j, auto value) DOWNSLOPE_LAMBDA {
    Out* const to = panel.at(0, j);
    for (size_t r = begin; r < end; ++r) to[r * kStrip] = Out(roots[r] * value(members[r]));
  };
  const auto write_row = [&](size_t r, auto value) DOWNSLOPE_LAMBDA {
    const auto write = [&](size_t left, auto width) DOWNSLOPE_LAMBDA {
      each(width, [=, to = panel.at(r, left), root = roots[r]](size_t j) DOWNSLOPE_LAMBDA {
        to[j] = Out(root * units[left + j] * (value(left + j) - means[left + j]));
      });
    };
    for (size_t left = 0; left < whole; left += kStrip) write(left, Fixed<kStrip>{});
    write(whole, columns - whole);
  };

  for (size_t r = begin; r < end && !job.x.by_column; ++r) {
    const auto row = rows[members[r]];
    rows[members[min(r + 2, end - 1)]].prefetch();
    if constexpr (Rows::kDense) {
      write_row(r, [x = row.values](size_t j) DOWNSLOPE_LAMBDA { return double(x[j]); });
    } else {
      write_row(r, [](size_t) DOWNSLOPE_LAMBDA { return 0.0; });
      row.each_entry([&](size_t j, double x) DOWNSLOPE_LAMBDA {
        *panel.at(r, j) = Out(roots[r] * units[j] * (x - means[j]));
      });
    }
  }
  for (size_t j = 0; j < columns && job.x.by_column; ++j) {
    const auto* const x = rows[j].values;
    if (members[end - 1] - members[begin] < 2 * kDepth) {
      prefetch_bytes(rows[min(j + 2, columns - 1)].values + members[begin],
                     (members[end - 1] - members[begin] + 1) * sizeof(*x));
    }
    write_column(j, [=, unit = units[j], mean = means[j]](size_t i)
                        DOWNSLOPE_LAMBDA { return unit * (x[i] - mean); });
  }
  for (size_t k = 0; k < job.extras; ++k) {
    write_column(columns + k,
                 [&](size_t i) DOWNSLOPE_LAMBDA { return job.extra[i * job.extras + k]; });
  }
  write_column(columns + job.extras, [](size_t) DOWNSLOPE_LAMBDA { return 1.0; });
}

template <class Out, class Rows>
void add_dense(Rows rows, const CrossProducts& job, const double* means, const double* units,
               size_t begin, size_t end, double* out, int workers) {
  const size_t n = side_of(job);
  const Panel<Out, kDepth> panel(n);
  for (size_t first = begin; first < end; first += kDepth) {
    const size_t count = min(kDepth, end - first);
    each_range(count, workers, count * n, [&](size_t from, size_t to) {
      fill(panel, rows, job, means, units, first, from, to);
    });
    panel.add_product(count, n, job.scale, out, n, workers);
  }
}

// Adds to the rows of `out` that are `owner` modulo `owners`. A pair of columns that are out of
// order lands in the lower triangle.
template <class Rows>
[[gnu::noinline]] void add_sparse(Rows rows, const CrossProducts& job, const double* means,
                                  const double* units, size_t begin, size_t end, double* out,
                                  size_t owner, size_t owners) {
  const size_t n = side_of(job), columns = job.x.columns;
  const Buffer<size_t> place_list(n), seen_in(columns), owned_list(n);
  const Buffer<double> value_list(n);
  const Buffer<bool> is_owned(n);
  size_t *const places = place_list.data(), *const owned = owned_list.data();
  double* const values = value_list.data();
  for (size_t j = 0; j < columns; ++j) seen_in[j] = end;
  for (size_t j = 0; j < n; ++j) is_owned[j] = j % owners == owner;
  for (size_t at = begin; at < end; ++at) {
    const size_t i = row_at(job.subset, at);
    size_t count = 0, own = 0;
    const auto list = [&](size_t j, double value) DOWNSLOPE_LAMBDA {
      owned[own] = count, own += is_owned[j];
      places[count] = j, values[count++] = value;
    };
    rows[i].each_entry([&](size_t j, double x) DOWNSLOPE_LAMBDA {
      list(j, units[j] * (x - means[j]));
      if (job.centre.count) seen_in[j] = at;
    });
    for (size_t c = 0; c < job.centre.count; ++c) {
      const size_t j = size_t(job.centre.columns[c]);
      if (seen_in[j] != at) list(j, -units[j] * means[j]), seen_in[j] = at;
    }
    for (size_t k = 0; k < job.extras; ++k) list(columns + k, job.extra[i * job.extras + k]);
    list(n - 1, 1);
    for (size_t k = 0; k < own; ++k) {
      double* const to = out + places[owned[k]] * n;
      const double factor = job.scale * job.weights[at] * values[owned[k]];
      for (size_t b = owned[k]; b < count; ++b) to[places[b]] += factor * values[b];
    }
  }
}

void fold_onto_upper_triangle(double* out, size_t n) {
  each_range(divide_up(n, kTileRows), workers_for(n * n), n * n, [=](size_t band, size_t end) {
    for (; band < end; ++band) {
      for (size_t j = band * kTileRows + 1; j < n; ++j) {
        for (size_t i = band * kTileRows; i < min(j, (band + 1) * kTileRows); ++i) {
          out[i * n + j] += out[j * n + i], out[j * n + i] = 0;
        }
      }
    }
  });
}

}  // namespace

void cross_products(const CrossProducts& job) {
  const Matrix& x = job.x;
  const size_t n = side_of(job), count = job.subset.count;
  const Buffer<double> defaults(2 * x.columns);
  for (size_t j = 0; j < x.columns; ++j) defaults[j] = 0, defaults[x.columns + j] = 1;
  const double* const means = job.centre.means ? job.centre.means : defaults.data();
  const double* const units = job.units ? job.units : defaults.data() + x.columns;

  const size_t entries = x.stored / max<size_t>(x.rows, 1) + job.centre.count + job.extras + 1;
  const bool is_sparse = x.starts && kSparseProductCost * entries * entries < n * n;
  const size_t work = count * (is_sparse ? entries * entries : n * n / 2 / kProductsPerValue + n);
  const size_t threads = size_t(workers_for(work / 4));
  const size_t room = max(x.stored * (x.is_double ? 8 : 4) / kDataPerCopy, kFreeBytes);
  const size_t affordable = 1 + room / (sizeof(double) * n * (n + (is_sparse ? 0 : kDepth)));
  const size_t shares = min(min(threads, affordable), 1 + count / kDepth);
  const Buffer<double> copies((shares - 1) * n * n);

  in_teams(int(shares), int(threads), work, [&](int share) {
    double* const out = share ? copies.data() + (share - 1) * n * n : job.out;
    const size_t begin = share_start(count, share, int(shares));
    const size_t end = share_start(count, share + 1, int(shares));
    const int team = int(threads / shares);
    each_range(n, team, n * n, [=](size_t i, size_t last) { clear(out + i * n, (last - i) * n); });
    visit_rows(x, [&]<class Rows>(Rows rows) {
      if constexpr (!Rows::kDense) {
        if (is_sparse) {
          in_teams(team, team, work, [&](int owner) {
            add_sparse(rows, job, means, units, begin, end, out, size_t(owner), size_t(team));
          });
          return 0;
        }
      }
      // Each thread of a team needs a pair of strips.
      const int workers = int(clamp<size_t>(n / (2 * Panel<double, kDepth>::kStrip), 1, team));
      const auto add = job.is_single ? add_dense<float, Rows> : add_dense<double, Rows>;
      add(rows, job, means, units, begin, end, out, workers);
      return 0;
    });
  });
  if (shares > 1) add_copies(job.out, copies.data(), n * n, shares - 1);
  if (is_sparse) fold_onto_upper_triangle(job.out, n);
}

}  // namespace downslope::DOWNSLOPE_ISA
