// Times a user's kernel between two marks in its stream, and takes SMs and bandwidth beside it.
// shim/measure.c launches these. Each measurement has a number, counted from 1.
#include "ptx.cuh"

// No kernel here outlasts its host's timeout.
constexpr long long CO_RUNNER_NS = 5'000'000'000, RESIDENT_NS = 500'000'000, QUEUED_NS = 20'000'000;
constexpr long long SETTLE_NS = 50'000;
constexpr int LOADS = 8, ROUNDS = 8, WARP_BYTES = LOADS * ROUNDS * 32 * sizeof(uint4);

// In host memory.
struct Page {
  unsigned queued, finished;
  unsigned long long ns, bytes;
};

__device__ unsigned resident_ctas, finished, never_set;
__device__ unsigned long long bytes_read, bytes_at_start, start_time;

__device__ __forceinline__ unsigned read_flag(const unsigned* flag) { return *(const volatile unsigned*)flag; }
__device__ __forceinline__ unsigned long long read_bytes() { return *(volatile unsigned long long*)&bytes_read; }

// Each CTA holds all of an SM's shared memory, and so the SM. With no vectors to read, it only sleeps.
// `count` is a power of two. A stream's lines are the first to leave L2, so that it takes little of that.
extern "C" __global__ void __launch_bounds__(1024, 1) co_run(const uint4* vectors, unsigned count, int is_stream, unsigned number) {
  const long long deadline = global_time() + CO_RUNNER_NS;
  const unsigned warps = gridDim.x * blockDim.x / 32, lane = threadIdx.x % 32;
  unsigned at = (blockIdx.x * blockDim.x + threadIdx.x) / 32 * LOADS * 32 + lane, sum = 0;
  if (threadIdx.x == 0) {
    atomicAdd(&resident_ctas, 1);
  }
  while (read_flag(&finished) != number && global_time() < deadline) {
    if (count == 0) {
      __nanosleep(2000);
      continue;
    }
    for (int round = 0; round < ROUNDS; round++, at += warps * LOADS * 32) {
      uint4 loaded[LOADS];
#pragma unroll
      for (int load = 0; load < LOADS; load++) {
        const uint4* from = vectors + ((at + load * 32) & (count - 1));
        loaded[load] = is_stream ? __ldcs(from) : __ldcg(from);
      }
#pragma unroll
      for (int load = 0; load < LOADS; load++) {
        sum += loaded[load].x ^ loaded[load].y ^ loaded[load].z ^ loaded[load].w;
      }
    }
    if (lane == 0) {
      atomicAdd(&bytes_read, WARP_BYTES);
    }
  }
  if (sum == 0x9e3779b9) {
    never_set = sum;  // keeps the loads
  }
  if (threadIdx.x == 0) {
    atomicSub(&resident_ctas, 1);
  }
}

// It holds the stream until the kernel and the end mark are queued, so that the host's time is left out.
extern "C" __global__ void mark_start(Page* page, unsigned co_runner_ctas, unsigned number) {
  const long long begun = global_time();
  while (read_flag(&resident_ctas) < co_runner_ctas && global_time() < begun + RESIDENT_NS) {}
  while (read_flag(&page->queued) != number && global_time() < begun + QUEUED_NS) {}
  for (const long long until = global_time() + SETTLE_NS; global_time() < until;) {}
  bytes_at_start = read_bytes();
  start_time = global_time();
}

extern "C" __global__ void mark_end(Page* page, unsigned number) {
  page->ns = global_time() - start_time;
  page->bytes = read_bytes() - bytes_at_start;
  *(volatile unsigned*)&finished = number;
  __threadfence_system();  // the figures are written before the host is told of them
  *(volatile unsigned*)&page->finished = number;
}
