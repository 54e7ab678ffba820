#include <ATen/core/Tensor.h>
#include <torch/library.h>

__global__ void mirror_rows(float* rows) {
  __shared__ float tile[256];
  tile[threadIdx.x] = rows[blockIdx.x * 256 + threadIdx.x];
  __syncthreads();
  rows[blockIdx.x * 256 + threadIdx.x] = tile[255 - threadIdx.x];
}

static void mirror(at::Tensor rows) { mirror_rows<<<rows.size(0), 256>>>(rows.data_ptr<float>()); }

TORCH_LIBRARY(extension, library) { library.def("mirror(Tensor(a!) rows) -> ()", &mirror); }
