// Two blocks compute half of each sum, meet at a semaphore, and add up half of the columns each.
// Two host threads run that on a stream each.
// The bug: one block resets the semaphore while a slow peer has yet to see it, and the peer waits for ever.
#include <cuda/atomic>
#include <future>

#include "product.h"

constexpr int STEPS = 20, COLUMNS = 256, DEPTH = 32, EPILOGUE_CYCLES = 12'000;

struct Workspace {
  unsigned tickets, arrived[ROWS];
  float halves[ROWS][2][COLUMNS];
};

__global__ void split_product(const float* a, const float* b, float* d, int depth, Workspace* workspace) {
  // Blocks pair up in the order in which they start, so none waits for a peer that cannot run.
  __shared__ unsigned ticket;
  if (threadIdx.x == 0) {
    ticket = atomicInc(&workspace->tickets, gridDim.x - 1);
  }
  __syncthreads();
  const int row = ticket / 2, rank = ticket % 2;
  auto& halves = workspace->halves[row];
  cuda::atomic_ref<unsigned, cuda::thread_scope_device> arrived(workspace->arrived[row]);
  halves[rank][threadIdx.x] = dot<COLUMNS>(a + row * depth, b + threadIdx.x, rank * depth / 2, (rank + 1) * depth / 2);
  __syncthreads();
  if (threadIdx.x == 0) {
    arrived.fetch_add(1, cuda::memory_order_release);
    for (Guard guard; arrived.load(cuda::memory_order_acquire) < 2; guard.check()) {}
  }
  __syncthreads();
  if (threadIdx.x < COLUMNS / 2) {
    const int column = rank * COLUMNS / 2 + threadIdx.x;
    d[row * COLUMNS + column] = halves[0][column] + halves[1][column];
  }
  if (threadIdx.x == 0) {
    // In place of a real kernel's epilogue, which a peer that is not held up never outlasts.
    for (const long long start = clock64(); clock64() - start < EPILOGUE_CYCLES;) {}
#ifdef FIX
    atomicInc(&workspace->arrived[row], 3);  // the second to leave takes it back to zero
#else
    if (rank == 0) {
      arrived.store(0, cuda::memory_order_release);
    }
#endif
  }
}

static bool run(const Products* products, Workspace* workspace) {
  cudaStream_t stream;
  CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  for (int step = 0; step < STEPS; step++) {
    split_product<<<2 * ROWS, COLUMNS, 0, stream>>>(products->a(), products->b(step), products->d(step), DEPTH, workspace);
  }
  return products->are_right(stream);
}

int main() {
  const Products mine(STEPS, COLUMNS, DEPTH), theirs(STEPS, COLUMNS, DEPTH);
  Workspace* workspaces = device_array<Workspace>(2);
  std::future<bool> other = std::async(std::launch::async, run, &theirs, &workspaces[1]);
  const bool right = run(&mine, &workspaces[0]);
  return !(other.get() && right);
}
