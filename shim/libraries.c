// Gives each launch of a closed kernel its slot, through the Sanitizer API. Such a kernel cannot count its own
// launches, so that is done here as they are queued.
#define _GNU_SOURCE
#include "kernel.h"
#include "sanitizer.h"
#include "stash.h"

static struct kernel *closed_kernels;
// It is never held in a call of the driver.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

IN_FORKED_CHILD {
  pthread_mutex_init(&lock, NULL);
  closed_kernels = NULL;
}

void add_closed_kernel(struct kernel *kernel, Word module) {
  sanitizer_patch((void *)kernel->context, (void *)module);
  pthread_mutex_lock(&lock);
  kernel->next_closed = closed_kernels;
  closed_kernels = kernel;
  pthread_mutex_unlock(&lock);
}

void remove_closed_kernel(struct kernel *kernel) {
  pthread_mutex_lock(&lock);
  struct kernel **place = &closed_kernels;
  while (*place && *place != kernel) place = &(*place)->next_closed;
  if (*place) *place = kernel->next_closed;
  pthread_mutex_unlock(&lock);
}

// By its name, since the launches of a graph come here with no handle that the program has used.
static bool is_launched(const struct kernel *kernel, const struct sanitizer_launch *launch) {
  return kernel->context == (Word)launch->context && strcmp(kernel->name, launch->name) == 0;
}

static uint64_t choose_slot(const struct sanitizer_launch *launch) {
  uint64_t slot = 0;
  pthread_mutex_lock(&lock);
  struct kernel *kernel = closed_kernels;
  while (kernel && !is_launched(kernel, launch)) kernel = kernel->next_closed;
  if (kernel) {
    const struct orders *orders = &kernel->orders;
    const uint32_t number = kernel->mailbox->started++;
    slot = kernel->slots + (Word)orders->slot_bytes * (number - orders->first_launch < orders->launches ? number % PLANS : PLANS);
  }
  pthread_mutex_unlock(&lock);
  return slot;
}

// It would come again at every launch.
static void note_trouble(const char *trouble) {
  static _Atomic uint32_t told;
  if (told++ == 0) warn_user(trouble);
}

static void subscribe(void) {
  const char *library = getenv(SANITIZER_LIBRARY_VARIABLE), *calls = getenv(SANITIZER_CALLS_VARIABLE);
  if (library && calls) sanitizer_subscribe(or_die(strdup(library)), or_die(strdup(calls)), choose_slot, note_trouble);
}

// A worker has a subscriber of its own, and a process can have only one.
void subscribe_if_asked(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (is_supervised()) pthread_once(&once, subscribe);
}

CUresult start_driver(Call *real, Word *args) {
  subscribe_if_asked();
  return forward(real, args);
}
