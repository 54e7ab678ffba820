// The hooks of `stressd exec`. They queue nothing on the program's streams, so they add no ordering
// between its launches. They prepare each kernel, and note when the host waits for the GPU.
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "kernel.h"

enum { CU_GRAPH_NODE_TYPE_KERNEL = 0, CU_GRAPH_NODE_TYPE_GRAPH = 4 };

// A host that was told "not ready" this recently is polling for the GPU.
static const uint64_t POLLING_NS = 1000000000;

static const uint64_t LATE_FAULT_NS = 100000000, DUMP_NS = 120000000000;
enum { POLL_US = 2000 };

static atomic_uint launches, launches_at_sync, calls_returned, blocked_threads;
static _Atomic uint64_t polling_until;

static uint64_t now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

struct activity activity(void) {
  uint32_t synced = launches_at_sync, launched = launches;
  return (struct activity){launched, calls_returned, launched - synced, blocked_threads > 0 || now_ns() < polling_until};
}

// The errors that a device exception leaves the context with, from ILLEGAL_ADDRESS on.
static bool is_fault(CUresult result) {
  return result == 700 || result == 702 || result == 710 || (result >= 714 && result <= 719) || result == 721;
}

static CUresult checked(CUresult result) {
  const char *name = "device exception";
  if (is_fault(result)) {
    DRIVER_CALL(cuGetErrorName, (Word)result, (Word)&name);
    report_fault(name ? name : "device exception");
  }
  return result;
}

CUresult may_block(Call *real, Word *args) {
  blocked_threads++;
  CUresult result = forward(real, args);
  blocked_threads--;
  calls_returned++;
  return checked(result);
}

CUresult synchronize(Call *real, Word *args) {
  uint32_t launched = launches;
  CUresult result = may_block(real, args);
  launches_at_sync = launched;
  return result;
}

CUresult query(Call *real, Word *args) {
  CUresult result = forward(real, args);
  if (result == CUDA_ERROR_NOT_READY) polling_until = now_ns() + POLLING_NS;
  return checked(result);
}

static bool has_debugger(void) { return dlopen("libcudadebugger.so.1", RTLD_LAZY | RTLD_NOLOAD); }

// A debugger that was there before the first launch is no sign of a fault.
static atomic_bool had_debugger;

// With coredumps on, a sync can return success after a kernel's last store has faulted. The driver
// hears of it a little later, and then loads its debugger to write the dump. If the context has gone
// by then, the fault is lost or the driver crashes.
static void await_late_fault(void) {
  static atomic_uint launches_awaited;
  const char *dumps = getenv("CUDA_ENABLE_COREDUMP_ON_EXCEPTION");
  const uint32_t launched = launches;
  if (!is_connected() || had_debugger || !dumps || *dumps != '1' || atomic_exchange(&launches_awaited, launched) == launched) return;
  bool debugger = false;
  for (const uint64_t end = now_ns() + LATE_FAULT_NS; !debugger && now_ns() < end; usleep(POLL_US))
    debugger = has_debugger();
  for (const uint64_t end = now_ns() + DUMP_NS; debugger && now_ns() < end; usleep(POLL_US))
    if (is_fault(checked(DRIVER_CALL(cuStreamQuery, 0)))) return;
}

void watch_for_late_faults(void) {
  had_debugger = has_debugger();
  // The runtime has registered its own clean-up by now, so this comes before it.
  atexit(await_late_fault);
}

CUresult end_context(Call *real, Word *args) {
  await_late_fault();
  return unload(real, args);
}

// The handle of a kernel may be given to another afterwards.
CUresult unload(Call *real, Word *args) {
  fetch_last_traces();
  CUresult result = may_block(real, args);
  forget_handles();
  forget_timing_tools();
  return result;
}

static CUresult launch_after_gap(struct kernel *kernel, Word stream, Call *real, Word *args) {
  uint64_t number = ++launches;
  CUresult result;
  if (launch_timed(kernel, stream, real, args, &result)) return result;
  if (settings.gap_us) {
    // It spins, since a sleep would not come in under 50 microseconds.
    uint64_t end = now_ns() + (number * 0x9e3779b97f4a7c15 >> 32) % (settings.gap_us * 1000ull);
    while (now_ns() < end) {
    }
  }
  return may_block(real, args);
}

// Loading a kernel can wait for the GPU, in here as in the launch itself.
static struct kernel *prepare(Word function, struct shape shape, bool is_launch) {
  blocked_threads++;
  struct kernel *kernel = prepare_kernel(function, shape, is_launch);
  blocked_threads--;
  return kernel;
}

CUresult launch(Call *real, Word *args) {
  struct shape shape;
  for (int side = 0; side < 3; side++) shape.grid[side] = (uint32_t)args[1 + side], shape.block[side] = (uint32_t)args[4 + side];
  return launch_after_gap(prepare(args[0], shape, true), args[8], real, args);
}

CUresult launch_with_config(Call *real, Word *args) {
  // The start of a CUlaunchConfig.
  const struct config {
    struct shape shape;
    uint32_t shared_bytes;
    Word stream;
  } *config = (const struct config *)args[0];
  return config ? launch_after_gap(prepare(args[1], config->shape, true), config->stream, real, args) : forward(real, args);
}

CUresult launch_graph(Call *real, Word *args) {
  connect_once();
  refill_all_kernels();
  return launch_after_gap(NULL, 0, real, args);
}

static void prepare_graph(Word graph) {
  size_t count = 0;
  if (DRIVER_CALL(cuGraphGetNodes, graph, 0, (Word)&count) || count == 0) return;
  Word *nodes = or_die(calloc(count, sizeof *nodes));
  if (DRIVER_CALL(cuGraphGetNodes, graph, (Word)nodes, (Word)&count)) count = 0;
  for (size_t n = 0; n < count; n++) {
    int type = -1;
    Word child = 0;
    // CUDA_KERNEL_NODE_PARAMS_v2
    struct {
      Word function;
      struct shape shape;
      Word shared_bytes, parameters, extra, kernel, context;
    } node = {0};
    DRIVER_CALL(cuGraphNodeGetType, nodes[n], (Word)&type);
    if (type == CU_GRAPH_NODE_TYPE_KERNEL && !DRIVER_CALL(cuGraphKernelNodeGetParams_v2, nodes[n], (Word)&node))
      prepare(node.function ? node.function : node.kernel, node.shape, false);
    if (type == CU_GRAPH_NODE_TYPE_GRAPH && !DRIVER_CALL(cuGraphChildGraphNodeGetGraph, nodes[n], (Word)&child))
      prepare_graph(child);
  }
  free(nodes);
}

CUresult instantiate_graph(Call *real, Word *args) {
  prepare_graph(args[1]);
  return may_block(real, args);
}
