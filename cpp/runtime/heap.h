// What the C library does with memory that the process frees. Only glibc can be told.
#pragma once

namespace downslope {

// From now on, keeps it for later requests. Returns false if it cannot, and has changed nothing.
bool keep_freed_memory();

// Returns the heap's free pages to the system, where the allocator would keep them.
void release_free_memory();

}  // namespace downslope
