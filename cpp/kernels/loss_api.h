// What the bindings hand to the loss kernels. Plain data, shared by all builds.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/isa.h"

namespace downslope {

struct LossInfo {
  const char* name;
  bool signed_labels;  // Targets must be -1 or 1.
};

// n examples. Arrays are all float or all double, except for class numbers.
struct Examples {
  bool is_double;
  std::size_t n;
  std::size_t classes;  // Predictions for each example. Above 1 only for cross-entropy.
  const void* targets;  // For cross-entropy, int64 class numbers.
  const void* predictions;
  const void* weights;  // Or null.
};

struct LossKernels {
  const LossInfo* losses;
  int loss_count;
  bool (*labels_are_signs)(const Examples&);
  // These two return Σ weightᵢ · lossᵢ, and write `scale` times its gradient unless that is null.
  double (*evaluate)(int loss, double parameter, const Examples&, double scale, void* gradient);
  double (*cross_entropy)(const Examples&, double scale, void* gradient);
  void (*subdifferential)(int loss, double parameter, const Examples&, void* lower, void* upper);
};

DOWNSLOPE_DISPATCH(LossKernels, loss_kernels)

}  // namespace downslope
