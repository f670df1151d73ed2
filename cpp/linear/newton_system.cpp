// The preconditioners of Newton's method. They work on features that are centred by their means,
// which frees them from the intercept.
#include "linear/cholesky.h"
#include "linear/panel.h"
#include "linear/solvers.h"

namespace downslope::DOWNSLOPE_ISA {
namespace {

// A sample underrates the smallest eigenvalues, so its diagonal is raised by this share for each
// feature that there is to a row.
constexpr double kSamplingNoise = 1e-2;
constexpr size_t kSingleFrom = 32;  // Features. Below, the products cost less than the rows.
// The shift after a failed factorization, its growth, and that at which only NaN can be to blame.
constexpr double kFirstShift = 1e-10, kShiftGrowth = 100, kLastShift = 1e6;
// Threads take whole outputs up to this many features. Beyond, a matrix for each takes too much
// memory, and one is enough work for all.
constexpr size_t kMostFeaturesOfTask = 256;

// The Hessian for one output, over the features in standard units.
struct Block {
  double weight = 0, shift = 0, added = 0;
  bool is_sampled = false, is_single = false;
  Buffer<double> means, covariance;  // The rows of that are one longer than the features.
  size_t size = 0;                   // Of the free features, which the rest is about.
  Buffer<size_t> free;
  Buffer<double> scales, factor;  // R's rows, each from its diagonal on.

  // Returns body(diagonal), as `solve_factored` takes it.
  template <class Body>
  auto with_factor(Body body) const {
    const auto of = [n = size](auto* values) {
      return [=](size_t i) { return values + i * (2 * n - i + 1) / 2; };
    };
    return is_single ? body(of(reinterpret_cast<float*>(factor.data()))) : body(of(factor.data()));
  }
};

class System final : public NewtonSystem {
 public:
  System(const DataTerm& data, const Features& features)
      : data_(data),
        f_(features),
        outputs_(data.outputs),
        columns_(data.x.columns),
        intercepts_(outputs_ * columns_),
        weights_(outputs_) {
    clear(weights_.data(), outputs_);
  }
  ~System() override { delete[] blocks_; }

  void use_diagonal(const double* weights, double share, double damping,
                    const double* free) override {
    delete[] blocks_;
    blocks_ = nullptr, share_ = share, damping_ = damping, free_ = free;
    copy(weights, outputs_, weights_.data());
  }

  void measure(const Measurement& job) override {
    if (!blocks_) {
      units_.resize(columns_);
      for (size_t j = 0; j < columns_; ++j)
        units_[j] = f_.spread[j] > 0 ? 1 / sqrt(f_.spread[j]) : 1;
      blocks_ = new Block[outputs_];
    }
    damping_ = job.damping;
    each_output(job.add_up != nullptr, data_.rows * columns_, [&](size_t k, Buffer<double>& room) {
      Block& block = blocks_[k];
      Buffer<double>& matrix = job.keeps_blocks ? block.covariance : room;
      block.size = 0;
      if (!job.keeps_blocks) block.covariance.resize(0);
      for (double shift = 0; shift <= kLastShift; shift = raised(block.shift)) {
        measure_block(job, k, matrix);
        block.shift = max(block.shift, shift);
        if (job.keeps_blocks || factorize_block(k, nullptr, matrix.data(), matrix.data())) break;
      }
    });
  }

  void factorize(double damping, const double* free) override {
    if (!blocks_) return;
    damping_ = damping;
    each_output(false, columns_ * columns_ * 4, [&](size_t k, Buffer<double>& room) {
      Block& block = blocks_[k];
      room.resize((columns_ + 1) * (columns_ + 1));
      while (block.covariance.data() && block.shift <= kLastShift &&
             !factorize_block(k, free, block.covariance.data(), room.data())) {
        block.shift = raised(block.shift);
      }
    });
  }

  void solve(const double* right, bool is_symmetric, double* out) const override {
    const Buffer<double> levels(outputs_);
    double *const level = levels.data(), *const b = out + intercepts_;
    for (size_t k = 0; k < outputs_; ++k) level[k] = f_.fit_intercept ? right[intercepts_ + k] : 0;
    if (blocks_) {
      solve_blocks(right, level, out);
    } else {
      each_coefficient([=, f = f_, weights = weights_.data(), share = share_, damping = damping_](
                           size_t k, size_t j, size_t at) DOWNSLOPE_LAMBDA {
        const double diagonal = (share * weights[k] + damping) * f.spread[j] + f.l2[j];
        const double centred = right[at] - level[k] * f.means[j];
        out[at] = diagonal > 0 ? centred / diagonal : 0;
      });
      keep_free(free_, out, intercepts_);
      products_with_means(out, b);
    }
    for (size_t k = 0; k < outputs_; ++k) {
      b[k] = f_.fit_intercept ? level[k] / (weights_[k] + damping_) - b[k] : 0;
    }
    if (is_symmetric) remove_common_part(out);
  }

