// Adam on narrow state, with its codecs inlined.
//
// The general sweep runs one stage after another, so the divider is idle during the codecs, and the
// integer units during the rule. Here a block's stages overlap. That takes a copy of the loop for
// each combination, so only Adam, by far the most used rule, has it. The bits are the same.
#pragma once

#include "kernels/rules.h"
#include "kernels/stages.h"

namespace downslope::DOWNSLOPE_ISA {

// Each of these three serves one array for one stretch. `open` gives a block's floats, whose parts
// are valid from their `load`, and are written back by their `store` or else by `close`.
class FloatBlocks {
 public:
  static constexpr Storage kStorage = Storage::native;

  DOWNSLOPE_INLINE FloatBlocks(const Buffer& buffer, size_t at, std::uint32_t)
      : values_(static_cast<float*>(buffer.data) + at) {}
  DOWNSLOPE_INLINE float* open(size_t block, float*) const { return values_ + block * kBlock; }
  DOWNSLOPE_INLINE void load(size_t, size_t, float*) const {}
  DOWNSLOPE_INLINE void store(size_t, size_t, const float*) {}
  DOWNSLOPE_INLINE void close(size_t, const float*) {}
  DOWNSLOPE_INLINE void finish() {}

 private:
  float* values_;
};

class Bfloat16Blocks {
 public:
  static constexpr Storage kStorage = Storage::bfloat16;

  DOWNSLOPE_INLINE Bfloat16Blocks(const Buffer& buffer, size_t at, std::uint32_t noise)
      : halves_(static_cast<std::uint16_t*>(buffer.data) + at), noise_(noise) {}
  DOWNSLOPE_INLINE float* open(size_t, float* spare) const { return spare; }
  DOWNSLOPE_INLINE void load(size_t block, size_t part, float* values) const {
    const std::uint16_t* const first = halves_ + block * kBlock + start_of(part);
    widen_bfloat16(first, kRun, values + start_of(part));
    widen_bfloat16(first + kBlock / 2, kRun, values + start_of(part) + kBlock / 2);
  }
  DOWNSLOPE_INLINE void store(size_t, size_t, const float*) {}
  DOWNSLOPE_INLINE void close(size_t block, const float* values) {
    narrow_to_bfloat16(values, block * kBlock, Fixed<kBlock>{}, noise_, halves_ + block * kBlock);
  }
  DOWNSLOPE_INLINE void finish() {}

 private:
  std::uint16_t* halves_;
  std::uint32_t noise_;
};

template <bool Signed>
class CodeBlocks {
 public:
  static constexpr Storage kStorage = Signed ? Storage::signed_codes : Storage::unsigned_codes;

  DOWNSLOPE_INLINE CodeBlocks(const Buffer& buffer, size_t at, std::uint32_t noise)
      : codes_(static_cast<std::uint8_t*>(buffer.data) + at),
        scales_(scale_at(buffer, at)),
        encoder_(Rounding::stochastic, noise) {}
  DOWNSLOPE_INLINE float* open(size_t block, float* spare) {
    decoder_ = {codes_ + block * kBlock, scales_[block]};
    return spare;
  }
  DOWNSLOPE_INLINE void load(size_t, size_t part, float* values) const { decoder_(part, values); }
  DOWNSLOPE_INLINE void store(size_t block, size_t part, const float* values) {
    encoder_.take(block, part, values);
  }
  DOWNSLOPE_INLINE void close(size_t, const float*) {}
  DOWNSLOPE_INLINE void finish() { encoder_.finish(kStretch / kBlock, codes_, scales_); }

