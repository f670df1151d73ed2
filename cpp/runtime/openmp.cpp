#include "runtime/openmp.h"

#include <atomic>

#if defined(__linux__)
#include <dlfcn.h>
#endif

namespace downslope {
namespace {

std::atomic<const Openmp*> shared_runtime{nullptr};

}  // namespace

bool share_openmp_of([[maybe_unused]] const char* library) {
#if defined(__linux__)
  // The handle is never closed, which keeps the runtime loaded.
  void* const handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  const auto find = [=]<class Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(handle, name));
    return function != nullptr;
  };
  Openmp found;
  if (handle && find(found.parallel, "GOMP_parallel") &&
      find(found.thread_number, "omp_get_thread_num") &&
      find(found.max_threads, "_ZN2at15get_num_threadsEv") &&
      find(found.processors, "omp_get_num_procs")) {
    static const Openmp first = found;
    shared_runtime = &first;
  }
#endif
  return shared_runtime != nullptr;
}

const Openmp* shared_openmp() { return shared_runtime; }

}  // namespace downslope
