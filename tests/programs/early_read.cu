// One kernel computes half of each sum, and a programmatic dependent launch adds the rest.
// The bug: the second kernel reads that half before it waits for the first.
#include "product.h"

constexpr int STEPS = 24, COLUMNS = 256, DEPTH = 32;

__global__ void first_half(const float* a, const float* b, volatile float* halves, int depth) {
  const float sum = dot<COLUMNS>(a + blockIdx.x * depth, b + threadIdx.x, 0, depth / 2);
  __syncthreads();
  cudaTriggerProgrammaticLaunchCompletion();
  halves[blockIdx.x * COLUMNS + threadIdx.x] = sum;
}

__global__ void second_half(const float* a, const float* b, const volatile float* halves, float* d, int depth) {
  const float sum = dot<COLUMNS>(a + blockIdx.x * depth, b + threadIdx.x, depth / 2, depth);
#ifdef FIX
  cudaGridDependencySynchronize();
#endif
  const float half = halves[blockIdx.x * COLUMNS + threadIdx.x];
  cudaGridDependencySynchronize();
  d[blockIdx.x * COLUMNS + threadIdx.x] = half + sum;
}

int main() {
  const Products products(STEPS, COLUMNS, DEPTH);
  float* halves = device_array<float>(ROWS * COLUMNS);
  cudaLaunchAttribute overlap = {};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = ROWS;
  config.blockDim = COLUMNS;
  config.attrs = &overlap;
  config.numAttrs = 1;
  CHECK(cudaStreamCreate(&config.stream));
  for (int step = 0; step < STEPS; step++) {
    first_half<<<ROWS, COLUMNS, 0, config.stream>>>(products.a(), products.b(step), halves, DEPTH);
    CHECK(cudaLaunchKernelEx(&config, second_half, products.a(), products.b(step), halves, products.d(step), DEPTH));
  }
  return !products.are_right(config.stream);
}
