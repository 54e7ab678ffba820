// Gives each rewritten kernel its ring of plans and its mailbox. src/ptx/abi.rs and src/ptx/table.rs
// describe that memory.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "kernel.h"

enum { PORTABLE_AND_MAPPED = 3 };
enum { TABLE_VERSION = 1, FIRST_FUNC_BASE = 0x8000, UNNUMBERED = 0xc000 };
// A mailbox is sent in pieces of this size, as they change.
enum { PIECE = 256, BUCKETS = 1024 };

// The start of a function's table. The names of the functions that it calls come next.
struct head {
  uint32_t version, site_base;
  uint64_t slots;
  uint32_t first_launch, launches, slot_bytes, started, sites, calls_bytes;
};

static struct handle {
  struct handle *next;
  Word function, context;
  struct kernel *kernel;
} *handles[BUCKETS];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
struct kernel *_Atomic newest;

// What the supervisor is told of a new kernel. Its name follows, and then each table after its size.
struct introduction {
  char uuid[16];
  struct shape shape;
  CUresult error;
};

// What reading the tables of a kernel and of the functions that it calls needs.
struct walk {
  Word module, stream;
  FILE *out;
  Word *seen;
  size_t seen_count;
  struct head entry;
};

// What follows the head of a table that translation units share.
struct rest {
  uint64_t address, bytes;
};

static CUresult read_rest(struct walk *walk, struct head **head, size_t *bytes) {
  struct rest rest;
  memcpy(&rest, *head + 1, sizeof rest);
  *bytes = sizeof **head + rest.bytes;
  *head = or_die(realloc(*head, *bytes + 1));
  memset(*head + 1, 0, rest.bytes + 1);
  CUresult error = DRIVER_CALL(cuMemcpyDtoHAsync_v2, (Word)(*head + 1), rest.address, rest.bytes, walk->stream);
  return error ? error : DRIVER_CALL(cuStreamSynchronize, walk->stream);
}

