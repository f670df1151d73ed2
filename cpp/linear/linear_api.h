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

constexpr std::size_t kTileRows = 16;   // Rows that are scored, and then added up, together.
constexpr std::size_t kSlabRows = 512;  // The same, for a matrix that lies by column.

// Dense rows `stride` values apart, or CSR if `starts` is set. With `by_column` it is dense columns
// that lie so far apart, which the solvers that visit single rows cannot read.
struct Matrix {
  bool is_double, wide_indices, by_column;
  std::size_t rows, columns, stored;
  std::ptrdiff_t stride;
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

// Σ weightᵢ · loss(yᵢ, scoresᵢ + offsetsᵢ). With several outputs, y holds a target for each, or
// else class numbers, and a scalar loss then sets each class against the rest.
struct Targets {
  int loss;  // An index into LossKernels::losses, or kSoftmax.
  double parameter;
  std::size_t rows, outputs;
  bool y_by_output;
  const double *y, *weights;
  const double* offsets;  // Rows × outputs, or null.
};

// The same, with the scores of a linear model of x.
struct DataTerm : Targets {
  Matrix x;
};

// What a pass makes of a row's scores. The result, times the weight and the row, is added up.
enum class PassKind {
  scores,    // Nothing: the scores are written to `slopes`. It reads no targets.
  loss,      // The loss's slopes. They are kept in `slopes` and `curvatures` if those are set.
  hessian,   // The product with the loss's Hessian, as a `loss` pass left it.
  transpose  // The given `slopes`, without the weight. It takes no scores, and reads no targets.
};

struct RowPass {
  PassKind kind;
  Subset subset;
  const double* model;
  double* total;                // Laid out as a model, and added to. May be null.
  double *slopes, *curvatures;  // Rows × outputs.
  // If positive, a loss with kinks gives way to its Moreau envelope about these multipliers.
  double smoothing;
  const double* multipliers;
  int workers;
  double* scratch;  // For each worker, `scores_room`; and for all but the first, a total.
  // If set, sparse rows get no totals of their workers. Their factors go here, as subset × outputs,
  // and the workers then share the columns of the one total.
  double* factors = nullptr;
};

static inline std::size_t scores_room(const DataTerm& data) {
  return data.outputs * (kTileRows + (data.x.by_column ? kSlabRows : 0));
}

// Features that are centred on the fly, so that a sparse matrix stays sparse.
struct Centre {
  const double* means;          // For each column; 0 where it is not centred. Null for none.
  const std::int64_t* columns;  // Those that are.
  std::size_t count;
};

// The state of dual coordinate ascent. model = inverse_l2 · soft_threshold(correlations, l1).
struct DualState {
  double* duals;  // Rows × outputs.
  double* model;
  double* correlations;  // Null if there is no l1 and all columns have one inverse_l2.
  // For each column. If `correlations` is null, only the first inverse_l2 is read.
  const double *inverse_l2, *l1;
  double intercept_inverse_l2;
  const double*
      row_norms;  // Σ inverse_l2ⱼ · (xⱼ - meanⱼ)², with 1 for it if `correlations` is null.
  Centre centre;
  double margin;    // See DualProgress.
  double* scratch;  // One number an output.
  // Several workers each take some rows, and a replica of the model and the correlations. A
  // replica counts each move of column j `crowding[j]` times, and so must `row_norms`.
  int workers;
  const double* crowding;
  double* replicas;  // For each worker, room for a model and the correlations.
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
  const double* factors;  // For each column, of both penalties. May be null.
  // The L1 penalty that an epoch has built up, and the part of it that is spent. May be null.
  double *threshold, *spent;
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

// A column of a working set: n values, with their rows if it is sparse.
struct Column {
  const void* values;
  const std::int32_t* rows;
  std::size_t n;
};

enum class Profile { linear, minimax_concave };  // See penalties.h.

// Σ profile(‖block‖) + Σ ½·l2ⱼ·wⱼ², for w within its bounds. Each array has an entry for a feature.
struct PenaltyTerms {
  Profile profile;
  double parameter;
  const double *l1, *l2, *lower, *upper;  // l1 is the profile's slope at zero.
  // Block b has the features from starts[b] to starts[b + 1], in all tasks. It has one l1 and no
  // bounds. If `starts` is null, there is one task, and each coefficient is a block of its own.
  const std::int64_t* starts;
  std::size_t blocks;
};

// Minimize the penalty plus one quadratic for each task.
struct Coordinates {
  std::size_t count, tasks;
  PenaltyTerms penalty;
  double* w;  // Tasks × count.
  // It ends when a sweep gains `reduction` times what the first did, or less than `negligible`.
  double reduction, negligible;
};

// The quadratic is Σ slopeᵢ·uᵢ + ½·curvatureᵢ·uᵢ², where u is the change in the scores that the
// changes in w and in the intercept cause.
struct ColumnQuadratic {
  bool is_double, is_sparse, fit_intercept;
  std::size_t rows;
  const Column* columns;
  const double *slopes, *curvatures;  // Tasks × rows; and for each row.
  double* change;                     // Receives u, for each task.
  double* intercept_changes;
};

// The quadratic is gradient·d + ½·dᵀ·hessian·d, where d is the change in w.
struct MatrixQuadratic {
  const double* hessian;  // Symmetric, with rows `stride` apart.
  std::size_t stride;
  double* gradient;  // For each task. It receives that at the new w.
};

struct CoordinateProgress {
  double first_gain;  // Of the first sweep, as Σ curvatureⱼ · changeⱼ² / 2.
  bool has_ended;     // If not, it has returned to give Ctrl-C a chance.
};

struct LinearKernels {
  // Checks the matrix, and writes each row's squared norm. `seen` is a zeroed bit for each column
  // and worker.
  Defect (*survey)(const Matrix&, double* row_norms, std::uint64_t* seen, int workers);
  // Adds Σ weightᵢ · (1, v, v²) over the entries that are not zero, with v = x - shiftⱼ, to three
  // arrays for each worker.
  void (*moments)(const Matrix&, const double* weights, const double* shift, double* sums,
                  int workers);
  void (*row_norms)(const Matrix&, const double* scales, const double* means, double* out);
  double (*pass)(const DataTerm&, const RowPass&);  // Returns the data term of a `loss` pass.
  // These two leave the offsets to the caller. For one output, the first returns the sum at these
  // scores, and writes the slopes and the weighted curvatures. Smoothing is as for a RowPass.
  double (*evaluate)(const Targets&, const double* scores, double smoothing,
                     const double* multipliers, double* slopes, double* curvatures);
  double (*conjugates)(const Targets&, const double* duals);  // Σ weightᵢ · loss*(dualsᵢ).
  DualProgress (*ascend)(const DataTerm&, const DualState&, Subset);
  // Returns the time for which the steps have felt the penalty.
  double (*descend)(const DataTerm&, const Minibatches&);
  // Lets coefficients that take no step feel it, each for its own time.
  void (*feel_penalty)(std::size_t n, double* w, const double* metric, const double* time,
                       double l1, double l2);
  CoordinateProgress (*descend_on_columns)(const Coordinates&, const ColumnQuadratic&);
  CoordinateProgress (*descend_on_matrix)(const Coordinates&, const MatrixQuadratic&);
};

DOWNSLOPE_DISPATCH(LinearKernels, linear_kernels)

}  // namespace downslope
