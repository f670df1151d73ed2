// What the bindings hand to the kernels of the linear models. Plain data, shared by all builds.
//
// A model is one vector of doubles: outputs × columns coefficients, then one intercept an output.
// The coefficients run by output for dense data and by column for sparse data, so that the entries
// which a row touches lie together.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/step_api.h"

namespace downslope {

constexpr std::size_t kTileRows = 16;  // Rows that are scored, and then added up, together.

// Dense rows `row_stride` values apart, or CSR if `starts` is set.
struct Matrix {
  bool is_double, wide_indices;
  std::size_t rows, columns, stored;
  std::ptrdiff_t row_stride;
  const void *values, *indices, *starts;
};

// The first three make a matrix unusable, and the last must be summed first.
enum class Defect { none, row_starts, column_index, not_finite, repeated_column };

// `count` rows: those listed, or the first ones if `rows` is null.
struct Subset {
  std::int64_t* rows;
  std::size_t count;
};

constexpr int kSoftmax = -1;

// The data term Σ weightᵢ · loss(yᵢ, scoresᵢ). With several outputs, y holds class numbers, and a
// scalar loss sets each class against the rest.
struct DataTerm {
  Matrix x;
  int loss;  // An index into LossKernels::losses, or kSoftmax.
  double parameter;
  std::size_t outputs;
  const double *y, *weights;
};

// What a pass makes of a row's scores. The result, times the weight and the row, is added up.
enum class Link {
  predict,   // Nothing: the scores are written to `slopes`.
  loss,      // The loss's slopes. They are kept in `slopes` and `curvatures` if those are set.
  hessian,   // The product with the loss's Hessian, as a `loss` pass left it.
  transpose  // The given `slopes`. No scores are taken.
};

struct RowPass {
  Link link;
  Subset subset;
  const double* model;
  double* total;  // Laid out as a model, and added to. May be null.
  double *slopes, *curvatures;
  // If positive, a loss with kinks gives way to its Moreau envelope about these dual variables.
  double smoothing;
  const double* anchors;
  int workers;
  double* scratch;  // For each worker, a tile of scores; and for all but the first, a total.
};

// Features that are centred on the fly, so that a sparse matrix stays sparse.
struct Centre {
  const double* means;          // For each column; 0 where it is not centred. Null for none.
  const std::int64_t* columns;  // Those that are.
  std::size_t count;
};

// The state of dual coordinate ascent. model = mobility · soft_threshold(pull, l1).
struct DualState {
  double* duals;  // Rows × outputs.
  double* model;
  double* pull;            // Null if there is no l1 and all columns have one mobility.
  const double* mobility;  // For each column; only the first is read if `pull` is null.
  double intercept_mobility, l1;
  const double* row_norms;  // Σ mobilityⱼ · (xⱼ - meanⱼ)², with mobility 1 if `pull` is null.
  Centre centre;
  double margin;    // See DualProgress.
  double* scratch;  // One number an output.
};

struct DualProgress {
  // Rows that moved, or would if their score changed by `margin`. They now lead the subset.
  std::size_t unsettled;
  double gain;           // A lower bound on the rise of the dual objective.
  double largest_shift;  // Of a row's score by its own step.
};

// What a sparse step reads of a column, in one cache line.
struct SparseColumn {
  double unit;
  double stamp;  // The time up to which it has felt the penalty.
};

// Minibatch steps. Arrays without a note are laid out as a model is.
struct Minibatches {
  Subset order;
  std::size_t batch_size;
  double population;    // The rows from which batches are drawn. Their weights add up to 1.
  const double* rates;  // One for each step.
  const double* average_weights;  // The same. 0 leaves the step out.
  Group group;
  Clock* clock;
  double l1, l2;
  bool fit_intercept;
  double *model, *average, *state[kMostStates];
  double* gradient;     // Zero between steps.
  const double* units;  // For each column: the rule sees a coefficient in these units.
  Centre centre;
  Bounds bounds;
  double* metric;         // Each coefficient's last. Kept for adaptive rules, and for `project`.
  SparseColumn* columns;  // Room for every column of a sparse matrix.
  std::int64_t* touched;  // The same, and one more.
  // For a set that couples coefficients: called after each step, with the l1 threshold that is left
  // to it.
  void (*project)(void* context, double threshold);
  void* context;
  bool project_thresholds;
  int workers;
  double* scratch;  // One number an output, and then as for a RowPass.
};

struct LinearKernels {
  // Checks the matrix, and writes each row's squared norm. `seen` is a zeroed bit for each column
  // and worker.
  Defect (*survey)(const Matrix&, double* row_norms, std::uint64_t* seen, int workers);
  // Adds Σ weightᵢ · (1, v, v²) over the entries that are not zero, with v = x - shiftⱼ, to three
  // arrays for each worker.
  void (*moments)(const Matrix&, const double* weights, const double* shift, double* sums,
                  int workers);
  void (*row_norms)(const Matrix&, const double* mobility, const double* means, double* out);
  // Writes the dense rows factorᵢ · scaleⱼ · (xᵢⱼ - meanⱼ), as floats or doubles.
  void (*gather)(const Matrix&, Subset, const double* factors, const double* scales,
                 const double* means, void* out, bool out_is_double);
  double (*pass)(const DataTerm&, const RowPass&);  // Returns the data term of a `loss` pass.
  double (*conjugates)(const DataTerm&, const double* duals);  // Σ weightᵢ · loss*(dualsᵢ).
  DualProgress (*ascend)(const DataTerm&, const DualState&, Subset);
  void (*descend)(const DataTerm&, const Minibatches&);
};

DOWNSLOPE_DISPATCH(LinearKernels, linear_kernels)

}  // namespace downslope