static CUresult read_table(struct walk *walk, const char *function) {
  static uint32_t next_base = FIRST_FUNC_BASE;
  char *symbol = NULL;
  Word address = 0;
  size_t bytes = 0;
  if (asprintf(&symbol, "__stressd_sites_%s", function) < 0) return CUDA_ERROR_OUT_OF_MEMORY;
  CUresult error = DRIVER_CALL(cuModuleGetGlobal_v2, (Word)&address, (Word)&bytes, walk->module, (Word)symbol);
  free(symbol);
  if (error || bytes < sizeof(struct head)) return error == CUDA_ERROR_NOT_FOUND ? CUDA_SUCCESS : error;
  for (size_t n = 0; n < walk->seen_count; n++)
    if (walk->seen[n] == address) return CUDA_SUCCESS;
  walk->seen = or_die(realloc(walk->seen, (walk->seen_count + 1) * sizeof address));
  walk->seen[walk->seen_count++] = address;

  struct head *head = or_die(calloc(1, bytes + 1));
  error = DRIVER_CALL(cuMemcpyDtoHAsync_v2, (Word)head, address, bytes, walk->stream);
  if (!error) error = DRIVER_CALL(cuStreamSynchronize, walk->stream);
  if (!error && head->version == TABLE_VERSION && bytes == sizeof *head + sizeof(struct rest)) error = read_rest(walk, &head, &bytes);
  bool is_known = !error && head->version == TABLE_VERSION && head->calls_bytes <= bytes - sizeof *head;
  if (walk->seen_count == 1) {
    if (is_known) walk->entry = *head;
  } else if (is_known && head->site_base == UNNUMBERED && head->sites < UNNUMBERED - next_base) {
    head->site_base = next_base;
    next_base += head->sites;
    error = DRIVER_CALL(cuMemcpyHtoDAsync_v2, address, (Word)head, offsetof(struct head, slots), walk->stream);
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
  const Word addresses[] = {kernel->state, kernel->mailbox_on_gpu};
  for (uint32_t at = 0; at < bytes; at += kernel->orders.slot_bytes) memcpy(slots + at, addresses, sizeof addresses);
  return DRIVER_CALL(cuMemcpyHtoDAsync_v2, kernel->slots + (Word)first * kernel->orders.slot_bytes, (Word)slots, bytes, stream);
}

void *zeroed_pages(size_t bytes) {
  void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return or_die(pages == MAP_FAILED ? NULL : pages);
}

CUresult map_to_gpu(volatile void *pages, size_t bytes, Word *address) {
  CUresult error = DRIVER_CALL(cuMemHostRegister_v2, (Word)pages, bytes, PORTABLE_AND_MAPPED);
  return error ? error : DRIVER_CALL(cuMemHostGetDevicePointer_v2, (Word)address, (Word)pages, 0);
}

// Its device memory is the state, the tracks of a trace, and the slots.
static CUresult arm(struct kernel *kernel, struct walk *walk, char *slots, uint32_t bytes) {
  const struct orders *orders = &kernel->orders;
  const Word zeroed = (Word)settings.state_bytes + orders->trace_bytes;
  CUresult error = map_to_gpu(kernel->mailbox, kernel->mailbox_bytes, &kernel->mailbox_on_gpu);
  if (!error) error = DRIVER_CALL(cuMemAlloc_v2, (Word)&kernel->state, zeroed + bytes);
  if (error) return error;
  struct head *head = &walk->entry;
  head->first_launch = orders->first_launch, head->launches = orders->launches, head->slot_bytes = orders->slot_bytes;
  kernel->slots = head->slots = kernel->state + zeroed;
  kernel->planned = settings.slots;
  error = DRIVER_CALL(cuMemsetD8Async, kernel->state, 0, zeroed, walk->stream);
  if (!error) error = upload(kernel, 0, slots, bytes, walk->stream);
  if (!error) error = DRIVER_CALL(cuMemcpyHtoDAsync_v2, walk->seen[0], (Word)head, sizeof *head, walk->stream);
  return error ? error : DRIVER_CALL(cuStreamSynchronize, walk->stream);
}

static CUresult identify(Word function, Word *module, const char **name) {
  // The runtime passes a CUkernel where a CUfunction is expected.
  Word of_kernel = 0;
  if (!DRIVER_CALL(cuKernelGetFunction, (Word)&of_kernel, function)) function = of_kernel;
  CUresult error = DRIVER_CALL(cuFuncGetName, (Word)name, function);
  return error ? error : DRIVER_CALL(cuFuncGetModule, (Word)module, function);
}

static struct kernel *new_kernel(Word context, bool is_rewritten) {
  struct kernel *kernel = or_die(calloc(1, sizeof *kernel));
  kernel->older = newest;
  kernel->id = kernel->older ? kernel->older->id + 1 : 0;
  kernel->context = context;
  kernel->mailbox_bytes = is_rewritten ? settings.mailbox_bytes : PIECE;
  kernel->mailbox = zeroed_pages(kernel->mailbox_bytes);
  kernel->as_last_sent = or_die(calloc(1, kernel->mailbox_bytes));
  return kernel;
}

static struct kernel *introduce(Word function, Word context, struct shape shape) {
  struct introduction introduction = {.shape = shape};
  struct walk walk = {0};
  const char *name = "";
  char *message = NULL;
  size_t bytes = 0;
  int device = 0;
  DRIVER_CALL(cuCtxGetDevice, (Word)&device);
  DRIVER_CALL(cuDeviceGetUuid, (Word)introduction.uuid, (Word)device);
  CUresult error = identify(function, &walk.module, &name);
  walk.out = or_die(open_memstream(&message, &bytes));
  fwrite(&introduction, sizeof introduction, 1, walk.out);
  fwrite(name, strlen(name) + 1, 1, walk.out);
  if (!error) error = DRIVER_CALL(cuStreamCreate, (Word)&walk.stream, CU_STREAM_NON_BLOCKING);
  if (!error) error = read_table(&walk, name);
  fclose(walk.out);
  ((struct introduction *)message)->error = error;

  // One kernel can have several handles.
  struct kernel *kernel = walk.entry.slots ? newest : NULL;
  while (kernel && kernel->slots != walk.entry.slots) kernel = kernel->older;
  if (!kernel) {
    kernel = new_kernel(context, !error && walk.entry.version);
    uint32_t answer_bytes = 0;
    char *answer = ask(KERNEL, kernel->id, message, (uint32_t)bytes, &answer_bytes);
    const uint32_t slot_bytes = answer_bytes - sizeof kernel->orders;
    memcpy(&kernel->orders, answer, sizeof kernel->orders);
    if (slot_bytes && walk.seen && (error = arm(kernel, &walk, answer + sizeof kernel->orders, slot_bytes))) {
      kernel->slots = 0;
      tell(UNARMED, kernel->id, &error, sizeof error);
    }
    free(answer);
    newest = kernel;
  }
  follow_trace(kernel);
  if (walk.stream) DRIVER_CALL(cuStreamDestroy_v2, walk.stream);
  free(walk.seen);
  free(message);
  return kernel;
}

void exchange_capture_mode(int *mode) { DRIVER_CALL(cuThreadExchangeStreamCaptureMode, (Word)mode); }

// Replaces the plans that launches have left behind. Nothing waits for the copy: it is early by
// hundreds of launches, and a launch that it misses repeats an old plan.
static void refill(struct kernel *kernel) {
  const uint32_t started = kernel->mailbox->started, bank = settings.bank;
  if (!kernel->slots || started + settings.slots < kernel->planned + bank + bank / 4) return;
  uint32_t first = started < kernel->planned ? kernel->planned : (started / bank + 1) * bank, bytes = 0;
  char *slots = ask(REFILL, kernel->id, &first, sizeof first, &bytes);
  int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  Word stream = 0;
  exchange_capture_mode(&mode);
  if (!DRIVER_CALL(cuStreamCreate, (Word)&stream, CU_STREAM_NON_BLOCKING)) {
    upload(kernel, first % settings.slots, slots, bytes, stream);
    DRIVER_CALL(cuStreamDestroy_v2, stream);
  }
  exchange_capture_mode(&mode);
  free(slots);
  kernel->planned = first + bank;
}

static uint32_t volume(const uint32_t sides[3]) {
  double product = (double)sides[0] * sides[1] * sides[2];
  return product < UINT32_MAX ? (uint32_t)product : UINT32_MAX;
}

struct kernel *prepare_kernel(Word function, struct shape shape) {
  if (!function) return NULL;
  connect_once();
  const Word context = current_context();
  const uint32_t ctas = volume(shape.grid), threads = volume(shape.block);
  // Loading a kernel can wait for the GPU, in here as in the launch itself.
  begin_wait();
  pthread_mutex_lock(&lock);
  struct handle **bucket = &handles[function / 16 % BUCKETS], *handle = *bucket;
  while (handle && (handle->function != function || handle->context != context)) handle = handle->next;
  if (!handle) {
    int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    exchange_capture_mode(&mode);
    handle = or_die(malloc(sizeof *handle));
    *handle = (struct handle){*bucket, function, context, introduce(function, context, shape)};
    *bucket = handle;
    exchange_capture_mode(&mode);
  }
  struct kernel *kernel = handle->kernel;
  volatile struct counts *counts = kernel->mailbox;
  if (ctas > counts->ctas) counts->ctas = ctas;
  if (threads > counts->threads) counts->threads = threads;
  refill(kernel);
  pthread_mutex_unlock(&lock);
  end_wait();
  return kernel;
}

uint32_t count_launches(struct kernel *kernel, uint32_t launches) {
  return __atomic_fetch_add(&kernel->mailbox->queued, launches, __ATOMIC_RELAXED);
}

// Only a kernel with a handle is sure to have its memory still.
void refill_all_kernels(void) {
  const Word context = current_context();
  pthread_mutex_lock(&lock);
  for (int bucket = 0; bucket < BUCKETS; bucket++)
    for (struct handle *handle = handles[bucket]; handle; handle = handle->next)
      if (handle->kernel->context == context) refill(handle->kernel);
  pthread_mutex_unlock(&lock);
}

void forget_handles(void) {
  if (!is_connected()) return;
  pthread_mutex_lock(&lock);
  for (int bucket = 0; bucket < BUCKETS; bucket++)
    while (handles[bucket]) {
      struct handle *gone = handles[bucket];
      handles[bucket] = gone->next;
      free(gone);
    }
  pthread_mutex_unlock(&lock);
}

void send_mail(void) {
  for (struct kernel *kernel = newest; kernel; kernel = kernel->older) {
    const char *mailbox = (const char *)kernel->mailbox;
    for (uint32_t offset = 0; offset < kernel->mailbox_bytes; offset += PIECE) {
      if (memcmp(kernel->as_last_sent + offset, mailbox + offset, PIECE) == 0) continue;
      struct {
        uint32_t offset;
        char bytes[PIECE];
      } piece = {.offset = offset};
      memcpy(piece.bytes, mailbox + offset, PIECE);
      memcpy(kernel->as_last_sent + offset, piece.bytes, PIECE);
      tell(MAIL, kernel->id, &piece, sizeof piece);
    }
  }
}
