// Times a sample of each kernel's launches between two events on their own stream, for the kernel's
// share of the GPU's time. The host never waits for an event: it reads those that have completed.
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "kernel.h"

// After its first launches, a kernel's nth is timed with a chance of FIRST_LAUNCHES in n.
enum { FIRST_LAUNCHES = 32 };
// Events take room in the driver's queue. The last of a pool are kept for kernels with no time yet.
enum { POOL_SIZE = 512, POOL_FOR_REPEATS = 256 };
// No kernel is shorter, and a launch call that is longer has waited for something.
static const int64_t SHORTEST_NS = 1000, SLOW_CALL_NS = 100000;

struct sample {
  struct sample *next;
  Word start, end, returned;
  uint32_t kernel;
  // How long the GPU may have been idle after `start`, while the host made the launch.
  int64_t idle_ns;
  bool has_returned;
};

// The events of one context.
static struct pool {
  struct pool *next;
  Word context;
  struct sample *spare, *oldest, *latest;
  uint32_t in_use;
} *_Atomic pools;

// For the lists. It is never held in a call of the driver.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

IN_FORKED_CHILD {
  pthread_mutex_init(&lock, NULL);
  pools = NULL;
}

static struct pool *find_pool(Word context) {
  struct pool *pool = pools;
  while (pool && pool->context != context) pool = pool->next;
  return pool;
}

static void put_back(struct pool *pool, struct sample *sample, bool is_pending) {
  pthread_mutex_lock(&lock);
  if (is_pending) {
    sample->next = NULL;
    *(pool->oldest ? &pool->latest->next : &pool->oldest) = sample;
    pool->latest = sample;
  } else {
    sample->next = pool->spare;
    pool->spare = sample;
    pool->in_use--;
  }
  pthread_mutex_unlock(&lock);
}

static CUresult elapsed(Word from, Word to, int64_t *ns) {
  float ms = 0;
  const CUresult error = checked(DRIVER_CALL(cuEventElapsedTime, (Word)&ms, from, to));
  *ns = (int64_t)(ms * 1e6);
  return error;
}

// Says whether its events are free again.
static bool read_sample(const struct sample *sample) {
  const CUresult status = checked(DRIVER_CALL(cuEventQuery, sample->end));
  int64_t between = 0, since_return = 0;
  if (status || elapsed(sample->start, sample->end, &between)) return status != CUDA_ERROR_NOT_READY;
  // Each of these is a lower bound.
  int64_t ns = between - sample->idle_ns;
  if (sample->has_returned && !elapsed(sample->returned, sample->end, &since_return) && since_return > ns && since_return <= between)
    ns = since_return;
  tell(TIME, sample->kernel, &(struct launch_time){ns > SHORTEST_NS ? ns : SHORTEST_NS, 0}, sizeof(struct launch_time));
  return true;
}

// One that is not ready goes to the back, so that a kernel that never ends holds up no other stream's.
static void read_pool(struct pool *pool, bool stops_at_unready) {
  pthread_mutex_lock(&lock);
  uint32_t left = pool->in_use;
  pthread_mutex_unlock(&lock);
  if (!left) return;
  const struct visit visit = begin_visit(pool->context);
  while (!visit.error && left--) {
    pthread_mutex_lock(&lock);
    struct sample *sample = pool->oldest;
    if (sample) pool->oldest = sample->next;
    pthread_mutex_unlock(&lock);
    if (!sample) break;
    const bool is_read = read_sample(sample);
    put_back(pool, sample, !is_read);
    if (!is_read && stops_at_unready) break;
  }
  end_visit(visit);
}

void read_times(Word context) {
  struct pool *pool = find_pool(context);
  if (pool) read_pool(pool, false);
}

static void read_last_times(void) {
  for (struct pool *pool = is_connected() ? pools : NULL; pool; pool = pool->next) read_pool(pool, false);
}

static void free_samples(struct sample **list) {
  while (*list) {
    struct sample *gone = *list;
    *list = gone->next;
    free(gone);
  }
}

void forget_events(Word context) {
  struct pool *pool = find_pool(context);
  if (!pool) return;
  pthread_mutex_lock(&lock);
  free_samples(&pool->spare);
  free_samples(&pool->oldest);
  pool->in_use = 0;
  pthread_mutex_unlock(&lock);
}

