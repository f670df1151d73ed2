// PyTorch's OpenMP runtime, which is found at run time.
//
// Linking to one would be worse: a wheel has to carry its own copy, whose threads would compete
// with PyTorch's, and Apple's compiler has none.
#pragma once

namespace downslope {

// The entry points of GNU OpenMP, which LLVM's and Intel's runtimes also have on Linux.
struct Openmp {
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  int (*thread_number)();
  // PyTorch's at::get_num_threads. OpenMP's own count is wrong in a thread that has not called it.
  int (*max_threads)();
  int (*processors)();
};

// Takes the runtime that a library, which is loaded already, depends on. False if there is none.
bool share_openmp_of(const char* library);

const Openmp* shared_openmp();  // Null until then.

}  // namespace downslope
