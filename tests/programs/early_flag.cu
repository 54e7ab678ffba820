// One block computes half of each sum and publishes it, and a second block adds the rest.
// The bug is in early_flag_publish.cu. Build the two with -rdc=true.
#include "product.h"

constexpr int STEPS = 32, COLUMNS = 256, DEPTH = 32;

__device__ void publish(float4* to, const float4* from, int count, int* flag);

__global__ void relay_product(const float* a, const float* b, float* d, int depth, unsigned* tickets, int* flags, float* halves) {
  __shared__ alignas(16) float sums[COLUMNS];
  // Halves go to blocks in the order in which they start, so none waits for one that cannot run.
  __shared__ unsigned ticket;
  if (threadIdx.x == 0) {
    ticket = atomicInc(tickets, gridDim.x - 1);
  }
  __syncthreads();
  const int row = ticket / 2, rank = ticket % 2;
  sums[threadIdx.x] = dot<COLUMNS>(a + row * depth, b + threadIdx.x, rank * depth / 2, (rank + 1) * depth / 2);
  if (rank == 1 && threadIdx.x == 0) {
    for (Guard guard; atomicExch(&flags[row], 0) == 0; guard.check()) {}
    __threadfence();
  }
  __syncthreads();
  if (rank == 0) {
    publish(reinterpret_cast<float4*>(&halves[row * COLUMNS]), reinterpret_cast<float4*>(sums), COLUMNS / 4, &flags[row]);
  } else {
    d[row * COLUMNS + threadIdx.x] = halves[row * COLUMNS + threadIdx.x] + sums[threadIdx.x];
  }
}

int main() {
  const Products products(STEPS, COLUMNS, DEPTH);
  unsigned* tickets = device_array<unsigned>(1);
  int* flags = device_array<int>(ROWS);
  float* halves = device_array<float>(ROWS * COLUMNS);
  for (int step = 0; step < STEPS; step++) {
    relay_product<<<2 * ROWS, COLUMNS>>>(products.a(), products.b(step), products.d(step), DEPTH, tickets, flags, halves);
  }
  return !products.are_right();
}
