// The socket to `stressd exec`. A thread sends a heartbeat on it and never calls the driver, so it goes on
// while the GPU hangs. If the socket breaks, nobody watches this process any more, and it ends.
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "kernel.h"

struct settings settings;
static struct sockaddr_un address = {.sun_family = AF_UNIX};
static int connection = -1;
// A child that was made without `fork`'s handlers still has the socket, and must leave it alone.
static _Atomic pid_t owner;
static atomic_bool awaits_answer, has_reported_fault, was_forked;
static pthread_mutex_t sending = PTHREAD_MUTEX_INITIALIZER, asking = PTHREAD_MUTEX_INITIALIZER, beating = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t connecting = PTHREAD_ONCE_INIT;

// It gets a socket of its own if it ever launches. Kept open, its parent's would outlive the parent.
IN_FORKED_CHILD {
  if (connection >= 0) close(connection);
  connection = -1, owner = 0;
  awaits_answer = has_reported_fault = was_forked = false;
  pthread_mutex_init(&sending, NULL);
  pthread_mutex_init(&asking, NULL);
  pthread_mutex_init(&beating, NULL);
  connecting = (pthread_once_t)PTHREAD_ONCE_INIT;
}

__attribute__((constructor)) static void find_supervisor(void) {
  const char *path = getenv("STRESSD_EXEC_SOCKET");
  snprintf(address.sun_path, sizeof address.sun_path, "%s", path ? path : "");
}

bool is_supervised(void) { return address.sun_path[0]; }
bool is_connected(void) { return owner == getpid(); }
bool is_forked(void) { return was_forked; }

static _Noreturn void die(const char *why) {
  dprintf(STDERR_FILENO, "stressd exec: %s\n", why);
  kill(getpid(), SIGKILL);
  _exit(EXIT_FAILURE);
}

void *or_die(void *allocated) {
  if (!allocated) die("out of memory");
  return allocated;
}

bool transfer_on(int socket, char *bytes, size_t left, bool is_out) {
  while (left) {
    ssize_t moved = is_out ? send(socket, bytes, left, MSG_NOSIGNAL) : recv(socket, bytes, left, 0);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) return false;
    bytes += moved, left -= (size_t)moved;
  }
  return true;
}

static void transfer(char *bytes, size_t left, bool is_out) {
  if (!transfer_on(connection, bytes, left, is_out)) die("the stressd process that watches this program has gone, so the program is killed");
}

void tell(enum message_kind kind, uint32_t kernel, const void *payload, uint32_t bytes) {
  const struct message_head header = {kind, kernel, bytes};
  char *message = or_die(malloc(sizeof header + bytes));
  memcpy(message, &header, sizeof header);
  memcpy(message + sizeof header, payload, bytes);
  pthread_mutex_lock(&sending);
  transfer(message, sizeof header + bytes, true);
  pthread_mutex_unlock(&sending);
  free(message);
}

char *ask(enum message_kind kind, uint32_t kernel, const void *payload, uint32_t bytes, uint32_t *answer_bytes) {
  pthread_mutex_lock(&asking);
  awaits_answer = true;
  tell(kind, kernel, payload, bytes);
  transfer((char *)answer_bytes, sizeof *answer_bytes, false);
  char *answer = or_die(calloc(1, *answer_bytes + 1ull));
  transfer(answer, *answer_bytes, false);
  awaits_answer = false;
  pthread_mutex_unlock(&asking);
  return answer;
}

static void heartbeat(void) {
  if (!is_connected()) return;
  pthread_mutex_lock(&beating);
  send_mail();
  struct activity now = activity();
  // The time that stressd takes over its plans is no sign of a hang.
  if (awaits_answer) now.waits_for_gpu = false;
  tell(HEARTBEAT, 0, &now, sizeof now);
  pthread_mutex_unlock(&beating);
}

static void *send_heartbeats(void *unused) {
  while (true) {
    usleep(HEARTBEAT_US);
    heartbeat();
  }
  return unused;
}

// The program's signals are not for it.
void start_thread(void *(*work)(void *)) {
  sigset_t all, before;
  pthread_t thread;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  if (pthread_create(&thread, NULL, work, NULL)) die("cannot start a thread");
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// The fork may have come before this library was loaded, so the kernel is asked.
static bool has_not_executed(void) {
  enum { PF_FORKNOEXEC = 0x40 };
  char status[512] = "";
  unsigned flags = 0;
  FILE *file = fopen("/proc/self/stat", "re");
  if (!file) return false;
  const char *after_name = fread(status, 1, sizeof status - 1, file) ? strrchr(status, ')') : NULL;
  fclose(file);
  return after_name && sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags) == 1 && (flags & PF_FORKNOEXEC);
}

static void connect_now(void) {
  connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (connection < 0 || connect(connection, (struct sockaddr *)&address, sizeof address))
    die("cannot reach stressd at the socket in STRESSD_EXEC_SOCKET, so the program is killed");
  const pid_t pid = getpid();
  uint32_t bytes = 0;
  char *answer = ask(HELLO, 0, &pid, sizeof pid, &bytes);
  if (bytes != sizeof settings) die("this libcuda.so.1 is from another version of stressd, so the program is killed");
  memcpy(&settings, answer, sizeof settings);
  free(answer);
  owner = pid;
  was_forked = has_not_executed();
  start_thread(send_heartbeats);
  watch_for_late_faults();
}

// A program's own clean-up can still launch, so the last heartbeat comes after that.
__attribute__((destructor)) static void last_heartbeat(void) { heartbeat(); }

void connect_once(void) { pthread_once(&connecting, connect_now); }

bool is_fault(CUresult result) {
  if (result == CUDA_SUCCESS || !owner) return false;
  static const CUresult faults[] = {FAULT_CODES};
  for (size_t n = 0; n < sizeof faults / sizeof *faults; n++)
    if (faults[n] == result) return true;
  return false;
}

void report_fault(CUresult error) {
  if (!is_connected() || atomic_exchange(&has_reported_fault, true)) return;
  heartbeat();
  tell(FAULT, 0, &error, sizeof error);
}
