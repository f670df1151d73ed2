// The entries of LinearKernels, which lie in several files.
#pragma once

#include "linear/linear_api.h"

namespace downslope::DOWNSLOPE_ISA {

double row_pass(const DataTerm& data, const RowPass& pass);
double conjugates(const DataTerm& data, const double* duals);
DualProgress ascend(const DataTerm& data, const DualState& state, Subset subset);
void descend(const DataTerm& data, const Minibatches& batches);

}  // namespace downslope::DOWNSLOPE_ISA
