// Subscribes to NVIDIA's Sanitizer API, and has it put calls of the functions `stall_at_N` into kernels. It never
// sees a kernel's code. It is both C and C++, and spells out the few things that it needs of NVIDIA's headers.
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// How Sanitizer_LaunchData begins.
struct sanitizer_launch {
  void *context, *stream, *stream_handle, *module, *function;
  const char *name;
  uint32_t grid[3], block[3];
};
// Sanitizer_GraphNodeLaunchData, for a kernel.
struct sanitizer_node {
  void *graph;
  uint32_t launch_number;
  void *node;
  int type;
  struct sanitizer_launch launch;
};
// How Sanitizer_ResourceModuleData begins. That of a context has only the first.
struct sanitizer_resource {
  void *context, *module;
};

// Returns the address of the launch's slot on the GPU, or 0 to leave the kernel alone.
typedef uint64_t ChooseSlot(const struct sanitizer_launch *launch);
typedef void NoteTrouble(const char *trouble);

// A context that has the calls, a module that was patched, or a kernel of one with the address of its start.
struct sanitizer_done {
  struct sanitizer_done *next;
  void *context, *module, *function;
  int error;
  uint64_t start;
};

static struct {
  void *library;
  const char *calls;
  ChooseSlot *choose;
  NoteTrouble *note;
  // While this is set, each module is patched as it loads.
  int patches_loads;
  struct sanitizer_done *done;
} sanitizer;
// The API wants one patch at a time, and may call back during one. A patch may wait for another thread's
// launch, so a launch takes only the second lock, which guards `done`.
static pthread_mutex_t sanitizer_patching = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static pthread_mutex_t sanitizer_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

// All its functions take integers and pointers, each as one word, and ignore those that they have no use for.
static int sanitizer_call(const char *name, uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d) {
  typedef int Function(uintptr_t, uintptr_t, uintptr_t, uintptr_t);
  enum { NOT_IMPLEMENTED = 9 };
  Function *function = (Function *)dlsym(sanitizer.library, name);
  return function ? function(a, b, c, d) : NOT_IMPLEMENTED;
}

static int sanitizer_require(const char *name, uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d) {
  const int error = sanitizer_call(name, a, b, c, d);
  if (!error) return 0;
  const char *meaning = "an unknown error";
  char trouble[200];
  sanitizer_call("sanitizerGetResultString", error, (uintptr_t)&meaning, 0, 0);
  snprintf(trouble, sizeof trouble, "NVIDIA's Sanitizer API refused %s with %s", name, meaning);
  sanitizer.note(trouble);
  return error;
}

static struct sanitizer_done *sanitizer_find(void *context, void *module, void *function) {
  struct sanitizer_done *done = sanitizer.done;
  while (done && (done->module != module || done->function != function || (!module && done->context != context))) done = done->next;
  return done;
}

static struct sanitizer_done *sanitizer_add(void *context, void *module, void *function, int error) {
  struct sanitizer_done *done = (struct sanitizer_done *)calloc(1, sizeof *done);
  if (!done) abort();
  done->next = sanitizer.done, done->context = context, done->module = module, done->function = function, done->error = error;
  sanitizer.done = done;
  return done;
}

// The driver gives a handle to another module as soon as its own has gone.
static void sanitizer_forget(void *context, void *module) {
  for (struct sanitizer_done **place = &sanitizer.done, *done; (done = *place);) {
    if (module ? done->module == module : done->context == context) *place = done->next, free(done);
    else place = &done->next;
  }
}

// Does `work` unless it has been done for this context or module, and returns its error.
static int sanitizer_once(void *context, void *module, int (*work)(void *context, void *module)) {
  enum { UNFINISHED = -1 };
  pthread_mutex_lock(&sanitizer_lock);
  struct sanitizer_done *done = sanitizer_find(context, module, NULL);
  int error = done ? done->error : UNFINISHED;
  if (!done) {
    sanitizer_add(context, module, NULL, error);
    pthread_mutex_unlock(&sanitizer_lock);
    error = work(context, module);
    pthread_mutex_lock(&sanitizer_lock);
    if ((done = sanitizer_find(context, module, NULL))) done->error = error;
  }
  pthread_mutex_unlock(&sanitizer_lock);
  return error;
}

static int sanitizer_load_calls(void *context, void *no_module) {
  (void)no_module;
  return sanitizer_require("sanitizerAddPatchesFromFile", (uintptr_t)sanitizer.calls, (uintptr_t)context, 0, 0);
}

