// Small matrix products D = A * B with known answers, one for each step of a program.
#pragma once
#include <vector>

#include "check.h"
#include "clock.cuh"

constexpr int ROWS = 64;

// Terms `from` to `to` of one output. Each term waits for its loads.
template <int COLUMNS>
__device__ __forceinline__ float dot(const float* a_row, const float* b_column, int from, int to) {
  float sum = 0;
#pragma unroll 1
  for (int i = from; i < to; i++) {
    sum += a_row[i] * b_column[i * COLUMNS];
  }
  return sum;
}

// The inputs are small integers, so sums are exact. B differs from step to step and from row to
// row, so stale data shows. Rows of A are multiples of each other, which keeps the check cheap.
class Products {
 public:
  Products(int steps, int columns, int depth) : steps_(steps), columns_(columns), depth_(depth), sums_(steps * columns) {
    std::vector<float> a(ROWS * depth), b(steps * depth * columns);
    for (int i = 0; i < ROWS * depth; i++) {
      a[i] = scale(i / depth) * factor(i % depth);
    }
    unsigned random = 1;
    for (int i = 0; i < steps * depth * columns; i++) {
      random = random * 1664525 + 1013904223;
      b[i] = 1 + (random >> 24);
      sums_[i / (depth * columns) * columns + i % columns] += factor(i / columns % depth) * b[i];
    }
    a_ = upload(a);
    b_ = upload(b);
    d_ = device_array<float>(steps * ROWS * columns);
    poison();
  }

  const float* a() const { return a_; }
  const float* b(int step) const { return b_ + step * depth_ * columns_; }
  float* d(int step) const { return d_ + step * ROWS * columns_; }

  // Fills every D with NaN.
  void poison() const {
    CHECK(cudaMemset(d_, 0xff, sizeof(float) * steps_ * ROWS * columns_));
    CHECK(cudaStreamSynchronize(nullptr));
  }

  // Every D, once the work of `stream` has ended.
  std::vector<float> download(cudaStream_t stream = nullptr) const {
    std::vector<float> d(steps_ * ROWS * columns_);
    CHECK(cudaGetLastError());
    CHECK(cudaStreamSynchronize(stream));
    CHECK(cudaMemcpy(d.data(), d_, sizeof(float) * d.size(), cudaMemcpyDeviceToHost));
    return d;
  }

  bool are_right(cudaStream_t stream = nullptr) const {
    const std::vector<float> d = download(stream);
    const float* got = d.data();
    for (int step = 0; step < steps_; step++) {
      const float* sums = &sums_[step * columns_];
      for (int row = 0; row < ROWS; row++) {
        const float by = scale(row);
        for (int column = 0; column < columns_; column++, got++) {
          if (*got != by * sums[column]) {
            std::printf("step %d: D[%d][%d] is %g, not %g\n", step, row, column, *got, by * sums[column]);
            return false;
          }
        }
      }
    }
    return true;
  }

 private:
  static float scale(int row) { return 1 + row; }
  static float factor(int term) { return 1 + term % 7; }

  static float* upload(const std::vector<float>& values) {
    float* array = device_array<float>(values.size());
    CHECK(cudaMemcpy(array, values.data(), sizeof(float) * values.size(), cudaMemcpyHostToDevice));
    return array;
  }

  int steps_, columns_, depth_;
  std::vector<float> sums_;
  float *a_, *b_, *d_;
};
