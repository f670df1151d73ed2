#include "runtime/heap.h"

#include <cstdlib>  // Defines __GLIBC__.

#if defined(__GLIBC__)
#include <dlfcn.h>
#include <malloc.h>
#endif

namespace downslope {

#if defined(__GLIBC__)

namespace {

// The library in which the process finds a function.
void* home_of(const char* function) {
  Dl_info info;
  const void* const address = dlsym(RTLD_DEFAULT, function);
  return address && dladdr(address, &info) ? info.dli_fbase : nullptr;
}

}  // namespace

bool keep_freed_memory() {
  // jemalloc, tcmalloc or a sanitizer may have replaced malloc, and mallopt would still say yes.
  if (home_of("malloc_usable_size") != home_of("gnu_get_libc_version")) return false;
  // Large blocks then come from the heap, which is never trimmed.
  return mallopt(M_MMAP_MAX, 0) && mallopt(M_TRIM_THRESHOLD, -1);
}

void release_free_memory() { malloc_trim(0); }

#else

bool keep_freed_memory() { return false; }

void release_free_memory() {}

#endif

}  // namespace downslope