  void regularize(const double* v, double damping, const double* free,
                  double* image) const override {
    const Buffer<double> levels(outputs_);
    double* const level = levels.data();
    damping > 0 && f_.fit_intercept ? products_with_means(v, level) : clear(level, outputs_);
    for (size_t k = 0, at = intercepts_; k < outputs_; ++k, ++at) {
      level[k] = f_.fit_intercept ? damping * (level[k] + v[at]) : 0;
      image[at] = f_.fit_intercept ? image[at] + level[k] : 0;
    }
    each_coefficient([=, f = f_](size_t k, size_t j, size_t at) DOWNSLOPE_LAMBDA {
      image[at] += (f.l2[j] + damping * f.spread[j]) * v[at] + level[k] * f.means[j];
    });
    keep_free(free, image, intercepts_ + outputs_);
  }

  bool is_exact() const override {
    for (size_t k = 0; blocks_ && k < outputs_; ++k) {
      if (blocks_[k].is_sampled) return false;
    }
    return blocks_;
  }

  double least_eigenvalue() const override {
    double least = blocks_ ? kInfinity<double> : 0;
    for (size_t k = 0; blocks_ && k < outputs_; ++k) {
      const Block& block = blocks_[k];
      if (block.size == 0 || block.added == 0) continue;
      const auto estimate = [&](auto diagonal) {
        return least_eigenvalue_of(block.size, diagonal);
      };
      least = min(least, block.with_factor(estimate) / block.added);
    }
    return least;
  }

  double block(size_t k, double damping, double* matrix, double* means) const override {
    if (!blocks_ || !blocks_[k].covariance.data()) return 0;
    const Block& block = blocks_[k];
    for (size_t i = 0; i < columns_; ++i) {
      const double* const row = block.covariance.data() + i * (columns_ + 1);
      for (size_t j = i + 1; j < columns_; ++j) {
        matrix[i * columns_ + j] = matrix[j * columns_ + i] = row[j] / units_[i] / units_[j];
      }
      matrix[i * (columns_ + 1)] = max(row[i], 0.0) / units_[i] / units_[i] + f_.l2[i] +
                                   f_.spread[i] * (block.shift * block.weight + damping);
    }
    copy(block.means.data(), columns_, means);
    return block.weight + damping;
  }

 private:
  static double raised(double shift) { return max(kShiftGrowth * shift, kFirstShift); }

  size_t place(size_t k, size_t j) const {
    return data_.x.starts ? j * outputs_ + k : k * columns_ + j;
  }

  // Calls body(k, room) for each output, whose work is `values`. The room is its thread's.
  template <class Body>
  void each_output(bool in_order, size_t values, Body body) const {
    const int threads = workers_for(outputs_ * values / 4);
    const int teams =
        in_order || columns_ > kMostFeaturesOfTask ? 1 : int(min<size_t>(threads, outputs_));
    in_teams(teams, threads, outputs_ * values, [&](int team) {
      Buffer<double> room;
      for (size_t k = size_t(team); k < outputs_; k += size_t(teams)) body(k, room);
    });
  }

  // Calls body(k, j, place) on the coefficients of columns [begin, end).
  template <class Body>
  DOWNSLOPE_INLINE void each_coefficient_in(size_t begin, size_t end, Body body) const {
    const size_t outputs = outputs_, columns = columns_;
    const bool by_column = data_.x.starts && outputs > 1;
    for (size_t j = begin; by_column && j < end; ++j) {
      each(outputs, [=](size_t k) DOWNSLOPE_LAMBDA { body(k, j, j * outputs + k); });
    }
    for (size_t k = 0; !by_column && k < outputs; ++k) {
      each(end - begin,
           [=](size_t j) DOWNSLOPE_LAMBDA { body(k, begin + j, k * columns + begin + j); });
    }
  }

  template <class Body>
  void each_coefficient(Body body) const {
    each_range(columns_, workers_for(intercepts_), intercepts_,
               [&](size_t begin, size_t end) { each_coefficient_in(begin, end, body); });
  }

  static void keep_free(const double* free, double* v, size_t n) {
    if (free) parallel_each(n, workers_for(n), [=](size_t i) DOWNSLOPE_LAMBDA { v[i] *= free[i]; });
  }

