// The GPU's own clock.
#pragma once

__device__ inline long long nanoseconds() {
  long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// A build that is patched as machine code has no fuses. With -DGUARDED a wait of 5 s ends the kernel.
struct Guard {
#ifdef GUARDED
  long long began = nanoseconds();
  __device__ void check() const { if (nanoseconds() - began > 5'000'000'000) __trap(); }
#else
  __device__ void check() const {}
#endif
};
