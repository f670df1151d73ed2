// The entries of the tables of kernels, which lie in several files.
#pragma once

#include "linear/second_order_api.h"

namespace downslope::DOWNSLOPE_ISA {

double row_pass(const DataTerm& data, const RowPass& pass);
double evaluate(const Targets& targets, const double* scores, double smoothing,
                const double* multipliers, double* slopes, double* curvatures);
double conjugates(const Targets& targets, const double* duals);
DualProgress ascend(const DataTerm& data, const DualState& state, Subset subset);
double descend(const DataTerm& data, const Minibatches& batches);
void feel_penalty(std::size_t n, double* w, const double* metric, const double* time, double l1,
                  double l2);
CoordinateProgress descend_on_columns(const Coordinates& problem, const ColumnQuadratic& quadratic);
CoordinateProgress descend_on_matrix(const Coordinates& problem, const MatrixQuadratic& quadratic);

void cross_products(const CrossProducts& job);
double solve_positive(double* matrix, std::size_t n, double* rights, std::size_t count);
NewtonSystem* make_newton_system(const DataTerm& data, const Features& features);
InteriorPoint* make_interior_point(const DataTerm& data, const Features& features, const double* l1,
                                   double* model, double scale);

}  // namespace downslope::DOWNSLOPE_ISA
