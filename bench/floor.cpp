// The barest loops that do a step's work, which show the limits of the machine at hand.
//
// The memory floor moves a step's bytes with almost no arithmetic. A bare loop has a rule's own
// arithmetic, with an exact root and division, and no option or check.
#include <omp.h>

#include <cstddef>

namespace {

constexpr std::size_t kBlock = 64;

template <int Streams>
void touch(const float* gradient, float* const* streams, std::size_t n, std::size_t ahead) {
#pragma omp for schedule(static)
  for (std::size_t at = 0; at < n; at += kBlock) {
    for (std::size_t line = at; ahead && line < at + kBlock; line += 16) {
      __builtin_prefetch(gradient + line + ahead);
      for (int s = 0; s < Streams; ++s) __builtin_prefetch(streams[s] + line + ahead);
    }
    for (int s = 0; s < Streams; ++s) {
      float* const stream = streams[s];
#pragma omp simd
      for (std::size_t i = at; i < at + kBlock; ++i) stream[i] += gradient[i];
    }
  }
}

// Calls body(i) on an equal share of [0, n) in each thread.
template <class Body>
void in_shares(std::size_t n, int threads, Body body) {
  const auto share = [=](std::size_t k) {
    const std::size_t blocks = n / kBlock, end = blocks * (k + 1) / threads * kBlock;
    const Body own = body;
#pragma omp simd
    for (std::size_t i = blocks * k / threads * kBlock; i < end; ++i) own(i);
  };
  if (threads == 1) return share(0);
#pragma omp parallel num_threads(threads)
  share(omp_get_thread_num());
}

}  // namespace

// In all of these, n is a multiple of 64, and the first of the streams is the weights.

// `ahead` is the prefetch distance in values, or 0 for none.
extern "C" void floor_pass(const float* gradient, float* const* streams, int count, std::size_t n,
                           std::size_t ahead, int threads) {
#pragma omp parallel num_threads(threads)
  {
    if (count == 1) touch<1>(gradient, streams, n, ahead);
    if (count == 2) touch<2>(gradient, streams, n, ahead);
    if (count == 3) touch<3>(gradient, streams, n, ahead);
  }
}

// Each of these loads all that it needs before it stores anything, since a load that follows a
// store may have to wait for it.
extern "C" void bare_adamw(const float* gradient, float* const* streams, std::size_t n, int threads,
                           float rate, float keep) {
  float *const weights = streams[0], *const means = streams[1], *const squares = streams[2];
  in_shares(n, threads, [=](std::size_t i) {
    const float g = gradient[i], w = weights[i];
    const float s = 0.9f * means[i] + 0.1f * g, r = 0.999f * squares[i] + 0.001f * g * g;
    weights[i] = keep * w - rate * s / (__builtin_sqrtf(r) + 1e-8f);
    means[i] = s;
    squares[i] = r;
  });
}

extern "C" void bare_momentum(const float* gradient, float* const* streams, std::size_t n,
                              int threads, float rate, float) {
  float *const weights = streams[0], *const buffers = streams[1];
  in_shares(n, threads, [=](std::size_t i) {
    const float w = weights[i], b = 0.9f * buffers[i] + gradient[i];
    weights[i] = w - rate * b;
    buffers[i] = b;
  });
}

extern "C" void bare_rmsprop(const float* gradient, float* const* streams, std::size_t n,
                             int threads, float rate, float) {
  float *const weights = streams[0], *const squares = streams[1];
  in_shares(n, threads, [=](std::size_t i) {
    const float g = gradient[i], w = weights[i], r = 0.99f * squares[i] + 0.01f * g * g;
    weights[i] = w - rate * g / (__builtin_sqrtf(r) + 1e-8f);
    squares[i] = r;
  });
}

// What a second thread can gain at all: on arithmetic in registers, and on reading memory.
extern "C" double bare_arithmetic(std::size_t steps, int threads) {
  constexpr int kValues = 96;  // Enough vectors to keep the multipliers busy.
  double total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
  {
    double values[kValues];
    for (int i = 0; i < kValues; ++i) values[i] = i;
    for (std::size_t step = steps / threads; step > 0; --step) {
#pragma GCC unroll 96
      for (double& value : values) value = value * 0.5 + 1;
    }
    for (const double value : values) total += value;
  }
  return total;
}

extern "C" double bare_read(const double* values, std::size_t n, int threads) {
  double total = 0;
#pragma omp parallel for simd num_threads(threads) reduction(+ : total)
  for (std::size_t i = 0; i < n; ++i) total += values[i];
  return total;
}
