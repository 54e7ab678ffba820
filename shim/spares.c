// Keeps the memory of kernels that have gone for the next ones. To free or unregister it would wait
// for running kernels, and one of those may be waiting for this thread.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "kernel.h"

enum { PORTABLE_AND_MAPPED = 3, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED = 712 };

// Only its own context may use it again. A mailbox's registration ends with that, and then any may.
static struct spare {
  struct spare *next;
  Word context;
  struct memory memory;
} *mailboxes, *on_device;

// It is never held in a call of the driver.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

IN_FORKED_CHILD {
  pthread_mutex_init(&lock, NULL);
  mailboxes = on_device = NULL;
}

static void *zeroed_pages_near(Word hint, size_t bytes) {
  void *pages = mmap((void *)hint, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return or_die(pages == MAP_FAILED ? NULL : pages);
}

void *zeroed_pages(size_t bytes) { return zeroed_pages_near(0, bytes); }

CUresult map_to_gpu(volatile void *pages, size_t bytes, Word *address) {
  const CUresult error = DRIVER_CALL(cuMemHostRegister_v2, (Word)pages, bytes, PORTABLE_AND_MAPPED);
  if (error && error != CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED) return error;
  return DRIVER_CALL(cuMemHostGetDevicePointer_v2, (Word)address, (Word)pages, 0);
}

static struct memory take(struct spare **place, Word context, size_t bytes) {
  pthread_mutex_lock(&lock);
  while (*place && (((*place)->context && (*place)->context != context) || (*place)->memory.bytes < bytes)) place = &(*place)->next;
  struct spare *spare = *place;
  if (spare) *place = spare->next;
  pthread_mutex_unlock(&lock);
  const struct memory memory = spare ? spare->memory : (struct memory){0};
  free(spare);
  return memory;
}

static void keep(struct spare **list, Word context, struct memory memory) {
  struct spare *spare = or_die(malloc(sizeof *spare));
  pthread_mutex_lock(&lock);
  *spare = (struct spare){*list, context, memory};
  *list = spare;
  pthread_mutex_unlock(&lock);
}

void *take_mailbox(Word context) {
  void *pages = (void *)take(&mailboxes, context, MAILBOX_BYTES).address;
  if (pages) return memset(pages, 0, MAILBOX_BYTES);
  // Patched machine code can reach a mailbox only at these addresses.
  static _Atomic Word made;
  return zeroed_pages_near(MAILBOXES_AT + MAILBOX_STRIDE * made++, MAILBOX_BYTES);
}

void keep_mailbox(Word context, volatile void *pages) { keep(&mailboxes, context, (struct memory){(Word)pages, MAILBOX_BYTES}); }

CUresult take_device_memory(Word context, size_t bytes, struct memory *memory) {
  *memory = take(&on_device, context, bytes);
  if (memory->address) return CUDA_SUCCESS;
  Word address = 0;
  const CUresult error = DRIVER_CALL(cuMemAlloc_v2, (Word)&address, bytes);
  if (!error) *memory = (struct memory){address, bytes};
  return error;
}

void keep_device_memory(Word context, struct memory memory) {
  if (context && memory.address) keep(&on_device, context, memory);
}

void hand_over_spares(Word context, Word heir) {
  pthread_mutex_lock(&lock);
  for (struct spare *spare = mailboxes; spare; spare = spare->next)
    if (spare->context == context) spare->context = heir;
  for (struct spare **place = &on_device, *spare; (spare = *place);) {
    if (spare->context == context) spare->context = heir;
    if (spare->context) {
      place = &spare->next;
    } else {
      *place = spare->next;
      free(spare);
    }
  }
  pthread_mutex_unlock(&lock);
}
