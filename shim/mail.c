// The record of each kernel, and its mailbox, whose changes go to the supervisor.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

static struct kernel *newest;
// For the list, and what was last sent. It is never held in a call of the driver.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

IN_FORKED_CHILD {
  pthread_mutex_init(&lock, NULL);
  newest = NULL;
}

void give_whole_mailbox(struct kernel *kernel) {
  free((void *)kernel->mailbox);
  free(kernel->as_last_sent);
  kernel->mailbox_bytes = MAILBOX_BYTES;
  kernel->mailbox = take_mailbox(kernel->context);
  kernel->as_last_sent = or_die(calloc(1, MAILBOX_BYTES));
}

struct kernel *new_kernel(const char *name, Word context, bool is_rewritten) {
  struct kernel *kernel = or_die(calloc(1, sizeof *kernel));
  kernel->holders = 1;
  kernel->name = or_die(strdup(name));
  kernel->context = context;
  kernel->is_rewritten = is_rewritten;
  kernel->mailbox_bytes = MAIL_PIECE_BYTES;
  kernel->mailbox = or_die(calloc(1, MAIL_PIECE_BYTES));
  kernel->as_last_sent = or_die(calloc(1, MAIL_PIECE_BYTES));
  if (is_rewritten) give_whole_mailbox(kernel);
  pthread_mutex_init(&kernel->memory_lock, NULL);
  return kernel;
}

void hold_kernel(struct kernel *kernel) { kernel->holders++; }

void release_kernel(struct kernel *kernel) {
  if (--kernel->holders) return;
  if (kernel->mailbox_bytes == MAILBOX_BYTES) keep_mailbox(kernel->context, kernel->mailbox);
  else free((void *)kernel->mailbox);
  pthread_mutex_destroy(&kernel->memory_lock);
  free(kernel->as_last_sent);
  free(kernel->introduction);
  free(kernel->name);
  free(kernel);
}

uint32_t count_launches(struct kernel *kernel, uint32_t launches) {
  return __atomic_fetch_add(&kernel->mailbox->queued, launches, __ATOMIC_RELAXED);
}

static void send_changes(struct kernel *kernel) {
  const char *mailbox = (const char *)kernel->mailbox;
  for (uint32_t offset = 0; offset < kernel->mailbox_bytes; offset += MAIL_PIECE_BYTES) {
    if (memcmp(kernel->as_last_sent + offset, mailbox + offset, MAIL_PIECE_BYTES) == 0) continue;
    struct {
      uint32_t offset;
      char bytes[MAIL_PIECE_BYTES];
    } piece = {.offset = offset};
    memcpy(piece.bytes, mailbox + offset, MAIL_PIECE_BYTES);
    memcpy(kernel->as_last_sent + offset, piece.bytes, MAIL_PIECE_BYTES);
    tell(MAIL, kernel->id, &piece, sizeof piece);
  }
}

void start_mail(struct kernel *kernel) {
  pthread_mutex_lock(&lock);
  kernel->older = newest;
  newest = kernel;
  pthread_mutex_unlock(&lock);
}

void end_mail(struct kernel *kernel) {
  pthread_mutex_lock(&lock);
  send_changes(kernel);
  struct kernel **place = &newest;
  while (*place != kernel) place = &(*place)->older;
  *place = kernel->older;
  pthread_mutex_unlock(&lock);
}

void send_mail(void) {
  pthread_mutex_lock(&lock);
  for (struct kernel *kernel = newest; kernel; kernel = kernel->older) send_changes(kernel);
  pthread_mutex_unlock(&lock);
}

void send_mail_of_new_launches(void) {
  pthread_mutex_lock(&lock);
  for (struct kernel *kernel = newest; kernel; kernel = kernel->older) {
    const uint32_t queued = kernel->mailbox->queued;
    if (queued != kernel->queued_when_sent) send_changes(kernel);
    kernel->queued_when_sent = queued;
  }
  pthread_mutex_unlock(&lock);
}
