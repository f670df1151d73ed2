// The memory floor: reads one stream and updates several, with almost no arithmetic.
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

}  // namespace

// n is a multiple of 64. `ahead` is the prefetch distance in values, or 0 for none.
extern "C" void floor_pass(const float* gradient, float* const* streams, int count, std::size_t n,
                           std::size_t ahead, int threads) {
#pragma omp parallel num_threads(threads)
  {
    if (count == 1) touch<1>(gradient, streams, n, ahead);
    if (count == 2) touch<2>(gradient, streams, n, ahead);
    if (count == 3) touch<3>(gradient, streams, n, ahead);
  }
}
