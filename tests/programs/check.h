// Ends the program when a CUDA call fails.
#pragma once
#include <cstdio>
#include <cstdlib>
#include <cuda_runtime.h>

#define CHECK(...) check_status((__VA_ARGS__), __FILE__, __LINE__)

inline void check_status(cudaError_t status, const char* file, int line) {
  if (status != cudaSuccess) {
    std::fprintf(stderr, "%s:%d: %s\n", file, line, cudaGetErrorName(status));
    std::exit(2);
  }
}

// `count` elements on the device, all zero.
template <class T>
T* device_array(size_t count) {
  T* array = nullptr;
  CHECK(cudaMalloc(&array, count * sizeof(T)));
  CHECK(cudaMemset(array, 0, count * sizeof(T)));
  CHECK(cudaStreamSynchronize(nullptr));
  return array;
}
