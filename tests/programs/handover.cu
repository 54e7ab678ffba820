// A correct pipeline: warp 0 fills slots in shared memory, and four warps add each up as it comes.
// Left alone they hardly wait, so what they wait under a stall of warp 0 is that stall.
#include <cuda/ptx>

#include "check.h"

namespace ptx = cuda::ptx;
constexpr int SLOTS = 4, BLOCKS = 32, CONSUMERS = 128, LAUNCHES = 5;

__global__ void hand_over(int* sums) {
  __shared__ int slots[SLOTS][32];
  __shared__ uint64_t full[SLOTS];
  if (threadIdx.x < SLOTS) {
    ptx::mbarrier_init(&full[threadIdx.x], 32);
  }
  __syncthreads();
  int sum = 0;
  for (int slot = 0; slot < SLOTS; slot++) {
    if (threadIdx.x < 32) {
      slots[slot][threadIdx.x] = slot + 1;  // the producer
      ptx::mbarrier_arrive(&full[slot]);
    } else {
      while (!ptx::mbarrier_try_wait_parity(&full[slot], 0)) {}  // the consumers
      sum += slots[slot][threadIdx.x % 32];
    }
  }
  atomicAdd(sums, sum);
}

int main() {
  int *sums = device_array<int>(1), sum = 0;
  for (int launch = 0; launch < LAUNCHES; launch++) {
    hand_over<<<BLOCKS, 32 + CONSUMERS>>>(sums);
  }
  CHECK(cudaMemcpy(&sum, sums, sizeof sum, cudaMemcpyDeviceToHost));
  return sum != LAUNCHES * BLOCKS * CONSUMERS * SLOTS * (SLOTS + 1) / 2;
}