static int sanitizer_add_calls(void *context, void *module) {
  // Values of Sanitizer_InstructionId. An older API may not know them all.
  static const int kinds[] = {3, 4, 6, 13, 14, 16, 17, 19, 21, 22, 24, 25, 30};
  const int error = sanitizer_once(context, NULL, sanitizer_load_calls);
  if (error) return error;
  static char names[sizeof kinds / sizeof *kinds][24];
  for (size_t n = 0; n < sizeof kinds / sizeof *kinds; n++) {
    snprintf(names[n], sizeof names[n], "stall_at_%d", kinds[n]);
    (n ? sanitizer_call : sanitizer_require)("sanitizerPatchInstructions", kinds[n], (uintptr_t)module, (uintptr_t)names[n], 0);
  }
  return sanitizer_require("sanitizerPatchModule", (uintptr_t)module, 0, 0, 0);
}

// It must come before the module's first launch: from within one on a created stream, the API never returns.
static void sanitizer_patch(void *context, void *module) {
  pthread_mutex_lock(&sanitizer_patching);
  if (sanitizer.library) sanitizer_once(context, module, sanitizer_add_calls);
  pthread_mutex_unlock(&sanitizer_patching);
}

static void sanitizer_prepare(const struct sanitizer_launch *launch) {
  uint64_t data = launch->name ? sanitizer.choose(launch) : 0, bytes = 0;
  const struct sanitizer_done *module = sanitizer_find(launch->context, launch->module, NULL);
  if (!module && data) sanitizer.note("NVIDIA's Sanitizer API has not patched the module of a kernel that is to be stalled");
  if (!module || module->error) return;
  if (data) {
    struct sanitizer_done *kernel = sanitizer_find(launch->context, launch->module, launch->function);
    if (!kernel) {
      kernel = sanitizer_add(launch->context, launch->module, launch->function, 0);
      kernel->error = sanitizer_require("sanitizerGetFunctionPcAndSize", (uintptr_t)launch->module, (uintptr_t)launch->name,
                                        (uintptr_t)&kernel->start, (uintptr_t)&bytes);
    }
    data = kernel->error ? 0 : data | kernel->start / 16 << 48;
  }
  sanitizer_require("sanitizerSetCallbackData", (uintptr_t)launch->function, data, 0, 0);
}

enum { SANITIZER_RESOURCES = 3, SANITIZER_LAUNCHES = 5, SANITIZER_GRAPHS = 10 };

static void sanitizer_hear(void *unused, int domain, uint32_t event, const void *data) {
  enum { CONTEXT_ENDS = 4, MODULE_LOADED = 9, MODULE_ENDS = 10, LAUNCH_BEGINS = 1, NODE_BEGINS = 4, KERNEL_NODE = 0 };
  const struct sanitizer_resource *resource = (const struct sanitizer_resource *)data;
  const struct sanitizer_node *node = (const struct sanitizer_node *)data;
  const int ends = domain == SANITIZER_RESOURCES && (event == CONTEXT_ENDS || event == MODULE_ENDS);
  const struct sanitizer_launch *launch = NULL;
  if (domain == SANITIZER_LAUNCHES && event == LAUNCH_BEGINS) launch = (const struct sanitizer_launch *)data;
  if (domain == SANITIZER_GRAPHS && event == NODE_BEGINS && node->type == KERNEL_NODE) launch = &node->launch;
  (void)unused;
  if (domain == SANITIZER_RESOURCES && event == MODULE_LOADED && sanitizer.patches_loads) sanitizer_patch(resource->context, resource->module);
  if (!launch && !ends) return;
  pthread_mutex_lock(&sanitizer_lock);
  if (launch) sanitizer_prepare(launch);
  else sanitizer_forget(resource->context, event == MODULE_ENDS ? resource->module : NULL);
  pthread_mutex_unlock(&sanitizer_lock);
}

// It must come before CUDA starts. `calls` is the cubin of `stall_at_N`, and both paths must last.
static void sanitizer_subscribe(const char *library, const char *calls, ChooseSlot *choose, NoteTrouble *note) {
  sanitizer.calls = calls, sanitizer.choose = choose, sanitizer.note = note;
  if (!(sanitizer.library = dlopen(library, RTLD_NOW))) {
    note(dlerror());
    return;
  }
  const int domains[] = {SANITIZER_RESOURCES, SANITIZER_LAUNCHES, SANITIZER_GRAPHS};
  uintptr_t subscriber = 0;
  int error = sanitizer_require("sanitizerSubscribe", (uintptr_t)&subscriber, (uintptr_t)sanitizer_hear, 0, 0);
  for (int n = 0; n < 3 && !error; n++) error = sanitizer_require("sanitizerEnableDomain", 1, subscriber, domains[n], 0);
}
