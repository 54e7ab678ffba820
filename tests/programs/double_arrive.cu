// Warps 1 and 2 compute half of a row each, one after the other, and hand it to warp 0 at a named barrier.
// The bug: both use one barrier, so they can complete it between them before a slow warp 0 gets there.
// Nothing can force a named barrier from outside, so warp 3 is a guard that ends the hang after 5 s.
#include "clock.cuh"
#include "product.h"

constexpr int STEPS = 32, COLUMNS = 32, DEPTH = 16;
#ifdef FIX
constexpr int FIRST_HALF = 1, SECOND_HALF = 2, RELAY = 3;
#else
constexpr int FIRST_HALF = 1, SECOND_HALF = 1, RELAY = 3;
#endif

#define PAIR_SYNC(barrier) asm volatile("bar.sync %0, 64;" ::"n"(barrier) : "memory")
#define PAIR_ARRIVE(barrier) asm volatile("bar.arrive %0, 64;" ::"n"(barrier) : "memory")

// Bit 0 of `state` says that the row is written. The polls count themselves, so they are no wait to fuse.
__device__ bool is_written(unsigned* state) { return __shfl_sync(~0u, atomicAdd(state, 2), 0) & 1; }

__device__ void guard(unsigned* state, volatile int* gave_up) {
  // Only the first launch to hang stands for long.
  const long long deadline = nanoseconds() + (*gave_up ? 1'000'000 : 5'000'000'000);
  while (!is_written(state) && __shfl_sync(~0u, nanoseconds() < deadline, 0)) {
    __nanosleep(1000);
  }
  while (!is_written(state)) {
    *gave_up = 1;
    PAIR_ARRIVE(FIRST_HALF);  // in place of an arrival that warp 0 missed
    __nanosleep(400'000);
  }
}

__global__ void hand_over(const float* a, const float* b, float* d, int depth, int* gave_up) {
  __shared__ float halves[2][COLUMNS];
  __shared__ unsigned state;
  const int warp = threadIdx.y, column = threadIdx.x;
  if (warp == 0 && column == 0) {
    state = 0;
  }
  __syncthreads();
  if (warp == 0) {
    PAIR_SYNC(FIRST_HALF);
    const float first = halves[0][column];
    PAIR_SYNC(SECOND_HALF);
    d[blockIdx.x * COLUMNS + column] = first + halves[1][column];
    if (column == 0) {
      atomicAdd(&state, 1);
    }
  } else if (warp == 1) {
    halves[0][column] = dot<COLUMNS>(a + blockIdx.x * depth, b + column, 0, depth / 2);
    PAIR_ARRIVE(FIRST_HALF);
    PAIR_ARRIVE(RELAY);
  } else if (warp == 2) {
    PAIR_SYNC(RELAY);
    halves[1][column] = dot<COLUMNS>(a + blockIdx.x * depth, b + column, depth / 2, depth);
    PAIR_ARRIVE(SECOND_HALF);
  } else {
    guard(&state, gave_up);
  }
}

int main() {
  const Products products(STEPS, COLUMNS, DEPTH);
  int* gave_up = device_array<int>(1);
  for (int step = 0; step < STEPS; step++) {
    hand_over<<<ROWS, dim3(COLUMNS, 4)>>>(products.a(), products.b(step), products.d(step), DEPTH, gave_up);
  }
  int hung = 0;
  CHECK(cudaMemcpy(&hung, gave_up, sizeof hung, cudaMemcpyDeviceToHost));
  if (hung) {
    std::puts("the guard ended a hang");
  }
  return hung || !products.are_right();
}
