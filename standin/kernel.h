// A kernel that the program has launched, as the parts of the stand-in share it.
#pragma once
#include "standin.h"

enum { CU_STREAM_NON_BLOCKING = 1, CU_STREAM_CAPTURE_MODE_RELAXED = 2 };

// The start of a mailbox. The GPU writes the first two words, and the host the rest.
struct counts {
  uint32_t started, forced, queued, ctas, threads;
};

enum co_runner { NO_CO_RUNNER, TAKES_SMS, TAKES_DRAM, TAKES_L2 };

// Between marks, with the host waiting (measure.c), or between events, without (timing.c).
enum timing { UNTIMED, TIMED_ALONE, TIMED_IN_PASSING };

// The supervisor's answer to a new kernel. The slots of a rewritten one follow.
struct orders {
  // The launches that are stalled, recorded or timed.
  uint32_t first_launch, launches;
  uint32_t slot_bytes, trace_bytes, is_timed, co_runner, co_runner_warps;
};

struct kernel {
  struct kernel *older;
  struct orders orders;
  uint32_t id, mailbox_bytes;
  // Launches below this number have had a plan.
  uint32_t planned;
  Word context, state, mailbox_on_gpu, slots;
  volatile struct counts *mailbox;
  char *as_last_sent;
  // The launches that timing.c has put events around.
  _Atomic uint32_t samples;
  // For traces.c.
  _Atomic bool can_fetch;
  bool is_fetched;
  uint32_t recorded;
  uint64_t trace_hash;
};

// kernels.c
struct shape {
  uint32_t grid[3], block[3];
};
// Kernels are never freed, so that they can be read with no lock.
extern struct kernel *_Atomic newest;
struct kernel *prepare_kernel(Word function, struct shape shape);
// Returns the number of the first.
uint32_t count_launches(struct kernel *kernel, uint32_t launches);
void refill_all_kernels(void);
void forget_handles(void);
void send_mail(void);
// The pages are this library's own, so they stay readable when the context has gone.
void *zeroed_pages(size_t bytes);
CUresult map_to_gpu(volatile void *pages, size_t bytes, Word *address);
// Another thread may be capturing a graph, which allocating would otherwise end.
void exchange_capture_mode(int *mode);

// traces.c
void follow_trace(struct kernel *kernel);
// Before a context may end.
void fetch_last_traces(void);

// contexts.c
Word current_context(void);
// Between these two the thread is in that context, counts as waiting for the GPU, and breaks no capture.
struct visit {
  CUresult error;
  int mode;
  bool is_pushed;
};
struct visit begin_visit(Word context);
void end_visit(struct visit visit);

// graphs.c
void count_graph_launch(Word executable);

// A launch that the program is making, on a stream that is not capturing.
struct launch {
  struct kernel *kernel;
  uint32_t number;
  Word stream;
  Call *real;
  Word *args;
};

// measure.c
CUresult launch_between_marks(struct launch launch);
void forget_timing_tools(void);

// timing.c
CUresult launch_between_events(struct launch launch);
// Of the launches in that context that have ended.
void read_times(Word context);
void forget_events(Word context);
