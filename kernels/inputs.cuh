// Input data as formulas. The values are small integers, so every correct order of summation gives
// the same bits. Rows of A repeat every 31 and columns of B every 29, up to a sign of their own:
// 899 dot products then predict every output, and no tile size divides either period.
#pragma once

enum Dtype { F32, F16, BF16, E4M3, E5M2, I8, I32 };
constexpr int ROW_CLASSES = 31, COLUMN_CLASSES = 29;

__host__ __device__ inline unsigned mix(unsigned a, unsigned b) {
  unsigned x = (a ^ b * 0x9E3779B9u) * 0x85EBCA6Bu;
  x = (x ^ x >> 15) * 0xC2B2AE35u;
  return x ^ x >> 13;
}

// One of -top..-1 and 1..top; never 0, so that a lost term changes the sum.
__host__ __device__ inline int nonzero(unsigned bits, int top) { return (bits & 1 ? -1 : 1) * (1 + int(bits >> 1) % top); }

// Terms are counted from the end of K, so that thinned inputs always keep the tail.
struct Inputs {
  unsigned seed;
  int k, a_step, b_step, top;
  __host__ __device__ int a_term(int row, int i) const {
    return (k - 1 - i) % a_step == row % ROW_CLASSES % a_step ? nonzero(mix(seed + row % ROW_CLASSES, i), top) : 0;
  }
  __host__ __device__ int b_term(int i, int column) const {
    return (k - 1 - i) / a_step % b_step == column % COLUMN_CLASSES % b_step ? nonzero(mix(seed + 32 + column % COLUMN_CLASSES, i), top) : 0;
  }
  __host__ __device__ int a_sign(int batch, int row) const { return nonzero(mix(mix(seed + 64, batch), row), 1); }
  __host__ __device__ int b_sign(int batch, int column) const { return nonzero(mix(mix(seed + 65, batch), column), 1); }
};

// An element of C; the bias is column -1 of batch 0.
__host__ __device__ inline int addend(unsigned seed, int batch, int row, int column) {
  return nonzero(mix(mix(mix(seed + 66, batch), row), column), 2);
}

// Factor `index` of A's scales or, with `matrix` 1, of B's. As a power of two, it keeps sums exact.
__host__ __device__ inline int scale_factor(unsigned seed, int matrix, int index) { return 1 + (mix(seed + 68 + matrix, index) & 1); }

// An element of what the gradient of an activation reads: any byte of a mask, or else a small number.
__host__ __device__ inline int aux_element(unsigned seed, bool is_mask, int batch, int row, int column) {
  const unsigned bits = mix(mix(mix(seed + 67, batch), row), column);
  return is_mask ? static_cast<signed char>(bits) : nonzero(bits, 2);
}

// The imaginary part that goes with a real one.
__host__ __device__ inline int imaginary(int real, int row, int column) { return real * nonzero(mix(row, column), 1); }
