// B streams through two buffers, by bulk copies on one cuda::barrier.
// The bug: the next phase can end before a slow warp has seen this one, and that warp waits for ever.
#include <cuda/barrier>

#include "product.h"

using Barrier = cuda::barrier<cuda::thread_scope_block>;
constexpr int STEPS = 32, COLUMNS = 256, TILE_ROWS = 4, TILES = 8, TILE = TILE_ROWS * COLUMNS;

__device__ void prefetch(float* buffer, const float* tile, Barrier& landed) {
  if (threadIdx.x == 0) {
    (void)cuda::device::barrier_arrive_tx(landed, 1, TILE * sizeof(float));
    cuda::device::memcpy_async_tx(buffer, tile, cuda::aligned_size_t<16>(TILE * sizeof(float)), landed);
  }
}

__global__ void stream_tiles(const float* a, const float* b, float* d, int tiles) {
  __shared__ alignas(128) float buffers[2][TILE];
#pragma nv_diag_suppress static_var_with_dynamic_init
  __shared__ Barrier landed;
  if (threadIdx.x == 0) {
    init(&landed, 1);
    cuda::ptx::fence_proxy_async();
  }
  __syncthreads();
  prefetch(buffers[0], b, landed);
  float sum = 0;
  for (int tile = 0; tile < tiles; tile++) {
#ifdef GUARDED
    for (Guard guard; !landed.try_wait_parity_for(tile % 2, cuda::std::chrono::microseconds(1)); guard.check()) {}
#else
    landed.wait_parity(tile % 2);
#endif
#ifdef FIX
    __syncthreads();
#endif
    if (tile + 1 < tiles) {
      prefetch(buffers[(tile + 1) % 2], b + (tile + 1) * TILE, landed);
    }
    for (int i = 0; i < TILE_ROWS; i++) {
      sum += a[(blockIdx.x * tiles + tile) * TILE_ROWS + i] * buffers[tile % 2][i * COLUMNS + threadIdx.x];
    }
    __syncthreads();
  }
  d[blockIdx.x * COLUMNS + threadIdx.x] = sum;
}

int main() {
  const Products products(STEPS, COLUMNS, TILES * TILE_ROWS);
  for (int step = 0; step < STEPS; step++) {
    stream_tiles<<<ROWS, COLUMNS>>>(products.a(), products.b(step), products.d(step), TILES);
  }
  return !products.are_right();
}