  // For each output, Σ meanⱼ·vⱼ.
  void products_with_means(const double* v, double* out) const {
    const int workers = workers_for(intercepts_);
    const size_t stride = outputs_ + 8;  // Keeps the threads off each other's cache lines.
    const Buffer<double> parts(workers * stride);
    in_parallel(workers, workers, intercepts_, [&](int worker) {
      const size_t begin = share_start(columns_, worker, workers);
      const size_t end = share_start(columns_, worker + 1, workers);
      double* const own = parts.data() + worker * stride;
      const double* const means = f_.means;
      if (data_.x.starts && outputs_ > 1) {
        clear(own, outputs_);
        return each_coefficient_in(begin, end, [=](size_t k, size_t j, size_t at) DOWNSLOPE_LAMBDA {
          own[k] += means[j] * v[at];
        });
      }
      for (size_t k = 0; k < outputs_; ++k) {
        own[k] = sum(end - begin, [=, w = v + k * columns_](size_t j)
                                      DOWNSLOPE_LAMBDA { return means[begin + j] * w[begin + j]; });
      }
    });
    for (size_t k = 0; k < outputs_; ++k) {
      out[k] = sum(size_t(workers), [&](size_t worker) { return parts[worker * stride + k]; });
    }
  }

  void remove_common_part(double* v) const {
    const auto centre = [outputs = outputs_](double* first, size_t step) DOWNSLOPE_LAMBDA {
      const double mean = sum(outputs, [=](size_t k) DOWNSLOPE_LAMBDA { return first[k * step]; }) /
                          double(outputs);
      each(outputs, [=](size_t k) DOWNSLOPE_LAMBDA { first[k * step] -= mean; });
    };
    each_range(columns_, workers_for(intercepts_), intercepts_, [&](size_t j, size_t end) {
      for (; j < end; ++j) data_.x.starts ? centre(v + j * outputs_, 1) : centre(v + j, columns_);
    });
    centre(v + intercepts_, 1);
  }

  // In place of the intercepts, it writes each output's products with its means.
  void solve_blocks(const double* right, const double* level, double* out) const {
    const Buffer<double> room(intercepts_);
    const size_t work = intercepts_ * columns_ / 2;
    clear(out, intercepts_);
    each_range(outputs_, workers_for(work / 4), work, [&](size_t k, size_t end) {
      for (; k < end; ++k) {
        const Block& block = blocks_[k];
        double *const b = room.data() + k * columns_, product = 0;
        for (size_t a = 0; a < block.size; ++a) {
          const size_t j = block.free[a];
          b[a] = (right[place(k, j)] - level[k] * block.means[j]) * block.scales[a];
        }
        block.with_factor([&](auto diagonal) { solve_factored(block.size, diagonal, b); });
        for (size_t a = 0; a < block.size; ++a) {
          const size_t j = block.free[a];
          product += block.means[j] * (out[place(k, j)] = b[a] * block.scales[a]);
        }
        out[intercepts_ + k] = product;
      }
    });
  }

  // Lists the rows for output k, with unbiased weights that add up to about 1. Returns how many.
  size_t draw(const Measurement& job, size_t k, std::int64_t* rows, double* weights) const {
    Block& block = blocks_[k];
    const size_t n = data_.rows, outputs = outputs_;
    const double *const shares = data_.weights, *const leverage = job.leverage;
    if (data_.loss == kSoftmax) {
      each(n, [=, slopes = job.slopes + k](size_t i) DOWNSLOPE_LAMBDA {
        const double size = abs(slopes[i * outputs]), curvature = size * (1 - size);
        weights[i] = shares[i] > 0 && curvature > 0 ? shares[i] * curvature : 0;
      });
    } else {
      each(n, [=, curvatures = job.curvatures + k](size_t i) DOWNSLOPE_LAMBDA {
        const double curvature = curvatures[i * outputs];
        weights[i] = shares[i] > 0 && curvature > 0 ? shares[i] * curvature : 0;
      });
    }
    const double mass = block.weight =
        sum(n, [=](size_t i) DOWNSLOPE_LAMBDA { return weights[i]; });
    block.is_sampled =
        leverage &&
        job.count < sum(n, [=](size_t i) DOWNSLOPE_LAMBDA { return weights[i] > 0 ? 1.0 : 0.0; });
    size_t count = 0;
    if (!block.is_sampled) {
      for (size_t i = 0; i < n; ++i) {
        const double weight = weights[i];
        rows[count] = std::int64_t(i), weights[count] = weight / mass, count += weight > 0;
      }
      return count;
    }
    const double pull = sum(n, [=](size_t i) DOWNSLOPE_LAMBDA { return weights[i] * leverage[i]; });
    const double plain = job.count / 2 / mass, levered = pull > 0 ? job.count / 2 / pull : 0;
    double due = job.offset;
    for (size_t i = 0; i < n; ++i) {
      const double chance = min(weights[i] * (plain + levered * leverage[i]), 1.0);
      if (!((due += chance) >= 1 && chance > 0)) continue;
      due -= 1, rows[count] = std::int64_t(i), weights[count++] = weights[i] / mass / chance;
    }
    return count;
  }

