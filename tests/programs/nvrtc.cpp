// Compiles its kernel with NVRTC, to `ptx` or to a `cubin`, and runs it through the driver API.
// The bug: a table in shared memory is read with no barrier after it is filled.
#include <cuda.h>
#include <nvrtc.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

static const char* const SOURCE = R"(
extern "C" __global__ void look_up(const int* links, int hops, int step, int* out) {
  __shared__ int table[256];
  table[threadIdx.x] = 1000 * step + threadIdx.x;
#ifdef FIX
  __syncthreads();
#endif
  int at = threadIdx.x;
  for (int hop = 0; hop < hops; hop++) {
    at = __ldcg(&links[at]);
  }
  out[(step * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x] = table[at];
}
)";
constexpr int STEPS = 32, BLOCKS = 64, THREADS = 256, HOPS = 16, STRIDE = 37;

#define CHECK(call) check_status(call, #call)

static void check_status(int status, const char* call) {
  if (status != 0) {
    std::fprintf(stderr, "%s gave %d\n", call, status);
    std::exit(2);
  }
}

static std::vector<char> compile(bool to_cubin, int capability) {
  const std::string target = (to_cubin ? "-arch=sm_" : "-arch=compute_") + std::to_string(capability);
  std::vector<const char*> options = {target.c_str()};
#ifdef FIX
  options.push_back("-DFIX");
#endif
  nvrtcProgram program;
  size_t size = 0;
  CHECK(nvrtcCreateProgram(&program, SOURCE, "look_up.cu", 0, nullptr, nullptr));
  CHECK(nvrtcCompileProgram(program, options.size(), options.data()));
  CHECK(to_cubin ? nvrtcGetCUBINSize(program, &size) : nvrtcGetPTXSize(program, &size));
  std::vector<char> image(size);
  CHECK(to_cubin ? nvrtcGetCUBIN(program, image.data()) : nvrtcGetPTX(program, image.data()));
  CHECK(nvrtcDestroyProgram(&program));
  return image;
}

int main(int argc, char** argv) {
  const std::string mode = argc == 2 ? argv[1] : "";
  if (mode != "ptx" && mode != "cubin") {
    std::fprintf(stderr, "usage: %s ptx|cubin\n", argv[0]);
    return 2;
  }
  CUdevice device;
  CUcontext context;
  int major = 0, minor = 0;
  CHECK(cuInit(0));
  CHECK(cuDeviceGet(&device, 0));
  CHECK(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
  CHECK(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device));
  CHECK(cuDevicePrimaryCtxRetain(&context, device));
  CHECK(cuCtxSetCurrent(context));
  CUmodule module;
  CUfunction look_up;
  CHECK(cuModuleLoadData(&module, compile(mode == "cubin", 10 * major + minor).data()));
  CHECK(cuModuleGetFunction(&look_up, module, "look_up"));

  std::vector<int> chain(THREADS), got(STEPS * BLOCKS * THREADS);
  for (int i = 0; i < THREADS; i++) {
    chain[i] = (i + STRIDE) % THREADS;
  }
  CUdeviceptr links, out;
  CHECK(cuMemAlloc(&links, sizeof(int) * chain.size()));
  CHECK(cuMemAlloc(&out, sizeof(int) * got.size()));
  CHECK(cuMemcpyHtoD(links, chain.data(), sizeof(int) * chain.size()));
  CHECK(cuMemsetD32(out, ~0u, got.size()));
  for (int step = 0, hops = HOPS; step < STEPS; step++) {
    void* arguments[] = {&links, &hops, &step, &out};
    CHECK(cuLaunchKernel(look_up, BLOCKS, 1, 1, THREADS, 1, 1, 0, nullptr, arguments, nullptr));
  }
  CHECK(cuMemcpyDtoH(got.data(), out, sizeof(int) * got.size()));
  for (int i = 0; i < STEPS * BLOCKS * THREADS; i++) {
    const int expected = 1000 * (i / (BLOCKS * THREADS)) + (i + HOPS * STRIDE) % THREADS;
    if (got[i] != expected) {
      std::printf("output %d is %d, not %d\n", i, got[i], expected);
      return 1;
    }
  }
}
