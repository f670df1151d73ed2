// Dot products, the L-BFGS recursion, and steps along the faces of a box.
#include "kernels/parallel.h"
#include "kernels/reduce.h"
#include "kernels/vector_api.h"

namespace downslope::DOWNSLOPE_ISA {
namespace {

// These take an instruction or two for each value, which is a quarter of a step's work at most.
int vector_workers(size_t n) { return n <= kSegmentUnit ? 1 : workers_for(n / 4); }

using In = const double*;

template <class Term>
double total(size_t n, Term term) {
  return parallel_total(n, vector_workers(n), [=](size_t begin, size_t end) {
    return sum(end - begin, [=](size_t i) DOWNSLOPE_LAMBDA { return term(begin + i); });
  });
}

template <class Term>
Pair two_totals(size_t n, Term term) {
  return parallel_total(n, vector_workers(n), [=](size_t begin, size_t end) {
    PairSum sums;
    sums.add(begin, end - begin, term);
    return sums.finish();
  });
}

template <class Value>
void fill(size_t n, double* out, Value value) {
  parallel_each(n, vector_workers(n), [=](size_t i) DOWNSLOPE_LAMBDA { out[i] = value(i); });
}

double dot(size_t n, In x, In y) {
  return total(n, [=](size_t i) DOWNSLOPE_LAMBDA { return x[i] * y[i]; });
}

double distance(size_t n, In x, In y) {
  const Norm norm = square_root(parallel_total(n, vector_workers(n), [=](size_t begin, size_t end) {
    return y ? squared_distance(x + begin, y + begin, end - begin)
             : squared_length(x + begin, end - begin);
  }));
  return norm.scaled * norm.unit;
}

double l1_norm(size_t n, In x) {
  return total(n, [=](size_t i) DOWNSLOPE_LAMBDA { return abs(x[i]); });
}

struct Peak {
  double value;
  Peak operator+(Peak other) const { return {max(value, other.value)}; }
};

double peak(size_t n, In g, In x, In scales) {
  const auto part = [=](size_t begin, size_t end) -> Peak {
    if (!x) {
      return {largest<double>(end - begin,
                              [=](size_t i) DOWNSLOPE_LAMBDA { return abs(g[begin + i]); })};
    }
    const auto weighted = [=](auto scale) -> Peak {
      return {largest<double>(end - begin, [=](size_t i) DOWNSLOPE_LAMBDA {
        return abs(g[begin + i]) * max(abs(x[begin + i]), scale(begin + i));
      })};
    };
    if (scales) return weighted([=](size_t i) DOWNSLOPE_LAMBDA { return scales[i]; });
    return weighted([](size_t) DOWNSLOPE_LAMBDA { return 1.0; });
  };
  return max(parallel_total(n, vector_workers(n), part).value, 0.0);
}

void combine(size_t n, double a, In x, double b, In y, double* out) {
  fill(n, out, [=](size_t i) DOWNSLOPE_LAMBDA { return mul_add(b, y[i], a * x[i]); });
}

void multiply(size_t n, In x, In y, double* out) {
  fill(n, out, [=](size_t i) DOWNSLOPE_LAMBDA { return x[i] * y[i]; });
}

// Sets s·y and y·y from term(i), the entries of s and y in their units.
template <class Term>
Secant with_products(size_t n, Secant pair, Term term) {
  const auto [sy, yy] = two_totals(n, [=](size_t i) DOWNSLOPE_LAMBDA {
    const Pair entries = term(i);
    return Pair{entries.first * entries.second, entries.second * entries.second};
  });
  pair.sy = sy * pair.s_unit * pair.y_unit;
  pair.yy = yy * pair.y_unit * pair.y_unit;
  return pair;
}

template <class T>
Secant secant_as(size_t n, Secant pair, In x, In old_x, In g, In old_g) {
  T *const s = static_cast<T*>(pair.s), *const y = static_cast<T*>(pair.y);
  const double s_scale = 1 / pair.s_unit, y_scale = 1 / pair.y_unit;
  return with_products(n, pair, [=](size_t i) DOWNSLOPE_LAMBDA {
    const T step = T((x[i] - old_x[i]) * s_scale), change = T((g[i] - old_g[i]) * y_scale);
    s[i] = step;
    y[i] = change;
    return Pair{step, change};
  });
}

Secant secant(size_t n, bool is_double, Secant pair, In x, In old_x, In g, In old_g) {
  return (is_double ? secant_as<double> : secant_as<float>)(n, pair, x, old_x, g, old_g);
}

template <class T>
struct Scaled {
  const T* values;
  double unit;
};

// The two-loop recursion (Nocedal, 1980). Each update of q shares its pass with the dot product
// that the next pair needs. `keep(i)` is 1 for the entries that take part, and otherwise 0.
template <class T, class Keep>
void two_loops(size_t n, const Secant* pairs, size_t count, In g, Keep keep, In diagonal,
               double* alpha, double* q) {
  const auto s = [=](size_t k) { return Scaled<T>{static_cast<T*>(pairs[k].s), pairs[k].s_unit}; };
  const auto y = [=](size_t k) { return Scaled<T>{static_cast<T*>(pairs[k].y), pairs[k].y_unit}; };
  const auto update = [=](double scale, In from, double weight, Scaled<T> v, Scaled<T> next) {
    return next.unit * total(n, [=, factor = weight * v.unit](size_t i) DOWNSLOPE_LAMBDA {
             const double entry = keep(i) * scale * mul_add<double>(factor, v.values[i], from[i]);
             q[i] = entry;
             return entry * next.values[i];
           });
  };
  const size_t newest = count - 1;
  double product = update(-1, g, 0, s(newest), s(newest));
  // The initial matrix is scaled so that it fits the newest pair: yᵀH·y = sᵀy.
  double curvature = pairs[newest].yy;
  if (diagonal) {
    const Scaled<T> last = y(newest);
    curvature = last.unit * last.unit * total(n, [=](size_t i) DOWNSLOPE_LAMBDA {
                  return keep(i) * diagonal[i] * last.values[i] * last.values[i];
                });
  }
  for (size_t k = count; k-- > 0;) {
    alpha[k] = product / pairs[k].sy;
    product = k > 0 ? update(1, q, -alpha[k], y(k), s(k - 1))
                    : update(pairs[newest].sy / curvature, q, -alpha[k], y(k), y(k));
  }
  if (diagonal) {
    product = y(0).unit * total(n, [=, first = y(0).values](size_t i) DOWNSLOPE_LAMBDA {
                return (q[i] *= diagonal[i]) * first[i];
              });
  }
  for (size_t k = 0; k < count; ++k) {
    product = update(1, q, alpha[k] - product / pairs[k].sy, s(k), k < newest ? y(k + 1) : s(k));
  }
}

template <class T>
bool lbfgs_as(size_t n, Secant* pairs, size_t count, In g, In free, In diagonal, double* scratch,
              double* out) {
  size_t usable = 0;
  for (size_t k = 0; k < count; ++k) {
    Secant pair = pairs[k];
    if (free) {
      const T *const s = static_cast<T*>(pair.s), *const y = static_cast<T*>(pair.y);
      pair = with_products(n, pair,
                           [=](size_t i) DOWNSLOPE_LAMBDA { return Pair{s[i], free[i] * y[i]}; });
    }
    if (pair.sy > 0 && pair.yy > 0) pairs[usable++] = pair;
  }
  if (usable == 0) return false;
  if (free) {
    two_loops<T>(
        n, pairs, usable, g, [=](size_t i) DOWNSLOPE_LAMBDA { return free[i]; }, diagonal, scratch,
        out);
  } else {
    two_loops<T>(
        n, pairs, usable, g, [](size_t) DOWNSLOPE_LAMBDA { return 1.0; }, diagonal, scratch, out);
  }
  return true;
}

bool lbfgs(size_t n, bool is_double, Secant* pairs, size_t count, In g, In free, In diagonal,
           double* scratch, double* out) {
  return (is_double ? lbfgs_as<double> : lbfgs_as<float>)(n, pairs, count, g, free, diagonal,
                                                          scratch, out);
}

DOWNSLOPE_INLINE double l1_of(const Face& face, size_t i) {
  return face.factors ? face.l1 * face.factors[i] : face.l1;
}

void choose_face(const Face& face, In x, In gradient, In lower, In upper) {
  parallel_each(face.n, vector_workers(face.n), [=](size_t i) DOWNSLOPE_LAMBDA {
    const double l1 = l1_of(face, i), at = x[i], low = lower[i], high = upper[i];
    const double rising = gradient[i] + (at >= 0 ? l1 : -l1);
    const double falling = gradient[i] + (at > 0 ? l1 : -l1);
    const double slope = (at < high ? min(rising, 0.0) : 0) + (at > low ? max(falling, 0.0) : 0);
    const double side = at != 0 ? at : -slope;
    face.slope[i] = slope;
    face.floor[i] = l1 > 0 && side >= 0 ? max(low, 0.0) : low;
    face.ceiling[i] = l1 > 0 && side <= 0 ? min(high, 0.0) : high;
  });
}

DOWNSLOPE_INLINE bool inside(const Face& face, size_t i, double value) {
  return (face.floor[i] < value) & (value < face.ceiling[i]);
}

void mark_free(const Face& face, In x, double length, In scaled_slope, double* free) {
  fill(face.n, free, [=](size_t i) DOWNSLOPE_LAMBDA {
    return inside(face, i, x[i] - length * scaled_slope[i]) ? 1.0 : 0.0;
  });
}

void restrict_direction(const Face& face, In x, double length, In scaled_slope, double* direction) {
  constexpr double kOvershoot = 1 + 0x1p-40;  // So that a full step ends on the edge exactly.
  fill(face.n, direction, [=](size_t i) DOWNSLOPE_LAMBDA {
    const double low = face.floor[i], high = face.ceiling[i], at = x[i], d = direction[i];
    const double target = at - length * scaled_slope[i];
    const double along = at <= low ? max(d, 0.0) : (at >= high ? min(d, 0.0) : d);
    return inside(face, i, target) ? along : kOvershoot * (clamp(target, low, high) - at);
  });
}

void advance(const Face& face, In x, double t, In direction, double* out) {
  fill(face.n, out, [=](size_t i) DOWNSLOPE_LAMBDA {
    return clamp(mul_add(t, direction[i], x[i]), face.floor[i], face.ceiling[i]);
  });
}

double path_slope(const Face& face, In x, In gradient, In direction) {
  return total(face.n, [=](size_t i) DOWNSLOPE_LAMBDA {
    const double d = direction[i], low = face.floor[i], high = face.ceiling[i];
    const double l1 = l1_of(face, i), slope = gradient[i] + (low >= 0 ? l1 : -l1);
    return x[i] == (d < 0 ? low : high) ? 0 : slope * d;
  });
}

}  // namespace

constinit const VectorKernels vector_kernels_table{dot,
                                                   distance,
                                                   l1_norm,
                                                   peak,
                                                   combine,
                                                   multiply,
                                                   secant,
                                                   lbfgs,
                                                   choose_face,
                                                   mark_free,
                                                   restrict_direction,
                                                   advance,
                                                   path_slope};

}  // namespace downslope::DOWNSLOPE_ISA
