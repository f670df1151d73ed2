// Splits an array into lines and hands each to its set's solver.
#include "kernels/ball.h"
#include "kernels/plane.h"
#include "kernels/project_api.h"
#include "kernels/simplex.h"
#include "kernels/stages.h"

namespace downslope::DOWNSLOPE_ISA {
namespace {

constexpr size_t kTile = 16;  // Strided lines that are gathered together, to use whole cache lines.

size_t tile_values(const Region& region) {
  return region.inner == 1 ? 0 : min(kTile, region.inner) * region.length;
}

// For each worker: the peaks, a tile of values and a tile of the metric.
size_t workspace_doubles(const Region& region) {
  return peak_workspace(region.length) + 2 * tile_values(region);
}

size_t tile_count(const Region& region) { return region.outer * divide_up(region.inner, kTile); }

// Threads take whole tiles if there are enough, and otherwise share each line.
int tile_workers(const Region& region, int workers) {
  return tile_count(region) >= size_t(workers) ? workers : 1;
}

size_t workspace_bytes(const Region& region, int workers) {
  return workspace_doubles(region) * tile_workers(region, workers) * sizeof(double);
}

template <class T, class Metric>
bool project_line(const Region& region, const Line<T, Metric>& line, double threshold,
                  double* workspace) {
  switch (region.kind) {
    case SetKind::l2_ball:
      return project_l2_ball(line, region.size);
    case SetKind::l1_ball:
      return project_by_level<true>(line, region.size, workspace);
    case SetKind::simplex:
      return project_by_level<false>(line, region.size, workspace);
    default:
      Plane<T, Metric> plane(line, region.normal, region.size);
      const bool halfspace = region.kind == SetKind::halfspace;
      return threshold > 0 ? plane.project(halfspace, threshold) : plane.project(halfspace);
  }
}

template <class T>
bool project_lines(const Region& region, const Projection& task) {
  const size_t n = region.length, inner = region.inner, tiles = tile_count(region);
  const int workers = tile_workers(region, task.workers);
  const int line_workers = workers == 1 && task.workers > 1 ? workers_for(n) : 1;
  bool finite = true;
  in_parallel(workers, workers, region.outer * n * inner, [&](int worker) {
    double* const peaks = static_cast<double*>(task.workspace) + worker * workspace_doubles(region);
    T* const tile = reinterpret_cast<T*>(peaks + peak_workspace(n));
    T* const metric_tile = tile + tile_values(region);
    const auto solve = [&](const T* x, T* out, const T* metric) {
      const bool solved =
          metric ? project_line<T, Diagonal<T>>(region, {x, out, n, {metric}, line_workers},
                                                task.threshold, peaks)
                 : project_line<T, Euclidean>(region, {x, out, n, {}, line_workers}, task.threshold,
                                              peaks);
      if (!solved) __atomic_store_n(&finite, false, __ATOMIC_RELAXED);
    };

    const size_t last = share_start(tiles, worker + 1, workers), across = divide_up(inner, kTile);
    for (size_t t = share_start(tiles, worker, workers); t < last; ++t) {
      const size_t column = t % across * kTile, start = t / across * n * inner + column;
      const T* const x = static_cast<const T*>(task.x) + start;
      T* const out = static_cast<T*>(task.out) + start;
      const T* const metric = task.metric ? static_cast<const T*>(task.metric) + start : nullptr;
      if (inner == 1) {
        solve(x, out, metric);
        continue;
      }
      const size_t width = min(kTile, inner - column);
      const auto each_entry = [&](auto body) {
        for (size_t i = 0; i < n; ++i) {
          for (size_t j = 0; j < width; ++j) body(i * inner + j, j * n + i);
        }
      };
      each_entry([&](size_t strided, size_t packed) { tile[packed] = x[strided]; });
      if (metric) {
        each_entry([&](size_t strided, size_t packed) { metric_tile[packed] = metric[strided]; });
      }
      for (size_t j = 0; j < width; ++j) {
        solve(tile + j * n, tile + j * n, metric ? metric_tile + j * n : nullptr);
      }
      each_entry([&](size_t strided, size_t packed) { out[strided] = tile[packed]; });
    }
  });
  return finite;
}

template <class T>
bool project_as(const Region& region, const Projection& task) {
  const size_t size = region.outer * region.length * region.inner;
  if (size == 0) return true;
  if (region.kind != SetKind::box) return project_lines<T>(region, task);
  each_segment(size, task.workers, [&](size_t, size_t begin, size_t end) {
    confine(region.bounds, begin, end - begin, static_cast<const T*>(task.x) + begin,
            static_cast<T*>(task.out) + begin);
  });
  return true;
}

bool project(const Region& region, const Projection& task) {
  return region.is_double ? project_as<double>(region, task) : project_as<float>(region, task);
}

bool array_is_finite(const void* x, size_t n, bool is_double) {
  return 0 == parallel_total(n, workers_for(n), [=](size_t begin, size_t end) -> int {
           return is_double ? !all_finite(static_cast<const double*>(x) + begin, end - begin)
                            : !all_finite(static_cast<const float*>(x) + begin, end - begin);
         });
}

}  // namespace

constinit const ProjectKernels project_kernels_table{workspace_bytes, project, array_is_finite};

}  // namespace downslope::DOWNSLOPE_ISA
