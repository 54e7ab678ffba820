// The shim: a libcuda.so.1 in front of the driver. It can report a lower SM count, as an MPS limit would, and under
// `stressd exec` it sees a program's launches.
//
// It depends on the real driver under the name DRIVER, so every function that it lacks is the
// driver's own. Both have the soname libcuda.so.1, and the loader gives that name to the one that
// it loaded first, which is this one.
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "shim.h"

enum { CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM = 2, CU_STREAM_PER_THREAD = 2 };

#define PER_STREAM(X, symbol, hook) X(symbol, hook) X(symbol##_ptsz, hook)
#define PER_THREAD(X, symbol, hook) X(symbol, hook) X(symbol##_ptds, hook)

// Each is exported, and `cuGetProcAddress` gives every version of it the same hook.
#define HOOKS(X)                                                  \
  X(cuGetProcAddress, find_function)                              \
  X(cuGetProcAddress_v2, find_function)                           \
  X(cuInit, start_driver)                                         \
  X(cuDeviceGetAttribute, claim_sms)                              \
  PER_STREAM(X, cuLaunchKernel, launch)                           \
  PER_STREAM(X, cuLaunchCooperativeKernel, launch_cooperatively)  \
  PER_STREAM(X, cuLaunchKernelEx, launch_with_config)             \
  PER_STREAM(X, cuGraphLaunch, launch_graph)                      \
  X(cuGraphInstantiate_v2, instantiate_graph)                     \
  X(cuGraphInstantiateWithFlags, instantiate_graph)               \
  PER_STREAM(X, cuGraphInstantiateWithParams, instantiate_graph)  \
  X(cuGraphExecUpdate_v2, update_graph)                           \
  X(cuGraphExecDestroy, destroy_graph)                            \
  X(cuGraphExecKernelNodeSetParams_v2, update_node)               \
  X(cuGraphExecNodeSetParams, update_node)                        \
  X(cuGraphDestroyNode, destroy_node)                             \
  X(cuGraphDestroy, destroy_source)                               \
  X(cuCtxSynchronize, synchronize)                                \
  X(cuCtxSynchronize_v2, synchronize)                             \
  PER_STREAM(X, cuStreamSynchronize, synchronize)                 \
  PER_THREAD(X, cuMemcpyDtoH_v2, synchronize)                     \
  X(cuEventSynchronize, may_block)                                \
  PER_THREAD(X, cuMemcpy, may_block)                              \
  PER_THREAD(X, cuMemcpyHtoD_v2, may_block)                       \
  PER_THREAD(X, cuMemcpy2D_v2, may_block)                         \
  PER_THREAD(X, cuMemcpy2DUnaligned_v2, may_block)                \
  PER_THREAD(X, cuMemcpy3D_v2, may_block)                         \
  PER_STREAM(X, cuMemcpyAsync, may_block)                         \
  PER_STREAM(X, cuMemcpyDtoHAsync_v2, may_block)                  \
  PER_STREAM(X, cuMemcpyHtoDAsync_v2, may_block)                  \
  PER_STREAM(X, cuMemcpyDtoDAsync_v2, may_block)                  \
  PER_STREAM(X, cuMemsetD8Async, may_block)                       \
  PER_THREAD(X, cuMemsetD8_v2, may_block)                         \
  X(cuMemFree_v2, may_block)                                      \
  X(cuMemFreeHost, may_block)                                     \
  PER_STREAM(X, cuStreamQuery, query)                             \
  X(cuEventQuery, query)                                          \
  X(cuModuleLoad, load_file)                                      \
  X(cuModuleLoadData, load_data)                                  \
  X(cuModuleLoadFatBinary, load_data)                             \
  X(cuModuleLoadDataEx, load_data_with_options)                   \
  X(cuLibraryLoadData, load_library)                              \
  X(cuLibraryLoadFromFile, load_library_file)                     \
  X(cuLinkAddData_v2, link_data)                                  \
  X(cuLinkAddFile_v2, link_file)                                  \
  X(cuLibraryGetModule, get_library_module)                       \
  X(cuKernelGetFunction, get_kernel_function)                     \
  X(cuModuleUnload, unload_module)                                \
  X(cuLibraryUnload, unload_library)                              \
  X(cuCtxDestroy, destroy_context)                                \
  X(cuCtxDestroy_v2, destroy_context)                             \
  X(cuGreenCtxDestroy, destroy_green_context)                     \
  X(cuDevicePrimaryCtxRelease, release_primary_context)           \
  X(cuDevicePrimaryCtxRelease_v2, release_primary_context)        \
  X(cuDevicePrimaryCtxReset, reset_primary_context)               \
  X(cuDevicePrimaryCtxReset_v2, reset_primary_context)

static Hook find_function, claim_sms;
static void *driver;
static long claimed_sms;

__attribute__((constructor)) static void start(void) {
  const char *claim = getenv("STRESSD_CLAIMED_SMS");
  claimed_sms = claim ? strtol(claim, NULL, 10) : 0;
  driver = dlopen(DRIVER, RTLD_LAZY | RTLD_NOLOAD);
}

