// What the bindings hand to the step kernels. Plain data: this header is shared by all builds.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/norm_api.h"
#include "runtime/isa.h"

namespace downslope {

constexpr int kMostStates = 3;
constexpr int kMostSettings = 8;
constexpr std::size_t kChunk = 4096;  // Values in a unit of work. No chunk spans two arrays.

// How values lie in memory. Arithmetic is always in the job's own type.
enum class Storage { native, unaligned, bfloat16 };

struct Buffer {
  void* data;
  Storage storage;
};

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
  double steps;  // Taken so far.
  double carry;  // What the momentum buffer would hold had every gradient been 1.
};

// Bounds on each entry: two arrays laid out as the weights are, or else two numbers.
struct Bounds {
  bool active;
  double lower, upper;
  const void *lowers, *uppers;
};

// One array's part in a step.
struct Job {
  const Group* group;
  bool is_double;
  Buffer weights;
  Buffer state[kMostStates];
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

  // `count` values. If `rows` is set, they are whole rows of `width` values, and no row repeats.
  Buffer gradient;
  std::size_t count;
  const std::int64_t* rows;
  std::size_t width;

  // Results.
  bool nonfinite;
  double carry;      // The clock's next value.
  double threshold;  // The soft threshold for an entry whose metric is 1.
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

struct RuleInfo {
  const char* name;
  int states;
  bool adaptive;
};

struct StepKernels {
  const RuleInfo* rules;
  int rule_count;
  // Each returns the sums that it took. `measure` reads the gradients alone. `sweep` is the step.
  // `settle` moves proposals into the weights, and averages the jobs that the sweep did not finish.
  Tally (*measure)(const Pass&);
  Tally (*sweep)(const Pass&);
  Tally (*settle)(const Pass&);
};

DOWNSLOPE_DISPATCH(StepKernels, step_kernels)

}  // namespace downslope
