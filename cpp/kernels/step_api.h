// What the bindings hand to the step kernels. Plain data: this header is shared by all builds.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/norm_api.h"
#include "runtime/isa.h"

namespace downslope {

constexpr int kMostStates = 3;
constexpr int kMostSettings = 12;
constexpr int kMostScalars = 2;
constexpr std::size_t kChunk = 4096;  // Values in a unit of work. No chunk spans two arrays.
constexpr std::size_t kBlock = 64;    // Values that share a scale.

// How values lie in memory. Arithmetic is always in the job's own type. See storage.h.
enum class Storage {
  native,
  unaligned,
  other_real,  // float64 in a job of float32, or the reverse. It is only read.
  bfloat16,
  float16,
  bfloat16_with_low_bits,  // `extra` has the 16 bits that complete each float32.
  float16_with_master,     // `extra` has the float32 values.
  signed_codes,            // `extra` has the scales of the blocks. See codes.h.
  unsigned_codes,
};

struct Buffer {
  void* data = nullptr;
  Storage storage = Storage::native;
  void* extra = nullptr;
  std::size_t width = 0;  // Of a row of codes. No block spans two rows.
};

// The bytes of each value in `data`, where the job's own type has `own`.
static inline std::size_t value_size(Storage storage, std::size_t own) {
  if (storage <= Storage::unaligned) return own;
  if (storage == Storage::other_real) return sizeof(float) + sizeof(double) - own;
  return storage < Storage::signed_codes ? 2 : 1;
}

// Hyperparameters, shared by any number of arrays.
struct Group {
  int rule;                        // An index into StepKernels::rules.
  double settings[kMostSettings];  // The rule's own, in the order that its constructor reads them.
  double lr;
  bool maximize;
  double clip_value;
  double weight_decay;     // Added to the gradient.
  double decoupled_decay;  // Taken from the weights.
  double l1;
  double average_weight;  // Of this step's iterate in the running average; 0 leaves it out.
};

// An array's scalar state.
struct Clock {
  double steps;                  // Taken so far.
  double carry;                  // What the momentum buffer would hold had every gradient been 1.
  double scalars[kMostScalars];  // The rule's own.
};

// Bounds on each entry: two arrays laid out as the weights are, or else two numbers.
struct Bounds {
  bool active;
  double lower, upper;
  const void *lowers, *uppers;
};

// An array as a stack of matrices in C order, for a rule that has factors. Without factors of the
// columns, it is one matrix. All arrays but the sums have the job's type.
struct Matrices {
  std::size_t height, width;
  void *row_state, *column_state;
  void *row_factors, *column_factors;  // Scratch. The rows are those of the gradient.
  double* column_sums;                 // Scratch, for each band of each matrix.
};

// Each band of a matrix's rows sums the columns by itself. There are enough bands for many threads,
// and few enough that adding up their sums costs little.
static inline std::size_t bands_of(std::size_t height, std::size_t width) {
  constexpr std::size_t kLeastRows = 32, kLeastValues = 1 << 15, kMostBands = 64;
  const std::size_t by_rows = height / kLeastRows, by_values = height * width / kLeastValues;
  const std::size_t bands = by_rows < by_values ? by_rows : by_values;
  return bands < 1 ? 1 : bands > kMostBands ? kMostBands : bands;
}

// One array's part in a step.
struct Job {
  const Group* group;
  int rule;  // The group's, or its variant for vectors.
  bool is_double;
  Buffer weights;
  Buffer state[kMostStates];
  std::size_t code_width;  // That of its states, if any are codes, or else 0.
  Clock* clock;
  std::uint64_t seed;  // Of stochastic rounding.
  void* average;       // Or null.
  bool average_is_double;
  Bounds bounds;
  bool threshold_in_sweep;  // False where the projection accounts for `l1` itself.

  // If `proposal` is set, the sweep leaves the weights alone and writes there, laid out as the
  // gradient is, so that a projection can run before `settle`. Adaptive rules also fill `metric`.
  void* proposal;
  void* metric;

  Matrices matrices;
  void* direction;  // For Trial::transform.
  // State that the sweep does not touch: that of Trial::totals, or of a transform's inner rule.
  Buffer inner[2];

  // `count` values. If `rows` is set, they are whole rows of `width` values, and no row repeats.
  Buffer gradient;
  std::size_t count;
  const std::int64_t* rows;
  std::size_t width;

  std::size_t start, first_chunk;  // Scratch: its place in the pass.

  // Results.
  bool nonfinite;
  Clock next;
  double own_average_weight;  // See Response.
  double threshold;           // The soft threshold for an entry whose metric is 1.
};

// Sums over one chunk. They are added in order, so that threads cannot change a bit.
struct Tally {
  SumOfSquares gradient, step;
};

// A pass over the jobs.
struct Pass {
  Job* const* jobs;
  std::size_t job_count;
  Tally* tallies;  // One for each chunk.
  bool guard;      // Leave out entries whose gradient is not finite.
  bool track_gradient, track_step;
  double clip_norm;
  Norm gradient_norm;
};

// What some steps with no gradient do to an entry w with the metric m, unless it reaches zero:
//   mean = mean_keep · mean + mean_weight · w - mean_threshold · m · sign w
//   w = keep · w - threshold · m · sign w
struct MissedSteps {
  double keep = 1, threshold = 0, mean_keep = 1, mean_weight = 0, mean_threshold = 0;
};

// Rows to bring up to date. A row's stamp is the time up to which it is, and becomes `now`.
struct CatchUp {
  const MissedSteps* since;  // Each time up to `now`.
  std::uint32_t now;
  std::uint32_t* stamps;
  const std::int64_t* listed;  // Distinct rows, or null for the first `count`.
  std::size_t count, width;
};

// What a rule needs before its sweep. reducing_rules.h explains them.
enum class Factors { none, rows, rows_and_columns };
enum class Trial { none, norms, transform, totals };

constexpr int kStrideSetting = 3;  // Where a rule with totals has their stride.

struct RuleInfo {
  const char* name;
  int states = 0;  // Of the weights' shape.
  bool adaptive = false;
  bool rests = false;     // A zero gradient changes neither an entry nor its state.
  bool averages = false;  // Its first state is a running mean of the weights.
  Factors factors = Factors::none;
  Trial trial = Trial::none;

  // Whether it reads Site::given. Always inlined, since the builds share this header.
  [[gnu::always_inline]] constexpr bool is_given() const {
    return factors != Factors::none || trial == Trial::transform;
  }
};

struct StepKernels {
  const RuleInfo* rules;
  int rule_count;
  // Each returns the sums that it took. `measure` reads the gradients alone. `sweep` is the step.
  // `settle` moves proposals into the weights, and averages the jobs that the sweep did not finish.
  Tally (*measure)(const Pass&);
  Tally (*sweep)(const Pass&);
  Tally (*settle)(const Pass&);
  void (*find_directions)(const Pass&);  // Of the jobs whose rules have a transform.
  Tally (*add_up)(const Pass&);          // Of those whose rules have totals.
  void (*catch_up)(const Job&, const CatchUp&);
  // Between floats and a buffer that has an `extra` array. `encode` rounds to the nearest.
  void (*decode)(const Buffer&, std::size_t count, float* values);
  void (*encode)(const Buffer&, std::size_t count, const float* values);
};

DOWNSLOPE_DISPATCH(StepKernels, step_kernels)

}  // namespace downslope
