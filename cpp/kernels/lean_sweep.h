// Adam on narrow state, with its codecs inlined.
//
// The general sweep decodes a stretch, steps it and encodes it, so the divider is idle during the
// codecs, and each value is stored and loaded twice more. Here it stays in registers. That takes a
// copy of the loop for each combination, so only Adam, by far the most used rule, has it. The bits
// are the same.
#pragma once

#include "kernels/rules.h"
#include "kernels/sweep.h"

namespace downslope::DOWNSLOPE_ISA {

constexpr size_t kHalfBlock = kBlock / 2;

// Each of these three serves one array for one stretch, a part of a block at a time. Offsets are
// those of a block in the stretch.
template <Storage Kind>
struct PlainParts {
  static constexpr Storage kStorage = Kind;
  struct Scratch {
    std::uint32_t noise;
    DOWNSLOPE_INLINE Scratch(const Buffer&, const Stretch&, std::uint32_t bits)
        : noise(bits & 0xFFFF) {}
  };

  DOWNSLOPE_INLINE void open(size_t) {}
  DOWNSLOPE_INLINE void close(size_t) {}
  DOWNSLOPE_INLINE void finish(const Blocks&) {}
};

struct FloatParts : PlainParts<Storage::native> {
  float* values;

  DOWNSLOPE_INLINE FloatParts(const Buffer& buffer, const Stretch& stretch, const Scratch&)
      : values(static_cast<float*>(buffer.data) + stretch.at) {}
  DOWNSLOPE_INLINE Runs load(size_t offset, size_t part) const {
    return load_runs(values + offset + start_of(part), kHalfBlock);
  }
  DOWNSLOPE_INLINE void store(size_t offset, size_t part, Runs runs) {
    store_runs(runs, values + offset + start_of(part), kHalfBlock);
  }
};

struct Bfloat16Parts : PlainParts<Storage::bfloat16> {
  std::uint16_t* values;
  std::uint32_t noise;

  DOWNSLOPE_INLINE Bfloat16Parts(const Buffer& buffer, const Stretch& stretch,
                                 const Scratch& scratch)
      : values(static_cast<std::uint16_t*>(buffer.data) + stretch.at), noise(scratch.noise) {}
  DOWNSLOPE_INLINE Runs load(size_t offset, size_t part) const {
    return load_bfloat16(values + offset + start_of(part), kHalfBlock);
  }
  DOWNSLOPE_INLINE void store(size_t offset, size_t part, Runs runs) {
    const size_t place = offset + start_of(part);
    store_bfloat16(runs, place, noise, values + place, kHalfBlock);
  }
};

template <bool Signed>
struct CodeParts {
  static constexpr Storage kStorage = Signed ? Storage::signed_codes : Storage::unsigned_codes;
  // Kept apart, so that the rest can live in registers.
  struct Scratch {
    std::uint16_t* scales;
    typename Codes<Signed>::Decoder decoders;
    typename Codes<Signed>::Encoder encoder;

    DOWNSLOPE_INLINE Scratch(const Buffer& buffer, const Stretch& stretch, std::uint32_t noise)
        : scales(static_cast<std::uint16_t*>(buffer.extra) + stretch.blocks.first_scale),
          decoders(scales, stretch.blocks.count),
          encoder(Rounding::stochastic, noise) {}
  };

  std::uint8_t* values;
  Scratch& scratch;
  typename Codes<Signed>::Decoder::OfBlock decoder{};
  typename Codes<Signed>::Range range{};

