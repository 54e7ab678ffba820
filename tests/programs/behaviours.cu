// Things that programs do, one for each mode. Only `fault`, `hang` and `late-round` are wrong, and with no stall.
// Link with cuBLASLt. With `--default-stream per-thread`, launches take the driver's other entry points.
#include <cooperative_groups.h>
#include <cublasLt.h>
#include <unistd.h>

#include <map>
#include <string>
#include <vector>

#include "check.h"
#include "clock.cuh"

constexpr int BLOCKS = 32, THREADS = 256, COUNT = BLOCKS * THREADS, LAUNCHES = 20;
constexpr long long SECOND = 1'000'000'000;

// Each value takes its neighbour's from the next warp, plus one.
__global__ void rotate(int* values) {
  __shared__ int staged[THREADS];
  staged[threadIdx.x] = values[blockIdx.x * THREADS + threadIdx.x];
  __syncthreads();
  values[blockIdx.x * THREADS + threadIdx.x] = staged[(threadIdx.x + 32) % THREADS] + 1;
}

// The same between blocks.
__global__ void rotate_grid(int* values) {
  const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
  const int next = values[(grid.thread_rank() + THREADS) % COUNT];
  grid.sync();
  values[grid.thread_rank()] = next + 1;
}

__global__ void multiply_for(long long duration, float* out) {
  float x = threadIdx.x, y = blockIdx.x;
  for (const long long start = nanoseconds(); nanoseconds() - start < duration;) {
    for (int i = 0; i < 4096; i++) {
      x = fmaf(x, 0.5f, 1.0f);
      y = fmaf(y, 0.25f, 2.0f);
    }
  }
  out[threadIdx.x] = x + y;
}

__device__ void doze(long long duration) {
  for (const long long start = nanoseconds(); nanoseconds() - start < duration;) {
    __nanosleep(100'000);
  }
}

__global__ void sleep_for(long long duration, int* out) {
  doze(duration);
  *out = 1;
}

__global__ void await_host(const volatile int* flag, int* out) {
  while (*flag == 0) {}
  *out = 1;
}

// The other blocks follow the first from round to round. It announces the last one after `delay`.
__global__ void follow_rounds(volatile int* announced, int rounds, long long delay, int* values) {
#pragma unroll 1
  for (int round = 1; round <= rounds; round++) {
    if (threadIdx.x == 0 && blockIdx.x == 0) {
      doze(round == rounds ? delay : 0);
      *announced = round;
    } else if (threadIdx.x == 0) {
      while (*announced < round) {}
    }
    __syncthreads();
    values[blockIdx.x * THREADS + threadIdx.x]++;
  }
}

__global__ void store_to(int* out) { *out = 1; }

// The first warp waits at a barrier that the second, its guard, reaches only after `duration`.
__global__ void miss_barrier(long long duration) {
  if (threadIdx.x >= 32) {
    doze(duration);
  }
  __syncwarp();
  asm volatile("bar.sync 1, 64;" ::: "memory");
}

static void expect(bool holds, const char* what) {
  if (!holds) {
    std::printf("failed: %s\n", what);
    std::exit(1);
  }
}

static void expect_all(const int* values, int count, int expected) {
  std::vector<int> got(count);
  CHECK(cudaGetLastError());
  CHECK(cudaDeviceSynchronize());
  CHECK(cudaMemcpy(got.data(), values, count * sizeof(int), cudaMemcpyDeviceToHost));
  expect(got == std::vector<int>(count, expected), "the values are right");
}

static void plain() {
  int* values = device_array<int>(COUNT);
  for (int launch = 0; launch < LAUNCHES; launch++) {
    rotate<<<BLOCKS, THREADS>>>(values);
  }
  expect_all(values, COUNT, LAUNCHES);
  CHECK(cudaFree(values));
}

static void slow() {
  int sms = 0;
  CHECK(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0));
  multiply_for<<<sms, THREADS>>>(3 * SECOND, device_array<float>(THREADS));
  plain();
}

static void sleeping() {
  int* out = device_array<int>(1);
  sleep_for<<<1, 1>>>(3 * SECOND, out);
  expect_all(out, 1, 1);
  plain();
}

