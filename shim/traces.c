// Fetches what traced kernels have recorded. A thread of its own does it, since the program's
// threads may all be waiting for a kernel that hangs.
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "kernel.h"

enum { PERIOD_US = 100000 };

// Its kernels are held for good, so that it can be read with no lock. The supervisor traces only so many.
static struct kernel *_Atomic traced;

IN_FORKED_CHILD { traced = NULL; }

static uint64_t hash_of(const uint64_t *words, size_t count) {
  uint64_t hash = 0;
  for (size_t n = 0; n < count; n++) hash = (hash ^ words[n]) * 0x100000001b3 + (hash >> 47);
  return hash;
}

static void fetch(struct kernel *kernel, bool is_last_chance) {
  const struct orders *orders = &kernel->orders;
  const uint32_t started = kernel->mailbox->started;
  if (!kernel->can_fetch || !kernel->slots || started <= orders->first_launch) return;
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
  if (!error) error = DRIVER_CALL(cuMemcpyDtoHAsync_v2, (Word)copy, kernel->memory.address + STATE_BYTES, orders->trace_bytes, stream);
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

// With the lock held, neither its module nor its context ends meanwhile.
static void fetch_safely(struct kernel *kernel, bool is_last_chance) {
  if (!kernel->can_fetch) return;
  int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  pthread_mutex_lock(&kernel->memory_lock);
  exchange_capture_mode(&mode);
  fetch(kernel, is_last_chance);
  exchange_capture_mode(&mode);
  if (is_last_chance) kernel->can_fetch = false;
  pthread_mutex_unlock(&kernel->memory_lock);
}

void pause_trace(struct kernel *kernel) { fetch_safely(kernel, true); }

void pause_traces(Word context) {
  for (struct kernel *kernel = traced; kernel; kernel = kernel->next_traced)
    if (kernel->context == context) pause_trace(kernel);
}

void resume_traces(Word context) {
  for (struct kernel *kernel = traced; kernel; kernel = kernel->next_traced)
    if (kernel->context == context) follow_trace(kernel);
}

static void fetch_last_traces(void) {
  for (struct kernel *kernel = is_connected() ? traced : NULL; kernel; kernel = kernel->next_traced) pause_trace(kernel);
}

static void *keep_fetching(void *unused) {
  while (true) {
    usleep(PERIOD_US);
    for (struct kernel *kernel = traced; kernel; kernel = kernel->next_traced) fetch_safely(kernel, false);
  }
  return unused;
}

void follow_trace(struct kernel *kernel) {
  if (!kernel->slots || !kernel->orders.trace_bytes) return;
  kernel->can_fetch = true;
  if (kernel->is_traced) return;
  kernel->is_traced = true;
  hold_kernel(kernel);
  kernel->next_traced = traced;
  while (!atomic_compare_exchange_weak(&traced, &kernel->next_traced, kernel)) continue;
  if (kernel->next_traced) return;
  // The runtime has registered its own clean-up by now, so this comes before it.
  atexit(fetch_last_traces);
  start_thread(keep_fetching);
}
