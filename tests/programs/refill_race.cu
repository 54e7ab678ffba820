// In a 3-D block, the lower half fetches each tile of B for both halves. Prints a checksum, and checks nothing.
// The bug: a half waits only for itself before the tile is refilled.
#include <cooperative_groups.h>
#include <cuda_pipeline.h>

#include "product.h"

namespace cg = cooperative_groups;
constexpr int STEPS = 32, COLUMNS = 256, HALF = COLUMNS / 2, DEPTH = 32, TILE = 4 * COLUMNS;

__global__ void share_tiles(const float4* a, const float* b, float* d, int depth) {
  __shared__ alignas(16) float tile[TILE];
  const cg::thread_block block = cg::this_thread_block();
  const auto half = cg::tiled_partition<HALF>(block);
  const int row = blockIdx.y * gridDim.x + blockIdx.x, column = block.thread_rank();
  float sum = 0;
  for (int first = 0; first < depth; first += 4) {
    const float4 factors = a[(row * depth + first) / 4];
    if (threadIdx.z == 0) {
      for (int i = 4 * half.thread_rank(); i < TILE; i += 4 * HALF) {
        __pipeline_memcpy_async(&tile[i], &b[first * COLUMNS + i], 16);
      }
      __pipeline_commit();
      __pipeline_wait_prior(0);
    }
    block.sync();
    const float* terms = &tile[column];
    sum += factors.x * terms[0] + factors.y * terms[COLUMNS] + factors.z * terms[2 * COLUMNS] + factors.w * terms[3 * COLUMNS];
#ifdef FIX
    block.sync();
#else
    half.sync();
#endif
  }
  d[row * COLUMNS + column] = sum;
}

int main() {
  const Products products(STEPS, COLUMNS, DEPTH);
  for (int step = 0; step < STEPS; step++) {
    share_tiles<<<dim3(8, ROWS / 8), dim3(16, 8, 2)>>>(reinterpret_cast<const float4*>(products.a()), products.b(step), products.d(step), DEPTH);
  }
  unsigned long long checksum = 0;
  for (const float value : products.download()) {
    checksum = checksum * 1000003 + (value >= 0 ? static_cast<unsigned long long>(value) : 0);
  }
  std::printf("checksum %016llx\n", checksum);
}
