// Fetches what traced kernels have recorded. A thread of its own does it, since the program's
// threads may all be waiting for a kernel that hangs.
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "kernel.h"

enum { PERIOD_US = 100000 };

// Held while the driver is used here, so that no context ends meanwhile.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic bool any_traced;

static uint64_t hash_of(const uint64_t *words, size_t count) {
  uint64_t hash = 0;
  for (size_t n = 0; n < count; n++) hash = (hash ^ words[n]) * 0x100000001b3 + (hash >> 47);
  return hash;
}

static void fetch(struct kernel *kernel, bool is_last_chance) {
  const struct orders *orders = &kernel->orders;
  const uint32_t started = kernel->mailbox->started;
  if (!kernel->can_fetch || started <= orders->first_launch) return;
  // Each launch that records overwrites the one before it.
  const uint32_t recorded = started - orders->first_launch > orders->launches ? orders->launches + 1 : started - orders->first_launch;
  const bool is_steady = recorded == kernel->recorded;
  if (!is_steady) kernel->recorded = recorded, kernel->is_fetched = false;
  if (kernel->is_fetched || !(is_steady || is_last_chance)) return;

  uint64_t *copy = or_die(malloc(orders->trace_bytes));
  Word stream = 0, popped = 0;
  CUresult error = DRIVER_CALL(cuCtxPushCurrent_v2, kernel->context);
  const bool is_pushed = !error;
  if (!error) error = DRIVER_CALL(cuStreamCreate, (Word)&stream, CU_STREAM_NON_BLOCKING);
  if (!error) error = DRIVER_CALL(cuMemcpyDtoHAsync_v2, (Word)copy, kernel->state + settings.state_bytes, orders->trace_bytes, stream);
  if (!error) error = DRIVER_CALL(cuStreamSynchronize, stream);
  if (stream) DRIVER_CALL(cuStreamDestroy_v2, stream);
  if (is_pushed) DRIVER_CALL(cuCtxPopCurrent_v2, (Word)&popped);
  const uint64_t hash = error ? kernel->trace_hash : hash_of(copy, orders->trace_bytes / sizeof *copy);
  // A warp can wait long and then go on, so only a launch that others have followed is surely over.
  kernel->is_fetched = error || (hash == kernel->trace_hash && recorded > orders->launches);
  if (hash != kernel->trace_hash) tell(TRACE, kernel->id, copy, orders->trace_bytes);
  kernel->trace_hash = hash;
  free(copy);
}

static void fetch_all(bool is_last_chance) {
  int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  pthread_mutex_lock(&lock);
  for (struct kernel *kernel = newest; kernel; kernel = kernel->older) {
    if (!kernel->can_fetch) continue;
    exchange_capture_mode(&mode);
    fetch(kernel, is_last_chance);
    exchange_capture_mode(&mode);
    if (is_last_chance) kernel->can_fetch = false;
  }
  pthread_mutex_unlock(&lock);
}

void fetch_last_traces(void) {
  if (any_traced && is_connected()) fetch_all(true);
}

static void *keep_fetching(void *unused) {
  while (true) {
    usleep(PERIOD_US);
    fetch_all(false);
  }
  return unused;
}

void follow_trace(struct kernel *kernel) {
  if (!kernel->slots || !kernel->orders.trace_bytes) return;
  kernel->can_fetch = true;
  if (any_traced) return;
  any_traced = true;
  // The runtime has registered its own clean-up by now, so this comes before it.
  atexit(fetch_last_traces);
  start_thread(keep_fetching);
}
