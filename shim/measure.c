// For `stressd trace`: times a launch, alone or beside a co-runner. kernels/co_runner.cu has the
// kernels. The host waits for each launch that it times, so timed runs are apart from all others.
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "kernel.h"

enum { MULTIPROCESSOR_COUNT = 16, L2_CACHE_SIZE = 38, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97 };
enum { CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8, VECTOR_BYTES = 16, POLL_US = 100, MAX_POLLS = 50000 };

struct page {
  uint32_t queued, finished;
  uint64_t ns, bytes;
};

// They are set up in the context of the first launch that is timed, and no other context's is.
static _Atomic Word timed_context;
static struct {
  bool is_set_up;
  CUresult error;
  Word stream, co_run, mark_start, mark_end, buffer, page_on_gpu;
  volatile struct page *page;
  uint32_t ctas, shared_bytes, vectors, number;
} tools;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

IN_FORKED_CHILD {
  pthread_mutex_init(&lock, NULL);
  timed_context = 0;
  tools.is_set_up = false, tools.page = NULL;
}

static uint32_t attribute(int which) {
  int device = 0, value = 0;
  DRIVER_CALL(cuCtxGetDevice, (Word)&device);
  DRIVER_CALL(cuDeviceGetAttribute, (Word)&value, (Word)which, (Word)device);
  return (uint32_t)value;
}

static CUresult set_up(enum co_runner_kind co_runner) {
  // A buffer of a few eighths of L2 stays in it, and one of many times its size cannot.
  const uint64_t l2 = attribute(L2_CACHE_SIZE), wanted = co_runner == TAKES_DRAM ? 16 * l2 : l2 / 6;
  uint64_t bytes = 1 << 20;
  while (2 * bytes <= wanted) bytes *= 2;
  tools.vectors = co_runner >= TAKES_DRAM ? (uint32_t)(bytes / VECTOR_BYTES) : 0;
  tools.ctas = co_runner == NO_CO_RUNNER ? 0 : attribute(MULTIPROCESSOR_COUNT) / 2;
  tools.shared_bytes = attribute(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  if (!tools.page) tools.page = zeroed_pages(sizeof *tools.page);
  Word module = 0;
  CUresult error = DRIVER_CALL(cuModuleLoad, (Word)&module, (Word)getenv("STRESSD_CO_RUNNER"));
  if (!error) error = DRIVER_CALL(cuModuleGetFunction, (Word)&tools.co_run, module, (Word) "co_run");
  if (!error) error = DRIVER_CALL(cuModuleGetFunction, (Word)&tools.mark_start, module, (Word) "mark_start");
  if (!error) error = DRIVER_CALL(cuModuleGetFunction, (Word)&tools.mark_end, module, (Word) "mark_end");
  if (!error) error = DRIVER_CALL(cuFuncSetAttribute, tools.co_run, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, tools.shared_bytes);
  if (!error) error = DRIVER_CALL(cuStreamCreate, (Word)&tools.stream, CU_STREAM_NON_BLOCKING);
  if (!error) error = map_to_gpu(tools.page, sizeof *tools.page, &tools.page_on_gpu);
  if (!error && tools.vectors) error = DRIVER_CALL(cuMemAlloc_v2, (Word)&tools.buffer, bytes);
  return error;
}

static CUresult start(Word function, uint32_t ctas, uint32_t threads, uint32_t shared_bytes, Word stream, void **arguments) {
  return DRIVER_CALL(cuLaunchKernel, function, ctas, 1, 1, threads, 1, 1, shared_bytes, stream, (Word)arguments, 0);
}

static bool can_time(const struct kernel *kernel) {
  if (!tools.is_set_up) tools.error = set_up(kernel->orders.co_runner);
  tools.is_set_up = true;
  return !tools.error;
}

static CUresult time_launch(struct kernel *kernel, Word stream, Call *real, Word *args) {
  uint32_t number = ++tools.number, is_stream = kernel->orders.co_runner == TAKES_DRAM;
  CUresult error = CUDA_SUCCESS;
  if (tools.ctas)
    error = start(tools.co_run, tools.ctas, 32 * kernel->orders.co_runner_warps, tools.shared_bytes, tools.stream,
                  (void *[]){&tools.buffer, &tools.vectors, &is_stream, &number});
  if (!error) error = start(tools.mark_start, 1, 1, 0, stream, (void *[]){&tools.page_on_gpu, &tools.ctas, &number});
  const CUresult result = may_block(real, args);
  if (!error) error = start(tools.mark_end, 1, 1, 0, stream, (void *[]){&tools.page_on_gpu, &number});
  tools.page->queued = number;
  for (int polls = 0; !error && tools.page->finished != number && polls < MAX_POLLS; polls++) usleep(POLL_US);
  __sync_synchronize();
  if (!error && !result && tools.page->finished == number)
    tell(TIME, kernel->id, &(struct launch_time){tools.page->ns, tools.page->bytes}, sizeof(struct launch_time));
  else
    // It may be waiting for its host, or for the SMs that the co-runner has.
    kernel->orders.timing = UNTIMED;
  DRIVER_CALL(cuStreamSynchronize, tools.stream);
  return result;
}

CUresult launch_between_marks(struct launch launch) {
  const struct orders *orders = &launch.kernel->orders;
  if (launch.number - orders->first_launch >= orders->launches) return may_block(launch.real, launch.args);
  // Another context's launch must not wait for the lock: the kernel that is timed may be waiting for it.
  const Word context = current_context();
  Word timed = 0;
  if (!context || (!atomic_compare_exchange_strong(&timed_context, &timed, context) && timed != context)) return may_block(launch.real, launch.args);
  int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  CUresult result = CUDA_SUCCESS;
  pthread_mutex_lock(&lock);
  exchange_capture_mode(&mode);
  const bool is_timed = can_time(launch.kernel);
  if (is_timed) result = time_launch(launch.kernel, launch.stream, launch.real, launch.args);
  exchange_capture_mode(&mode);
  pthread_mutex_unlock(&lock);
  return is_timed ? result : may_block(launch.real, launch.args);
}

void forget_timing_tools(Word context) {
  if (context != timed_context) return;
  tools.is_set_up = false;
  timed_context = 0;
}
