// A producer warp fills a ring with tiles of B for eight consumer warps. A captured graph launches it.
// The bug: only four of them count towards the barrier that frees a stage.
#include <cuda/ptx>

#include "product.h"

namespace ptx = cuda::ptx;
constexpr int STEPS = 8, REPLAYS = 4, COLUMNS = 256, TILES = 8, TILE = 4 * COLUMNS;

template <int STAGES, int RELEASERS>
struct Ring {
  alignas(128) float stages[STAGES][TILE];
  uint64_t full[STAGES], empty[STAGES];

  __device__ void set_up() {
    if (threadIdx.x < STAGES) {
      ptx::mbarrier_init(&full[threadIdx.x], 1);
      ptx::mbarrier_init(&empty[threadIdx.x], +RELEASERS);
      ptx::fence_proxy_async();
    }
    __syncthreads();
  }

  __device__ void produce(int tile, const float* from) {
    const int stage = tile % STAGES;
    for (Guard guard; !ptx::mbarrier_try_wait_parity(&empty[stage], (tile / STAGES + 1) % 2); guard.check()) {}
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &full[stage], sizeof stages[0]);
    ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, stages[stage], from, sizeof stages[0], &full[stage]);
  }

  template <class Reader>
  __device__ void consume(int tile, Reader read) {
    const int stage = tile % STAGES;
    for (Guard guard; !ptx::mbarrier_try_wait_parity(&full[stage], tile / STAGES % 2); guard.check()) {}
    __syncwarp();
    asm volatile("bar.sync 1, %0;" ::"n"(COLUMNS) : "memory");  // every consumer has seen this phase
    read(stages[stage]);
    ptx::fence_proxy_async(ptx::space_shared);
    __syncwarp();
    if (threadIdx.x % 32 == 0 && threadIdx.x / 32 < RELEASERS) {
      ptx::mbarrier_arrive(&empty[stage]);
    }
  }
};

template <class Pipeline>
__global__ void ring_product(const float* a, const float* b, float* d, int tiles) {
  __shared__ Pipeline ring;
  ring.set_up();
  if (threadIdx.x >= COLUMNS) {
    for (int tile = 0; threadIdx.x == COLUMNS && tile < tiles; tile++) {
      ring.produce(tile, b + tile * TILE);
    }
    return;
  }
  float sum = 0;
  for (int tile = 0; tile < tiles; tile++) {
    const float4 factors = reinterpret_cast<const float4*>(a)[blockIdx.x * tiles + tile];
    ring.consume(tile, [&](const float* stage) {
      const float* terms = stage + threadIdx.x;
      sum += factors.x * terms[0] + factors.y * terms[COLUMNS] + factors.z * terms[2 * COLUMNS] + factors.w * terms[3 * COLUMNS];
    });
  }
  d[blockIdx.x * COLUMNS + threadIdx.x] = sum;
}

#ifdef FIX
using TwoStages = Ring<2, 8>;
#else
using TwoStages = Ring<2, 4>;
#endif

int main() {
  const Products products(STEPS, COLUMNS, 4 * TILES);
  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t runnable;
  CHECK(cudaStreamCreate(&stream));
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  for (int step = 0; step < STEPS; step++) {
    ring_product<TwoStages><<<ROWS, COLUMNS + 32, 0, stream>>>(products.a(), products.b(step), products.d(step), TILES);
  }
  CHECK(cudaStreamEndCapture(stream, &graph));
  CHECK(cudaGraphInstantiate(&runnable, graph));
  for (int replay = 0; replay < REPLAYS; replay++) {
    products.poison();
    CHECK(cudaGraphLaunch(runnable, stream));
    if (!products.are_right(stream)) {
      return 1;
    }
  }
}
