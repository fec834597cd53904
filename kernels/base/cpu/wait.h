// Short waits between threads that are all at work.
#pragma once

#include <sched.h>

namespace moekit {

// Spins briefly, then yields between tries: with more threads than CPUs, the thread that is
// waited for may need this one's.
template <typename Condition>
void wait_until(Condition&& condition) {
  constexpr int kSpins = 200;
  for (int spins = 0; !condition();) {
    if (spins == kSpins) {
      sched_yield();
      continue;
    }
    ++spins;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
}

}  // namespace moekit
