// A correct warp-specialised TMA GEMM from CUTLASS, checked bit for bit after every launch.
//
//     nvcc -std=c++17 -O3 -DNDEBUG -arch=sm_90a --expt-relaxed-constexpr -I CUTLASS/include cutlass_gemm.cu
//     ./a.out LAUNCHES
#include <algorithm>
#include <vector>

#include "check.h"
#include "cute/tensor.hpp"
#include "cutlass/cutlass.h"
#include "cutlass/epilogue/collective/collective_builder.hpp"
#include "cutlass/gemm/collective/collective_builder.hpp"
#include "cutlass/gemm/device/gemm_universal_adapter.h"
#include "cutlass/gemm/kernel/gemm_universal.hpp"

constexpr int SIDE = 4096, ELEMENTS = SIDE * SIDE, ALIGNMENT = 8;
using Half = cutlass::half_t;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;
using Tile = cute::Shape<cute::_128, cute::_256, cute::_64>;
using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float, float,
    void, RowMajor, ALIGNMENT, Half, RowMajor, ALIGNMENT, cutlass::epilogue::TmaWarpSpecializedCooperative>::CollectiveOp;
using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Half, RowMajor, ALIGNMENT, Half, ColumnMajor, ALIGNMENT, float, Tile, Cluster,
    cutlass::gemm::collective::StageCountAutoCarveout<int(sizeof(Epilogue::SharedStorage))>,
    cutlass::gemm::KernelTmaWarpSpecializedCooperative>::CollectiveOp;
using Kernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>;
using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

// With -1, 0 and 1, every sum is exact in fp32, and far below the 2,048 that fp16 holds exactly.
__global__ void fill(Half* matrix, unsigned seed) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned hash = (i + seed) * 0x9e3779b1u;
  hash = (hash ^ hash >> 15) * 0x85ebca6bu;
  hash = (hash ^ hash >> 13) * 0xc2b2ae35u;
  matrix[i] = Half(float(int((hash >> 16) % 3) - 1));
}

// A thread for each output. K is the inner dimension of both inputs.
__global__ void reference(const Half* __restrict__ a, const Half* __restrict__ b, Half* d) {
  const int row = blockIdx.y * blockDim.y + threadIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x;
  using Eight = cutlass::AlignedArray<Half, 8>;
  float sum = 0;
  for (int k = 0; k < SIDE; k += 8) {
    const Eight x = *reinterpret_cast<const Eight*>(a + row * SIDE + k), y = *reinterpret_cast<const Eight*>(b + column * SIDE + k);
    for (int i = 0; i < 8; i++) {
      sum += float(x[i]) * float(y[i]);
    }
  }
  d[row * SIDE + column] = Half(sum);
}

// The sign of a zero depends on the order of summation.
__device__ unsigned short bits(Half value) { return value.raw() == 0x8000 ? 0 : value.raw(); }

__global__ void compare(const Half* got, const Half* expected, unsigned long long* wrong) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (bits(got[i]) != bits(expected[i])) {
    atomicAdd(wrong, 1ull);
  }
}

static void check_cutlass(cutlass::Status status) {
  if (status != cutlass::Status::kSuccess) {
    std::fprintf(stderr, "CUTLASS: %s\n", cutlassGetStatusString(status));
    std::exit(2);
  }
}

int main(int argc, char** argv) {
  const int launches = argc == 2 ? std::atoi(argv[1]) : 0;
  if (launches < 1) {
    std::fprintf(stderr, "usage: %s LAUNCHES\n", argv[0]);
    return 2;
  }
  Half *a = device_array<Half>(ELEMENTS), *b = device_array<Half>(ELEMENTS);
  Half *d = device_array<Half>(ELEMENTS), *expected = device_array<Half>(ELEMENTS);
  auto* wrong = device_array<unsigned long long>(1);
  fill<<<ELEMENTS / 256, 256>>>(a, 0);
  fill<<<ELEMENTS / 256, 256>>>(b, ELEMENTS);
  reference<<<dim3(SIDE / 8, SIDE / 32), dim3(8, 32)>>>(a, b, expected);
  CHECK(cudaGetLastError());

  const auto stride = cute::make_stride(int64_t(SIDE), cute::_1{}, int64_t(0));
  Gemm::Arguments arguments{
      cutlass::gemm::GemmUniversalMode::kGemm, {SIDE, SIDE, SIDE, 1}, {a, stride, b, stride}, {{1.0f, 0.0f}, nullptr, stride, d, stride}};
  arguments.hw_info.sm_count = cutlass::KernelHardwareInfo::query_device_multiprocessor_count(0);
  Gemm gemm;
  check_cutlass(Gemm::can_implement(arguments));
  check_cutlass(gemm.initialize(arguments, device_array<char>(Gemm::get_workspace_size(arguments) + 1)));

  // The host never waits in this loop. It runs ahead of the GPU, so the events time the kernel alone.
  std::vector<cudaEvent_t> starts(launches), ends(launches);
  for (int launch = 0; launch < launches; launch++) {
    CHECK(cudaEventCreate(&starts[launch]));
    CHECK(cudaEventCreate(&ends[launch]));
    CHECK(cudaMemsetAsync(d, 0xff, ELEMENTS * sizeof(Half)));
    CHECK(cudaEventRecord(starts[launch]));
    check_cutlass(gemm.run());
    CHECK(cudaEventRecord(ends[launch]));
    compare<<<ELEMENTS / 256, 256>>>(d, expected, wrong);
    CHECK(cudaGetLastError());
  }
  unsigned long long count = 0;
  CHECK(cudaMemcpy(&count, wrong, sizeof count, cudaMemcpyDeviceToHost));

  std::vector<float> milliseconds(launches);
  for (int launch = 0; launch < launches; launch++) {
    CHECK(cudaEventElapsedTime(&milliseconds[launch], starts[launch], ends[launch]));
  }
  std::sort(milliseconds.begin(), milliseconds.end());
  std::printf("launches=%d wrong=%llu kernel_us=%.1f\n", launches, count, 1000 * milliseconds[launches / 2]);
  return count != 0;
}