  void measure_block(const Measurement& job, size_t k, Buffer<double>& matrix) const {
    Block& block = blocks_[k];
    const size_t n = columns_ + 1;
    const Buffer<std::int64_t> rows(data_.rows);
    const Buffer<double> weights(data_.rows), sums(n);
    const size_t count = draw(job, k, rows.data(), weights.data());
    matrix.resize(n * n + 2);
    double* const m = matrix.data();
    cross_products({data_.x,
                    {rows.data(), count},
                    weights.data(),
                    f_.centre,
                    units_.data(),
                    nullptr,
                    0,
                    block.is_sampled && columns_ > kSingleFrom,
                    block.weight,
                    m});
    m[n * n] = block.weight, m[n * n + 1] = block.is_sampled;
    if (job.add_up) job.add_up(job.context, m, n * n + 2);
    weights_[k] = block.weight = m[n * n], block.is_sampled = m[n * n + 1] > 0;
    block.is_single = block.is_sampled && columns_ > kSingleFrom;
    block.shift = block.is_sampled ? kSamplingNoise * double(columns_) / job.count : kRoundingShift;

    block.means.resize(columns_);
    const double mass = m[n * n - 1];
    for (size_t j = 0; j < columns_; ++j) {
      const double origin = f_.centre.means ? f_.centre.means[j] : 0;
      sums[j] = f_.fit_intercept && mass > 0 ? m[j * n + columns_] / mass : 0;
      block.means[j] = mass > 0 ? origin + sums[j] / units_[j] : f_.means[j];
    }
    each_range(columns_, workers_for(n * n / 2), n * n / 2, [&](size_t i, size_t end) {
      for (; i < end; ++i) {
        each(columns_ - i, [row = m + i * n + i, own = mass * sums[i], others = sums.data() + i](
                               size_t j) DOWNSLOPE_LAMBDA { row[j] -= own * others[j]; });
      }
    });
  }

  // `room` may be the covariance itself, if all features are free.
  bool factorize_block(size_t k, const double* free, const double* covariance, double* room) const {
    Block& block = blocks_[k];
    const size_t stride = columns_ + 1;
    block.free.resize(columns_), block.scales.resize(columns_);
    size_t n = block.size = 0;
    for (size_t j = 0; j < columns_; ++j) {
      if (!free || free[place(k, j)] != 0) block.free[n++] = j;
    }
    const Cholesky cholesky(room, n, stride);
    block.added = 0;  // The most that the shift and the damping make up of a diagonal entry.
    for (size_t a = 0; a < n; ++a) {
      const size_t i = block.free[a];
      const double* const row = covariance + i * stride;
      for (size_t b = a; b < n && room != covariance; ++b) cholesky[a][b] = row[block.free[b]];
      const double added = f_.spread[i] > 0 ? block.shift * block.weight + damping_ : 0;
      cholesky[a][a] = max(row[i], 0.0) + added + f_.l2[i] * units_[i] * units_[i];
      if (added > 0) block.added = max(block.added, added / cholesky[a][a]);
    }
    cholesky.equilibrate(block.scales.data());
    if (!cholesky.factorize(kEpsilon<double>)) return false;
    block.factor.resize(divide_up(n * (n + 1) / 2, block.is_single ? 2 : 1));
    block.size = n;
    block.with_factor([&](auto diagonal) {
      for (size_t a = 0; a < n; ++a) {
        block.scales[a] *= units_[block.free[a]];
        each(n - a, [to = diagonal(a), from = cholesky[a] + a](size_t j)
                        DOWNSLOPE_LAMBDA { to[j] = std::remove_pointer_t<decltype(to)>(from[j]); });
      }
    });
    return true;
  }

  const DataTerm data_;
  const Features f_;
  const size_t outputs_, columns_, intercepts_;
  Buffer<double> weights_, units_;
  Block* blocks_ = nullptr;
  double share_ = 1, damping_ = 0;
  const double* free_ = nullptr;
};

}  // namespace

NewtonSystem* make_newton_system(const DataTerm& data, const Features& features) {
  return new System(data, features);
}

}  // namespace downslope::DOWNSLOPE_ISA