  DOWNSLOPE_INLINE CodeParts(const Buffer& buffer, const Stretch& stretch, Scratch& own)
      : values(static_cast<std::uint8_t*>(buffer.data) + stretch.at), scratch(own) {
    prefetch(address_of(own.scales, 64));
  }
  DOWNSLOPE_INLINE void open(size_t offset) { decoder = scratch.decoders[offset / kBlock]; }
  DOWNSLOPE_INLINE Runs load(size_t offset, size_t part) const {
    return decoder.whole(values + offset, part);
  }
  DOWNSLOPE_INLINE void store(size_t offset, size_t part, Runs runs) {
    scratch.encoder.take(offset / kBlock, part, runs, range);
  }
  DOWNSLOPE_INLINE void close(size_t offset) { scratch.encoder.close(offset / kBlock, range); }
  DOWNSLOPE_INLINE void finish(const Blocks& blocks) {
    scratch.encoder.choose_scales(blocks, scratch.scales);
    for (size_t b = 0, n = blocks.count; b < n; ++b)
      scratch.encoder.write_whole(b, values + b * kBlock);
  }
};

template <class Parts>
DOWNSLOPE_INLINE void prefetch_ahead(const Parts& parts, size_t offset) {
  Stream<float>{{parts.values, Parts::kStorage}}.prefetch_block(offset + kStretch / 2);
}

// The noise is that of the weights, and then of each state.
using LeanSweep = void (*)(const void* rule, const Job&, const Stages<float>&, const Stretch&,
                           const std::uint32_t* noise);

// For a stretch of whole blocks whose gradient needs no guard.
template <class Weights, class Mean, class Square>
void sweep_lean(const void* adam, const Job& job, const Stages<float>& stages,
                const Stretch& stretch, const std::uint32_t* noise) {
  const auto rule = *static_cast<const Adam<float, false>*>(adam);
  const PrepareGradient<float> prepare = stages.prepare;
  const float keep = stages.keep;
  const typename Weights::Scratch of_weights(job.weights, stretch, noise[0]);
  typename Mean::Scratch of_means(job.state[0], stretch, noise[1]);
  typename Square::Scratch of_squares(job.state[1], stretch, noise[2]);
  const Weights gradients(job.gradient, stretch, of_weights);
  Weights weights(job.weights, stretch, of_weights);
  Mean means(job.state[0], stretch, of_means);
  Square squares(job.state[1], stretch, of_squares);
  const size_t n = stretch.n;
  for (size_t offset = 0; offset < n; offset += kBlock) {
    prefetch_ahead(gradients, offset), prefetch_ahead(weights, offset);
    prefetch_ahead(means, offset), prefetch_ahead(squares, offset);
    means.open(offset), squares.open(offset);
    each_part([&](size_t part) DOWNSLOPE_LAMBDA {
      const Runs g = prepare(gradients.load(offset, part), Runs(0), kScales);
      Runs s = means.load(offset, part), r = squares.load(offset, part);
      const Runs w = mul_add(keep, weights.load(offset, part), -rule(g, s, r, r).step);
      weights.store(offset, part, w), means.store(offset, part, s), squares.store(offset, part, r);
    });
    means.close(offset), squares.close(offset);
  }
  means.finish(stretch.blocks), squares.finish(stretch.blocks);
  if constexpr (Weights::kStorage == Storage::native) {
    if (stages.average.is_active()) average_stretch(stages.average, stretch, weights.values);
  }
}

// The loop for a job of Adam, or null if it has none.
inline LeanSweep lean_sweep_for(const Pass& pass, const Job& job, const Stages<float>& stages) {
  const bool tracks = pass.track_step || pass.track_gradient;
  if (tracks || job.rows || stages.changes_weights() || stages.prepare.active() & ~kScales)
    return nullptr;
  LeanSweep found = nullptr;
  const auto attempt = [&]<class Weights, class Mean, class Square>() {
    const bool fits =
        job.weights.storage == Weights::kStorage && job.gradient.storage == Weights::kStorage &&
        job.state[0].storage == Mean::kStorage && job.state[1].storage == Square::kStorage;
    if (fits) found = sweep_lean<Weights, Mean, Square>;
  };
  const auto with_weights = [&]<class Weights>() {
    attempt.template operator()<Weights, Bfloat16Parts, Bfloat16Parts>();
    attempt.template operator()<Weights, CodeParts<true>, CodeParts<false>>();
  };
  with_weights.template operator()<FloatParts>();
  // An average takes in the weights before they are rounded.
  if (!pass.guard && !stages.average.is_active()) with_weights.template operator()<Bfloat16Parts>();
  return found;
}

}  // namespace downslope::DOWNSLOPE_ISA
