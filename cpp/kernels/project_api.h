// What the bindings hand to the projection kernels. Plain data, shared by all builds.
#pragma once

#include <cstddef>

#include "kernels/step_api.h"

namespace downslope {

enum class SetKind { box, l2_ball, l1_ball, simplex, halfspace, hyperplane };

// A set, fitted to an array that is seen as (outer, length, inner) in C order. Each line along the
// middle axis is projected alone.
struct Region {
  SetKind kind;
  bool is_double;
  std::size_t outer, length, inner;
  double size;           // The radius, the total, or b.
  const double* normal;  // a, laid out as the array is.
  Bounds bounds;
};

// Minimizes Σ (outᵢ - xᵢ)² / (2 metricᵢ) + threshold · ‖out‖₁ over the region.
struct Projection {
  const void* x;
  void* out;           // May be x.
  const void* metric;  // Null for the Euclidean one.
  double threshold;    // Halfspaces and hyperplanes only: see `thresholds_itself`.
  void* workspace;
  int workers;
};

// For the other sets, a soft threshold followed by the projection is exact. On the simplex, ‖w‖₁
// is constant.
static inline bool thresholds_itself(SetKind kind) {
  return kind == SetKind::simplex || kind == SetKind::halfspace || kind == SetKind::hyperplane;
}

struct ProjectKernels {
  std::size_t (*workspace_bytes)(const Region&, int workers);
  // Returns false if some line is not finite. Such a line is not written.
  bool (*project)(const Region&, const Projection&);
  bool (*all_finite)(const void* x, std::size_t n, bool is_double);
};

DOWNSLOPE_DISPATCH(ProjectKernels, project_kernels)

}  // namespace downslope