static void host_flag() {
  int *flag, *out = device_array<int>(1);
  CHECK(cudaHostAlloc(&flag, sizeof(int), cudaHostAllocMapped));
  *flag = 0;
  await_host<<<1, 1>>>(flag, out);
  sleep(2);
  expect(cudaStreamQuery(nullptr) == cudaErrorNotReady, "the kernel waits for the host");
  *static_cast<volatile int*>(flag) = 1;
  expect_all(out, 1, 1);
  plain();
}

static void idle() {
  plain();
  sleep(3);
  plain();
}

static void server() {
  for (;;) {
    plain();
    usleep(5000);
  }
}

static void graph() {
  int* values = device_array<int>(COUNT);
  void* arguments[] = {&values};
  cudaKernelNodeParams kernel = {};
  kernel.func = reinterpret_cast<void*>(rotate);
  kernel.gridDim = BLOCKS;
  kernel.blockDim = THREADS;
  kernel.kernelParams = arguments;
  cudaGraph_t chain;
  cudaGraphNode_t first, second;
  cudaGraphExec_t runnable;
  CHECK(cudaGraphCreate(&chain, 0));
  CHECK(cudaGraphAddKernelNode(&first, chain, nullptr, 0, &kernel));
  CHECK(cudaGraphAddKernelNode(&second, chain, &first, 1, &kernel));
  CHECK(cudaGraphInstantiate(&runnable, chain));
  for (int launch = 0; launch < LAUNCHES; launch++) {
    CHECK(cudaGraphLaunch(runnable, nullptr));
  }
  expect_all(values, COUNT, 2 * LAUNCHES);
}

static void reset() {
  plain();
  CHECK(cudaDeviceReset());
  plain();
}

static void cooperative() {
  int* values = device_array<int>(COUNT);
  void* arguments[] = {&values};
  for (int launch = 0; launch < LAUNCHES; launch++) {
    CHECK(cudaLaunchCooperativeKernel(reinterpret_cast<void*>(rotate_grid), BLOCKS, THREADS, arguments));
  }
  expect_all(values, COUNT, LAUNCHES);
}

static void follow(int launches, long long delay) {
  constexpr int ROUNDS = 8;
  int *announced = device_array<int>(launches), *values = device_array<int>(COUNT);
  for (int launch = 0; launch < launches; launch++) {
    follow_rounds<<<BLOCKS, THREADS>>>(announced + launch, ROUNDS, delay, values);
  }
  expect_all(values, COUNT, launches * ROUNDS);
}

static void rounds() { follow(LAUNCHES, 0); }

static void late_round() { follow(1, 8 * SECOND); }

static void fault() {
  constexpr int SIDE = 256;
  const float one = 1, zero = 0;
  float *a = device_array<float>(SIDE * SIDE), *d = device_array<float>(SIDE * SIDE);
  cublasLtHandle_t library;
  cublasLtMatmulDesc_t matmul;
  cublasLtMatrixLayout_t square;
  expect(cublasLtCreate(&library) == CUBLAS_STATUS_SUCCESS && cublasLtMatmulDescCreate(&matmul, CUBLAS_COMPUTE_32F, CUDA_R_32F) == CUBLAS_STATUS_SUCCESS &&
             cublasLtMatrixLayoutCreate(&square, CUDA_R_32F, SIDE, SIDE, SIDE) == CUBLAS_STATUS_SUCCESS &&
             cublasLtMatmul(library, matmul, &one, a, square, a, square, &zero, d, square, d, square, nullptr, nullptr, 0, nullptr) == CUBLAS_STATUS_SUCCESS,
         "cuBLASLt multiplies");
  store_to<<<1, 1>>>(nullptr);
  CHECK(cudaDeviceSynchronize());
}

static void hang() {
  miss_barrier<<<1, 64>>>(8 * SECOND);
  CHECK(cudaDeviceSynchronize());
}

int main(int argc, char** argv) {
  const std::map<std::string, void (*)()> modes = {
      {"plain", plain}, {"slow", slow},   {"sleep", sleeping},          {"host-flag", host_flag}, {"idle", idle}, {"server", server},
      {"graph", graph}, {"reset", reset}, {"cooperative", cooperative}, {"fault", fault},         {"hang", hang}, {"rounds", rounds},
      {"late-round", late_round}};
  if (argc != 2 || modes.count(argv[1]) == 0) {
    std::fprintf(stderr, "usage: %s MODE, which is one of:\n", argv[0]);
    for (const auto& mode : modes) {
      std::fprintf(stderr, "  %s\n", mode.first.c_str());
    }
    return 2;
  }
  modes.at(argv[1])();
}
