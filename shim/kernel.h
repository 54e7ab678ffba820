// A kernel that the program has launched, as the parts of the shim share it.
#pragma once
#include "shim.h"

enum { CAPTURED_SHAPES = 3 };
enum { CU_STREAM_NON_BLOCKING = 1, CU_STREAM_CAPTURE_MODE_RELAXED = 2 };

struct memory {
  Word address;
  size_t bytes;
};

// A CUmodule in which a kernel was launched, or whose library is known.
struct loaded_module {
  struct loaded_module *next;
  Word handle, context, library;
  struct kernel *kernels;
  // Its kernels share the tables of the functions that they call, so they are introduced one at a time.
  pthread_mutex_t introducing;
  uint32_t numbered_sites;
  // A library was unloaded that it may have been part of.
  bool may_be_gone;
};

struct kernel {
  // Its module, the graphs that run it, and the list of traced kernels.
  _Atomic uint32_t holders;
  struct loaded_module *module;
  struct kernel *next_in_module;
  char *name;
  bool is_rewritten;
  struct orders orders;
  uint32_t id;
  // 0 once that has ended.
  _Atomic Word context;
  // Held while its device memory is refilled, fetched or given up. No launch waits for it.
  pthread_mutex_t memory_lock;
  // It starts with the state.
  struct memory memory;
  Word mailbox_on_gpu, slots;
  // Launches below this number have had a plan.
  _Atomic uint32_t planned;
  volatile struct mailbox_head *mailbox;
  // For mail.c.
  struct kernel *older;
  uint32_t mailbox_bytes, queued_when_sent;
  char *as_last_sent;
  // The launches that timing.c has put events around.
  _Atomic uint32_t samples;
  // For libraries.c.
  struct kernel *next_closed;
  // For traces.c.
  struct kernel *next_traced;
  _Atomic bool can_fetch;
  bool is_traced, is_fetched;
  uint32_t recorded;
  uint64_t trace_hash;
  // For capturing.c, with a hash of each shape that has been offered.
  char *introduction;
  uint32_t introduction_bytes, shape_count;
  uint64_t shapes[CAPTURED_SHAPES];
};

// handles.c. The kernel lasts as long as its module, unless it is held.
struct kernel *prepare_kernel(Word function, struct shape shape);
// One kernel can have several handles. It is known by its slots, or with none by its module and name.
struct kernel *find_kernel(const struct loaded_module *module, const char *name, bool is_rewritten, Word slots);
void add_kernel(struct loaded_module *module, struct kernel *kernel);
void refill_all_kernels(void);
// After their context has ended.
void forget_kernels(Word context);
void hand_over_kernels(Word context, Word heir);

// kernels.c. `error` is the driver's, when it was asked for the kernel's name and module.
struct kernel *introduce(struct loaded_module *module, const char *name, struct shape shape, CUresult error);
// If its plans run low and no other thread sees to that, this one must call `refill`.
bool claim_refill(struct kernel *kernel);
void refill(struct kernel *kernel);
// After its module has gone.
void disarm(struct kernel *kernel);

// libraries.c. Between these two its launches get its slots.
void add_closed_kernel(struct kernel *kernel, Word module);
void remove_closed_kernel(struct kernel *kernel);

// mail.c
struct kernel *new_kernel(const char *name, Word context, bool is_rewritten);
// A kernel that is not rewritten starts with room for its counts alone. It must come before `start_mail`.
void give_whole_mailbox(struct kernel *kernel);
void hold_kernel(struct kernel *kernel);
void release_kernel(struct kernel *kernel);
// Returns the number of the first.
uint32_t count_launches(struct kernel *kernel, uint32_t launches);
void start_mail(struct kernel *kernel);
void end_mail(struct kernel *kernel);
void send_mail(void);
void send_mail_of_new_launches(void);

// spares.c
void *take_mailbox(Word context);
void keep_mailbox(Word context, volatile void *pages);
CUresult take_device_memory(Word context, size_t bytes, struct memory *memory);
void keep_device_memory(Word context, struct memory memory);
// When a context ends. Only a green one has an heir.
void hand_over_spares(Word context, Word heir);
// The pages are this library's own, so they stay readable when the context has gone.
void *zeroed_pages(size_t bytes);
CUresult map_to_gpu(volatile void *pages, size_t bytes, Word *address);

// traces.c
void follow_trace(struct kernel *kernel);
// Fetches it a last time, before its memory may go.
void pause_trace(struct kernel *kernel);
void pause_traces(Word context);
void resume_traces(Word context);

// contexts.c
Word current_context(void);
// Another thread may be capturing a graph, which allocating would otherwise end.
void exchange_capture_mode(int *mode);
// Between these two the thread is in that context, counts as waiting for the GPU, and breaks no capture.
struct visit {
  CUresult error;
  int mode;
  bool is_pushed;
};
struct visit begin_visit(Word context);
void end_visit(struct visit visit);

// graphs.c
enum { CU_GRAPH_NODE_TYPE_KERNEL = 0 };
// CUDA_KERNEL_NODE_PARAMS_v2
struct kernel_node {
  Word function;
  struct shape shape;
  uint32_t shared_bytes;
  void *const *parameters, *const *extra;
  Word kernel, context;
};
// Counts its kernels' launches too.
CUresult launch_executable(Call *real, Word *args);

// A launch that the program is making, on a stream that is not capturing.
struct launch {
  struct kernel *kernel;
  uint32_t number;
  Word stream;
  Call *real;
  Word *args;
};

// launches.c. It times the launch if its kernel's orders say so.
CUresult launch_as_ordered(struct launch launch);

// measure.c
CUresult launch_between_marks(struct launch launch);
void forget_timing_tools(Word context);

// timing.c
CUresult launch_between_events(struct launch launch);
// Of the launches in that context that have ended.
void read_times(Word context);
void forget_events(Word context);