CUresult forward(Call *real, const Word *a) {
  return real ? real(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]) : CUDA_ERROR_NOT_FOUND;
}

Call *in_driver(const char *symbol) { return driver ? (Call *)dlsym(driver, symbol) : NULL; }

// In the hooked call, the null stream is the thread's own and not the legacy stream.
static _Thread_local bool has_own_stream;

Word named_stream(Word stream) { return !stream && has_own_stream ? CU_STREAM_PER_THREAD : stream; }

static bool is_wanted(Hook *hook) { return hook == find_function || hook == claim_sms || is_supervised(); }

static CUresult enter(Hook *hook, Call *real, bool is_per_thread, Word *args) {
  // The driver may reach one of its own functions through this library.
  static _Thread_local bool inside;
  if (inside || !is_wanted(hook)) return forward(real, args);
  inside = true;
  has_own_stream = is_per_thread;
  CUresult result = hook(real, args);
  inside = false;
  return result;
}

#define PARAMETERS Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, Word k
#define ARGUMENTS ((Word[]){a, b, c, d, e, f, g, h, i, j, k})

static bool is_ptsz(const char *symbol) { return strstr(symbol, "_ptsz"); }

#define EXPORT(symbol, hook)                                           \
  __attribute__((visibility("default"))) CUresult symbol(PARAMETERS) { \
    static Call *_Atomic real;                                         \
    if (!real) real = in_driver(#symbol);                              \
    return enter(hook, real, is_ptsz(#symbol), ARGUMENTS);             \
  }
HOOKS(EXPORT)

// `cuGetProcAddress` has versions of a function that it does not export, and may get more. So each
// address that it returns gets a route: a function of its own, which leads to just that address.
#define TEN(X, tens) X(tens##0) X(tens##1) X(tens##2) X(tens##3) X(tens##4) X(tens##5) X(tens##6) X(tens##7) X(tens##8) X(tens##9)
#define ROUTES(X)                                                                 \
  TEN(X, 1) TEN(X, 2) TEN(X, 3) TEN(X, 4) TEN(X, 5) TEN(X, 6) TEN(X, 7) TEN(X, 8) \
  TEN(X, 9) TEN(X, 10) TEN(X, 11) TEN(X, 12) TEN(X, 13) TEN(X, 14) TEN(X, 15)
enum { FIRST_ROUTE = 10, ROUTE_COUNT = 150 };

static struct route {
  Hook *hook;
  Call *real;
  bool is_per_thread;
} routes[ROUTE_COUNT];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

IN_FORKED_CHILD { pthread_mutex_init(&lock, NULL); }

static CUresult follow(const struct route *route, Word *args) { return enter(route->hook, route->real, route->is_per_thread, args); }

#define ROUTE(n) \
  static CUresult route_##n(PARAMETERS) { return follow(&routes[n - FIRST_ROUTE], ARGUMENTS); }
ROUTES(ROUTE)

static Call *route_to(Hook *hook, Call *real, bool is_per_thread) {
#define ROUTE_NAME(n) route_##n,
  static Call *const entries[ROUTE_COUNT] = {ROUTES(ROUTE_NAME)};
  pthread_mutex_lock(&lock);
  int n = 0;
  while (n < ROUTE_COUNT && routes[n].real && routes[n].real != real) n++;
  if (n < ROUTE_COUNT && !routes[n].real) routes[n] = (struct route){hook, real, is_per_thread};
  pthread_mutex_unlock(&lock);
  return n < ROUTE_COUNT ? entries[n] : real;
}

static Hook *hook_for(const char *symbol) {
#define ROW(symbol, hook) {#symbol, hook},
  static const struct {
    const char *symbol;
    Hook *hook;
  } hooks[] = {HOOKS(ROW)};
  size_t stem = strcspn(symbol, "_");
  for (size_t n = 0; n < sizeof hooks / sizeof *hooks; n++)
    if (strcspn(hooks[n].symbol, "_") == stem && strncmp(hooks[n].symbol, symbol, stem) == 0) return hooks[n].hook;
  return NULL;
}

// The runtime finds every function through cuGetProcAddress, that one included.
static CUresult find_function(Call *real, Word *args) {
  subscribe_if_asked();
  CUresult result = forward(real, args);
  Call **function = (Call **)args[1];
  Hook *hook = result == CUDA_SUCCESS && *function ? hook_for((const char *)args[0]) : NULL;
  if (hook && is_wanted(hook)) *function = route_to(hook, *function, args[3] & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM);
  return result;
}

static CUresult claim_sms(Call *real, Word *args) {
  CUresult result = forward(real, args);
  int *value = (int *)args[0];
  // Never more than there are: a kernel that waits for all of its CTAs would hang.
  if (result == CUDA_SUCCESS && (int)args[1] == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT && claimed_sms > 0 &&
      claimed_sms < *value)
    *value = (int)claimed_sms;
  return result;
}
