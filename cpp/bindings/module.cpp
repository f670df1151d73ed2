#include "bindings/module.h"

#include <pybind11/native_enum.h>

#include <algorithm>

#include "bindings/interpreter.h"
#include "runtime/heap.h"
#include "runtime/isa.h"
#include "runtime/openmp.h"
#include "runtime/pool.h"
#include "runtime/threads.h"

namespace py = pybind11;
using namespace downslope;

// threadpoolctl tells this library from other modules named _core by this symbol.
extern "C" PYBIND11_EXPORT void downslope_library() {}

// Calls function(k) for each k below `count`, on `threads` threads in all.
static void call_in_teams(py::handle function, int count, int threads) {
  constexpr std::size_t kLong = std::size_t{1} << 30;  // Enough work to wake every helper.
  const auto run = [](void* context, int task) {
    const HoldGil hold;
    call_python(*static_cast<py::handle*>(context), task);
  };
  const ReleaseGil release(kLong);
  run_in_teams({run, &function, std::max(count, 0), kLong}, std::clamp(threads, 1, most_threads()));
}

PYBIND11_MODULE(_core, module) {
  py::native_enum<Isa>(module, "Isa", "enum.Enum")
      .value("baseline", Isa::baseline)
      .value("avx2", Isa::avx2)
      .value("avx512", Isa::avx512)
      .finalize();
  module.def("cpu_supports", &cpu_supports);
  module.def("active_isa", &active_isa);
  module.def("activate", [](Isa isa) {
    if (!cpu_supports(isa)) throw py::value_error("this CPU lacks that instruction set");
    activate(isa);
  });

  module.attr("compiler") = DOWNSLOPE_COMPILER;
  module.def("share_openmp_of",
             [](const std::string& path) { return share_openmp_of(path.c_str()); });
  module.def("shares_openmp", [] { return shared_openmp() != nullptr; });
  module.def("thread_count", &thread_count);
  module.def("set_thread_count", &set_thread_count);
  module.def("most_threads", &most_threads);
  module.def("set_default_thread_count", &set_default_thread_count);
  module.def("set_thread_limit", &set_thread_limit);
  module.def("thread_limit", &thread_limit);
  module.def("call_in_teams", &call_in_teams);
  module.def("time_regions", &time_regions);
  module.def("mark_forked", &mark_forked);

  module.def("keep_freed_memory", &keep_freed_memory);
  module.def("release_free_memory", &release_free_memory);

  bind_regions(module);
  bind_plan(module);
  bind_codecs(module);
  bind_shortcut(module);
  bind_losses(module);
  bind_vectors(module);
  bind_quadratic(module);
  bind_differences(module);
  bind_least_squares(module);
  bind_judges(module);
  bind_batch(module);
  bind_limits(module);
  bind_sparse(module);
  bind_sqp(module);
  bind_watch(module);
  bind_torch_shortcut(module);
  bind_preconditioners(module);
  bind_matrix(module);
  bind_linear(module);
  bind_working_set(module);
  bind_second_order(module);
}
