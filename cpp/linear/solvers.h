// The entries of LinearKernels, which lie in several files.
#pragma once

#include "linear/linear_api.h"

namespace downslope::DOWNSLOPE_ISA {

double row_pass(const DataTerm& data, const RowPass& pass);
double evaluate(const Targets& targets, const double* scores, double smoothing,
                const double* multipliers, double* slopes, double* curvatures);
double conjugates(const Targets& targets, const double* duals);
DualProgress ascend(const DataTerm& data, const DualState& state, Subset subset);
void descend(const DataTerm& data, const Minibatches& batches);
CoordinateProgress descend_coordinates(const Quadratic& problem);

}  // namespace downslope::DOWNSLOPE_ISA
