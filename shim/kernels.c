// Gives each rewritten kernel its ring of plans and its mailbox. src/abi describes that memory.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "capturing.h"

// The supervisor numbers kernels in the order in which it hears of them.
static pthread_mutex_t numbering = PTHREAD_MUTEX_INITIALIZER;
static uint32_t next_id;

IN_FORKED_CHILD {
  pthread_mutex_init(&numbering, NULL);
  next_id = 0;
}

// What reading the tables of a kernel and of the functions that it calls needs.
struct walk {
  struct loaded_module *module;
  Word stream;
  FILE *out;
  Word *seen;
  size_t seen_count;
  struct table_head entry;
};

static CUresult read_rest(struct walk *walk, struct table_head **head, size_t *bytes) {
  struct table_rest rest;
  memcpy(&rest, *head + 1, sizeof rest);
  *bytes = sizeof **head + rest.bytes;
  *head = or_die(realloc(*head, *bytes + 1));
  memset(*head + 1, 0, rest.bytes + 1);
  CUresult error = DRIVER_CALL(cuMemcpyDtoHAsync_v2, (Word)(*head + 1), rest.address, rest.bytes, walk->stream);
  return error ? error : DRIVER_CALL(cuStreamSynchronize, walk->stream);
}

static CUresult read_table(struct walk *walk, const char *function) {
  const uint32_t next_base = FIRST_FUNC_BASE + walk->module->numbered_sites;
  char *symbol = NULL;
  Word address = 0;
  size_t bytes = 0;
  if (asprintf(&symbol, TABLE_PREFIX "%s", function) < 0) return CUDA_ERROR_OUT_OF_MEMORY;
  CUresult error = DRIVER_CALL(cuModuleGetGlobal_v2, (Word)&address, (Word)&bytes, walk->module->handle, (Word)symbol);
  free(symbol);
  if (error || bytes < sizeof(struct table_head)) return error == CUDA_ERROR_NOT_FOUND ? CUDA_SUCCESS : error;
  for (size_t n = 0; n < walk->seen_count; n++)
    if (walk->seen[n] == address) return CUDA_SUCCESS;
  walk->seen = or_die(realloc(walk->seen, (walk->seen_count + 1) * sizeof address));
  walk->seen[walk->seen_count++] = address;

  struct table_head *head = or_die(calloc(1, bytes + 1));
  error = DRIVER_CALL(cuMemcpyDtoHAsync_v2, (Word)head, address, bytes, walk->stream);
  if (!error) error = DRIVER_CALL(cuStreamSynchronize, walk->stream);
  if (!error && head->version == TABLE_VERSION && bytes == sizeof *head + sizeof(struct table_rest)) error = read_rest(walk, &head, &bytes);
  bool is_known = !error && head->version == TABLE_VERSION && head->calls_bytes <= bytes - sizeof *head;
  if (walk->seen_count == 1) {
    if (is_known) walk->entry = *head;
  } else if (is_known && head->site_base == UNNUMBERED && head->sites < UNNUMBERED - next_base) {
    head->site_base = next_base;
    walk->module->numbered_sites += head->sites;
    error = DRIVER_CALL(cuMemcpyHtoDAsync_v2, address, (Word)head, offsetof(struct table_head, slots), walk->stream);
  }
  fwrite(&(uint32_t){(uint32_t)bytes}, sizeof(uint32_t), 1, walk->out);
  fwrite(head, bytes, 1, walk->out);
  const char *calls = (const char *)(head + 1);
  for (const char *callee = calls; is_known && !error && callee < calls + head->calls_bytes; callee += strlen(callee) + 1)
    error = read_table(walk, callee);
  free(head);
  return error;
}

// Each slot starts with two addresses, which only this process knows.
static CUresult upload(const struct kernel *kernel, uint32_t first, char *slots, uint32_t bytes, Word stream) {
  const struct slot_addresses addresses = {kernel->memory.address, kernel->mailbox_on_gpu};
  for (uint32_t at = 0; at < bytes; at += kernel->orders.slot_bytes) memcpy(slots + at, &addresses, sizeof addresses);
  return DRIVER_CALL(cuMemcpyHtoDAsync_v2, kernel->slots + (Word)first * kernel->orders.slot_bytes, (Word)slots, bytes, stream);
}

// Its device memory is the state, the tracks of a trace, and the slots.
static CUresult arm(struct kernel *kernel, struct walk *walk, char *slots, uint32_t bytes) {
  const struct orders *orders = &kernel->orders;
  const Word zeroed = orders->is_closed ? CLOSED_STATE_BYTES : (Word)STATE_BYTES + orders->trace_bytes;
  CUresult error = map_to_gpu(kernel->mailbox, kernel->mailbox_bytes, &kernel->mailbox_on_gpu);
  if (!error) error = take_device_memory(kernel->context, zeroed + bytes, &kernel->memory);
  if (error) return error;
  struct table_head *head = &walk->entry;
  head->first_launch = orders->first_launch, head->launches = orders->launches, head->slot_bytes = orders->slot_bytes;
  kernel->slots = head->slots = kernel->memory.address + zeroed;
  kernel->planned = PLANS;
  error = DRIVER_CALL(cuMemsetD8Async, kernel->memory.address, 0, zeroed, walk->stream);
  if (!error) error = upload(kernel, 0, slots, bytes, walk->stream);
  if (!error && !orders->is_closed) error = DRIVER_CALL(cuMemcpyHtoDAsync_v2, walk->seen[0], (Word)head, sizeof *head, walk->stream);
  return error ? error : DRIVER_CALL(cuStreamSynchronize, walk->stream);
}