 private:
  std::uint8_t* codes_;
  std::uint16_t* scales_;
  typename Codes<Signed>::Decoder decoder_;
  typename Codes<Signed>::Encoder encoder_;
};

template <class Blocks>
DOWNSLOPE_INLINE void prefetch_block(const Buffer& buffer, size_t at) {
  Stream<float>{{buffer.data, Blocks::kStorage}}.prefetch(at);
}

// Sweeps whole stretches from `begin` towards `end`. Returns where it stopped, which under a guard
// is before one whose gradient is not finite.
template <class Weights, class Mean, class Square>
[[gnu::noinline]] size_t sweep_lean_as(const Pass& pass, const Job& job,
                                       const Adam<float, false> rule, size_t begin, size_t end) {
  const Buffer gradient = job.gradient, weights = job.weights,
               state[] = {job.state[0], job.state[1]};
  const float factor = PrepareGradient<float>(pass, *job.group).factor();
  const Average<float> average(job);
  const RoundingNoise rounding(job);
  const float keep = share_kept<float>(job, rule);
  for (; end - begin >= kStretch; begin += kStretch) {
    const Weights gradients(gradient, begin, 0);
    if constexpr (Weights::kStorage == Storage::native) {
      if (pass.guard && has_nonfinite(gradients.open(0, nullptr), Fixed<kStretch>{})) break;
    }
    const std::uint64_t noise = rounding.at(begin);
    Weights own(weights, begin, std::uint32_t(noise));
    Mean means(state[0], begin, RoundingNoise::of_state(noise, 0));
    Square squares(state[1], begin, RoundingNoise::of_state(noise, 1));
    for (size_t block = 0; block < kStretch / kBlock; ++block) {
      const size_t at = begin + block * kBlock, ahead = at + kStretch;
      prefetch_block<Weights>(gradient, ahead);
      prefetch_block<Weights>(weights, ahead);
      prefetch_block<Mean>(state[0], ahead);
      prefetch_block<Square>(state[1], ahead);
      average.prefetch(ahead);
      alignas(64) float spare_w[kBlock], spare_g[kBlock], spare_s[kBlock], spare_r[kBlock];
      float *const w = own.open(block, spare_w), *const g = gradients.open(block, spare_g);
      float *const s = means.open(block, spare_s), *const r = squares.open(block, spare_r);
      const auto move = [&](size_t first) DOWNSLOPE_LAMBDA {
        each(Fixed<kRun>{}, [&](size_t k) DOWNSLOPE_LAMBDA {
          const size_t i = first + k;
          w[i] = mul_add(keep, w[i], -rule(factor * g[i], s[i], r[i], r[i]).step);
        });
      };
      each_part([&](size_t part) DOWNSLOPE_LAMBDA {
        gradients.load(block, part, g);
        own.load(block, part, w);
        means.load(block, part, s);
        squares.load(block, part, r);
        move(start_of(part));
        move(start_of(part) + kBlock / 2);
        means.store(block, part, s);
        squares.store(block, part, r);
      });
      means.close(block, s);
      squares.close(block, r);
      average(at, Fixed<kBlock>{}, w);
      own.close(block, w);
    }
    means.finish();
    squares.finish();
  }
  return begin;
}

// For a dense job that needs none of the rare stages. It does nothing for any other storage.
inline size_t sweep_lean(const Pass& pass, const Job& job, const Adam<float, false>& rule,
                         size_t begin, size_t end) {
  const auto attempt = [&]<class Weights, class Mean, class Square>() {
    const bool fits =
        job.weights.storage == Weights::kStorage && job.gradient.storage == Weights::kStorage &&
        job.state[0].storage == Mean::kStorage && job.state[1].storage == Square::kStorage;
    if (fits) begin = sweep_lean_as<Weights, Mean, Square>(pass, job, rule, begin, end);
  };
  const auto with_weights = [&]<class Weights>() {
    attempt.template operator()<Weights, Bfloat16Blocks, Bfloat16Blocks>();
    attempt.template operator()<Weights, CodeBlocks<true>, CodeBlocks<false>>();
  };
  if (job.code_width % kBlock != 0 || !PrepareGradient<float>(pass, *job.group).only_scales())
    return begin;
  with_weights.template operator()<FloatBlocks>();
  if (!pass.guard) with_weights.template operator()<Bfloat16Blocks>();
  return begin;
}

}  // namespace downslope::DOWNSLOPE_ISA
