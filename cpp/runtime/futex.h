// Sleeping until an atomic integer changes, with no lock that a waker could wait for.
#pragma once

#include <atomic>

namespace downslope {

// Returns once `word` differs from `seen` and a waker has said so, or at once if it differs now.
void sleep_while_equal(std::atomic<int>& word, int seen);

void wake_sleepers(std::atomic<int>& word);

}  // namespace downslope
