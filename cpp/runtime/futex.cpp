#include "runtime/futex.h"

#ifdef __MINGW32__
#include <windows.h>
#endif

namespace downslope {

#ifdef __MINGW32__

// With MinGW's std::atomic::wait, the pool hung under Wine when several callers competed for it.
// So this build calls Windows directly.
void sleep_while_equal(std::atomic<int>& word, int seen) {
  while (word.load() == seen) WaitOnAddress(&word, &seen, sizeof seen, INFINITE);
}

void wake_sleepers(std::atomic<int>& word) { WakeByAddressAll(&word); }

#else

void sleep_while_equal(std::atomic<int>& word, int seen) { word.wait(seen); }

void wake_sleepers(std::atomic<int>& word) { word.notify_all(); }

#endif

}  // namespace downslope