static void take_orders(struct kernel *kernel, struct walk *walk, const char *message, size_t bytes) {
  uint32_t answer_bytes = 0;
  pthread_mutex_lock(&numbering);
  kernel->id = next_id++;
  char *answer = ask(KERNEL, kernel->id, message, (uint32_t)bytes, &answer_bytes);
  pthread_mutex_unlock(&numbering);
  const uint32_t slot_bytes = answer_bytes - sizeof kernel->orders;
  memcpy(&kernel->orders, answer, sizeof kernel->orders);
  const bool is_closed = kernel->orders.is_closed;
  if (is_closed) give_whole_mailbox(kernel);
  const CUresult error = slot_bytes && (walk->seen || is_closed) ? arm(kernel, walk, answer + sizeof kernel->orders, slot_bytes) : CUDA_SUCCESS;
  if (error) {
    kernel->slots = 0;
    tell(UNARMED, kernel->id, &error, sizeof error);
  } else if (is_closed) {
    add_closed_kernel(kernel, walk->module->handle);
  }
  free(answer);
}

struct kernel *introduce(struct loaded_module *module, const char *name, struct shape shape, CUresult error) {
  struct introduction_head introduction = {.shape = shape};
  struct walk walk = {.module = module};
  char *message = NULL;
  size_t bytes = 0;
  int device = 0;
  DRIVER_CALL(cuCtxGetDevice, (Word)&device);
  // Under MIG the first version gives the whole GPU's UUID, and not the slice's.
  DRIVER_CALL(cuDeviceGetUuid_v2, (Word)introduction.uuid, (Word)device);
  walk.out = or_die(open_memstream(&message, &bytes));
  fwrite(&introduction, sizeof introduction, 1, walk.out);
  fwrite(name, strlen(name) + 1, 1, walk.out);
  if (!error) error = DRIVER_CALL(cuStreamCreate, (Word)&walk.stream, CU_STREAM_NON_BLOCKING);
  if (!error) error = read_table(&walk, name);
  fclose(walk.out);
  ((struct introduction_head *)message)->error = (uint32_t)error;

  const bool is_rewritten = !error && walk.entry.version;
  struct kernel *kernel = find_kernel(module, name, is_rewritten, walk.entry.slots);
  if (!kernel) {
    kernel = new_kernel(name, current_context(), is_rewritten);
    take_orders(kernel, &walk, message, bytes);
    if (is_capturing_launches()) kernel->introduction = message, kernel->introduction_bytes = bytes, message = NULL;
    start_mail(kernel);
    add_kernel(module, kernel);
    follow_trace(kernel);
  }
  if (walk.stream) DRIVER_CALL(cuStreamDestroy_v2, walk.stream);
  free(walk.seen);
  free(message);
  return kernel;
}

static bool runs_low(const struct kernel *kernel) {
  return kernel->slots && kernel->mailbox->started + PLANS >= kernel->planned + BANK + BANK / 4;
}

bool claim_refill(struct kernel *kernel) {
  if (!runs_low(kernel) || pthread_mutex_trylock(&kernel->memory_lock)) return false;
  if (runs_low(kernel)) return true;
  pthread_mutex_unlock(&kernel->memory_lock);
  return false;
}

// Replaces the plans that launches have left behind. Nothing waits for the copy: it is early by
// hundreds of launches, and a launch that it misses repeats an old plan.
void refill(struct kernel *kernel) {
  const uint32_t started = kernel->mailbox->started;
  uint32_t first = started < kernel->planned ? kernel->planned : (started / BANK + 1) * BANK, bytes = 0;
  char *slots = ask(REFILL, kernel->id, &first, sizeof first, &bytes);
  Word stream = 0;
  const struct visit visit = begin_visit(current_context());
  if (!DRIVER_CALL(cuStreamCreate, (Word)&stream, CU_STREAM_NON_BLOCKING)) {
    upload(kernel, first % PLANS, slots, bytes, stream);
    DRIVER_CALL(cuStreamDestroy_v2, stream);
  }
  end_visit(visit);
  free(slots);
  kernel->planned = first + BANK;
  pthread_mutex_unlock(&kernel->memory_lock);
}

void disarm(struct kernel *kernel) {
  if (kernel->orders.is_closed) remove_closed_kernel(kernel);
  pthread_mutex_lock(&kernel->memory_lock);
  kernel->can_fetch = false;
  keep_device_memory(kernel->context, kernel->memory);
  kernel->slots = 0;
  pthread_mutex_unlock(&kernel->memory_lock);
}
