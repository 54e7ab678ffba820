// Three kernels, one for each mode, that are bound by DRAM (`copy`), by L2 (`l2`) and by arithmetic (`fma`).
#include <string>

#include "check.h"

constexpr int BLOCKS = 2048, THREADS = 256, LAUNCHES = 8;
constexpr int LARGE = (256 << 20) / sizeof(float4), SMALL = (8 << 20) / sizeof(float4);

__global__ void stream_copy(const float4* from, float4* to) {
  for (int i = blockIdx.x * THREADS + threadIdx.x; i < LARGE; i += BLOCKS * THREADS) {
    to[i] = from[i];
  }
}

__global__ void reread(const float4* table, float* sums) {
  const int thread = blockIdx.x * THREADS + threadIdx.x;
  float sum = 0;
#pragma unroll 8
  for (int pass = 0; pass < 128; pass++) {
    const float4 terms = __ldcg(&table[(thread + pass * 37 * THREADS) % SMALL]);
    sum += terms.x + terms.y + terms.z + terms.w;
  }
  sums[thread] = sum;
}

__global__ void multiply_add(float* sums, float factor) {
  float sum = threadIdx.x;
  for (int step = 0; step < 10000; step++) {
    sum = sum * factor + 1;
  }
  sums[blockIdx.x * THREADS + threadIdx.x] = sum;
}

int main(int argc, char** argv) {
  const std::string mode = argc == 2 ? argv[1] : "";
  if (mode != "copy" && mode != "l2" && mode != "fma") {
    std::fputs("the mode is copy, l2 or fma\n", stderr);
    return 2;
  }
  float4 *from = device_array<float4>(LARGE), *to = device_array<float4>(LARGE);
  float* sums = device_array<float>(BLOCKS * THREADS);
  for (int launch = 0; launch < LAUNCHES; launch++) {
    if (mode == "copy") {
      stream_copy<<<BLOCKS, THREADS>>>(from, to);
    } else if (mode == "l2") {
      reread<<<BLOCKS, THREADS>>>(from, sums);
    } else {
      multiply_add<<<BLOCKS, THREADS>>>(sums, 0.5f);
    }
  }
  CHECK(cudaDeviceSynchronize());
}