static struct pool *pool_of(Word context) {
  pthread_mutex_lock(&lock);
  const bool is_first = !pools;
  struct pool *pool = find_pool(context);
  if (!pool) {
    pool = or_die(malloc(sizeof *pool));
    *pool = (struct pool){.next = pools, .context = context};
    pools = pool;
  }
  pthread_mutex_unlock(&lock);
  // The runtime has registered its own clean-up by now, so this comes before it.
  if (is_first) atexit(read_last_times);
  return pool;
}

// The choice is scattered, since a fixed stride would meet the same layer of a model each time.
static struct sample *take_sample(struct pool *pool, struct kernel *kernel, uint32_t number) {
  const uint32_t taken = kernel->samples;
  if (taken >= FIRST_LAUNCHES && scattered(number) % (number + 1ull) >= FIRST_LAUNCHES) return NULL;
  struct sample *sample = NULL;
  pthread_mutex_lock(&lock);
  if (pool->in_use < (taken ? POOL_FOR_REPEATS : POOL_SIZE)) {
    sample = pool->spare ? pool->spare : or_die(calloc(1, sizeof *sample));
    pool->spare = sample->next;
    pool->in_use++;
    sample->kernel = kernel->id;
  }
  pthread_mutex_unlock(&lock);
  return sample;
}

static CUresult create_once(Word *event) {
  Word created = *event;
  const CUresult error = created ? CUDA_SUCCESS : checked(DRIVER_CALL(cuEventCreate, (Word)&created, 0));
  if (!error) *event = created;
  return error;
}

// A launch that loads its kernel, or grows local memory, first waits for earlier kernels. The host
// cannot tell how much of that call came after `start`, so an idle stream marks when it returned.
static bool mark_return(struct sample *sample) {
  Word stream = 0;
  if (create_once(&sample->returned) || DRIVER_CALL(cuStreamCreate, (Word)&stream, CU_STREAM_NON_BLOCKING)) return false;
  const CUresult error = checked(DRIVER_CALL(cuEventRecord, sample->returned, stream));
  DRIVER_CALL(cuStreamDestroy_v2, stream);
  return !error;
}

// The call then lasts as long as its kernel, and none of it is known to be idle time.
static bool launches_block(void) {
  const char *blocking = getenv("CUDA_LAUNCH_BLOCKING");
  return blocking && *blocking == '1';
}

static CUresult launch_sampled(struct pool *pool, struct sample *sample, struct launch launch) {
  struct visit visit = begin_visit(pool->context);
  CUresult error = create_once(&sample->start);
  if (!error) error = create_once(&sample->end);
  const bool was_idle = !checked(DRIVER_CALL(cuStreamQuery, launch.stream));
  end_visit(visit);

  const uint64_t began = now_ns();
  begin_wait();
  if (!error) error = checked(DRIVER_CALL(cuEventRecord, sample->start, launch.stream));
  const CUresult result = may_block(launch.real, launch.args);
  if (!error && !result) error = checked(DRIVER_CALL(cuEventRecord, sample->end, launch.stream));
  end_wait();
  const int64_t call_ns = (int64_t)(now_ns() - began);

  const bool is_pending = !error && !result;
  if (is_pending) {
    visit = begin_visit(pool->context);
    const bool ran_dry = !launches_block() && (was_idle || !checked(DRIVER_CALL(cuEventQuery, sample->start)));
    sample->idle_ns = ran_dry ? call_ns : 0;
    sample->has_returned = ran_dry && !was_idle && call_ns > SLOW_CALL_NS && mark_return(sample);
    end_visit(visit);
    launch.kernel->samples++;
  }
  put_back(pool, sample, is_pending);
  return result;
}

CUresult launch_between_events(struct launch launch) {
  struct pool *pool = pool_of(current_context());
  struct sample *sample = take_sample(pool, launch.kernel, launch.number);
  const CUresult result = sample ? launch_sampled(pool, sample, launch) : may_block(launch.real, launch.args);
  // Not another context's: its calls may be held up by a kernel that waits for this thread.
  read_pool(pool, true);
  return result;
}
