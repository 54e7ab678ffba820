// A cluster of two blocks computes each row. The first reads the second's half from its shared memory.
// The bug, in a function that is not inlined: only the block is synchronised before that read.
#include <cooperative_groups.h>

#include "product.h"

namespace cg = cooperative_groups;
constexpr int STEPS = 32, COLUMNS = 256, DEPTH = 32;

// Returns the whole sum in the first block. The second block brings its half.
__device__ __noinline__ float combine(float* part, float sum, const float* a_row, const float* b_column, int depth) {
  const cg::cluster_group cluster = cg::this_cluster();
  if (cluster.block_rank() == 1) {
    *part = sum;
  } else {
    sum = dot<COLUMNS>(a_row, b_column, depth / 2, depth);
  }
#ifdef FIX
  cluster.sync();
#else
  __syncthreads();
#endif
  return cluster.block_rank() == 0 ? sum + *cluster.map_shared_rank(part, 1) : 0;
}

__global__ void __cluster_dims__(2) pair_product(const float* a, const float* b, float* d, int depth) {
  extern __shared__ float parts[];
  const cg::cluster_group cluster = cg::this_cluster();
  const int row = blockIdx.x / 2;
  const float half = cluster.block_rank() == 1 ? dot<COLUMNS>(a + row * depth, b + threadIdx.x, 0, depth / 2) : 0;
  parts[threadIdx.x] = nanf("");
  cluster.sync();  // both blocks run before one reads the other's memory
  const float sum = combine(&parts[threadIdx.x], half, a + row * depth, b + threadIdx.x, depth);
  if (cluster.block_rank() == 0) {
    d[row * COLUMNS + threadIdx.x] = sum;
  }
  cluster.sync();  // the second block's memory is read before it exits
}

int main() {
  const Products products(STEPS, COLUMNS, DEPTH);
  for (int step = 0; step < STEPS; step++) {
    pair_product<<<2 * ROWS, COLUMNS, COLUMNS * sizeof(float)>>>(products.a(), products.b(step), products.d(step), DEPTH);
  }
  return !products.are_right();
}
