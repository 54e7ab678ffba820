// Knows which kernel a handle means, and lets go of kernels when their module, library or context ends.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

enum { BUCKETS = 1024 };

static struct handle {
  struct handle *next;
  Word function, context;
  struct kernel *kernel;
} *handles[BUCKETS];

static struct loaded_module *modules;

// For the handles, the modules and their lists of kernels. It is never held in a call of the driver:
// loading can wait for a running kernel, and that kernel for a launch in another context.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

IN_FORKED_CHILD {
  pthread_mutex_init(&lock, NULL);
  memset(handles, 0, sizeof handles);
  modules = NULL;
}

// Green contexts share their primary context's modules. One with no handle stands for all that the
// driver would not describe in its context.
static bool is_module(const struct loaded_module *module, Word handle, Word context) {
  return module->handle == handle && (module->context == context || (handle && !module->may_be_gone));
}

static struct loaded_module *module_of(Word handle, Word context, Word library) {
  pthread_mutex_lock(&lock);
  struct loaded_module *module = modules;
  while (module && !is_module(module, handle, context)) module = module->next;
  if (!module) {
    module = or_die(malloc(sizeof *module));
    *module = (struct loaded_module){.next = modules, .handle = handle, .context = context};
    pthread_mutex_init(&module->introducing, NULL);
    modules = module;
  }
  if (handle && library) module->library = library;
  pthread_mutex_unlock(&lock);
  return module;
}

// Drivers before 555 do not say.
static Word library_of(Word kernel) {
  Word library = 0;
  return DRIVER_CALL(cuKernelGetLibrary, (Word)&library, kernel) ? 0 : library;
}

CUresult get_library_module(Call *real, Word *args) {
  const CUresult result = may_block(real, args);
  if (!result) module_of(*(const Word *)args[0], current_context(), args[1]);
  return result;
}

CUresult get_kernel_function(Call *real, Word *args) {
  const CUresult result = may_block(real, args);
  Word module = 0;
  if (!result && !DRIVER_CALL(cuFuncGetModule, (Word)&module, *(const Word *)args[0])) module_of(module, current_context(), library_of(args[1]));
  return result;
}

struct kernel *find_kernel(const struct loaded_module *home, const char *name, bool is_rewritten, Word slots) {
  struct kernel *found = NULL;
  pthread_mutex_lock(&lock);
  for (const struct loaded_module *module = modules; module; module = module->next)
    for (struct kernel *kernel = slots || module == home ? module->kernels : NULL; kernel; kernel = kernel->next_in_module)
      if ((kernel->orders.is_closed ? 0 : kernel->slots) == slots && (slots || (kernel->is_rewritten == is_rewritten && strcmp(kernel->name, name) == 0)))
        found = kernel;
  pthread_mutex_unlock(&lock);
  return found;
}

void add_kernel(struct loaded_module *module, struct kernel *kernel) {
  pthread_mutex_lock(&lock);
  kernel->module = module;
  kernel->next_in_module = module->kernels;
  module->kernels = kernel;
  pthread_mutex_unlock(&lock);
}

static struct kernel *identify(Word function, Word context, struct shape shape) {
  Word of_kernel = 0, library = 0, handle = 0;
  const char *name = "";
  // The runtime passes a CUkernel where a CUfunction is expected.
  if (!DRIVER_CALL(cuKernelGetFunction, (Word)&of_kernel, function)) library = library_of(function), function = of_kernel;
  CUresult error = DRIVER_CALL(cuFuncGetName, (Word)&name, function);
  if (!error) error = DRIVER_CALL(cuFuncGetModule, (Word)&handle, function);
  struct loaded_module *module = module_of(error ? 0 : handle, context, library);
  pthread_mutex_lock(&module->introducing);
  struct kernel *kernel = introduce(module, name ? name : "", shape, error);
  pthread_mutex_unlock(&module->introducing);
  return kernel;
}

static struct handle **place_of(Word function, Word context) {
  struct handle **place = &handles[scattered(function) % BUCKETS];
  while (*place && ((*place)->function != function || (*place)->context != context)) place = &(*place)->next;
  return place;
}

static uint32_t volume(const uint32_t sides[3]) {
  double product = (double)sides[0] * sides[1] * sides[2];
  return product < UINT32_MAX ? (uint32_t)product : UINT32_MAX;
}

struct kernel *prepare_kernel(Word function, struct shape shape) {
  Word context = 0;
  // The driver refuses a child that was forked after it had started, so nothing will be launched.
  if (!function || DRIVER_CALL(cuCtxGetCurrent, (Word)&context)) return NULL;
  connect_once();
  const uint32_t ctas = volume(shape.grid), threads = volume(shape.block);
  pthread_mutex_lock(&lock);
  const struct handle *known = *place_of(function, context);
  struct kernel *kernel = known ? known->kernel : NULL;
  if (!kernel) {
    pthread_mutex_unlock(&lock);
    const struct visit visit = begin_visit(context);
    kernel = identify(function, context, shape);
    end_visit(visit);
    pthread_mutex_lock(&lock);
    struct handle **place = place_of(function, context);
    if (!*place) *(*place = or_die(malloc(sizeof **place))) = (struct handle){NULL, function, context, kernel};
  }
  volatile struct mailbox_head *counts = kernel->mailbox;
  if (ctas > counts->ctas) counts->ctas = ctas;
  if (threads > counts->threads) counts->threads = threads;
  pthread_mutex_unlock(&lock);
  if (claim_refill(kernel)) refill(kernel);
  return kernel;
}

static struct kernel *claim_any_refill(Word context) {
  struct kernel *claimed = NULL;
  pthread_mutex_lock(&lock);
  for (const struct loaded_module *module = modules; module && !claimed; module = module->next)
    for (struct kernel *kernel = module->kernels; kernel && !claimed; kernel = kernel->next_in_module)
      if (kernel->context == context && claim_refill(kernel)) claimed = kernel;
  pthread_mutex_unlock(&lock);
  return claimed;
}

// A graph can run kernels that it was not instantiated with: those of an updated or conditional node.
void refill_all_kernels(void) {
  const Word context = current_context();
  for (struct kernel *kernel; (kernel = claim_any_refill(context));) refill(kernel);
}

// What ends. Only one of these is set.
struct scope {
  Word module, library, context;
};

static bool is_in(const struct loaded_module *module, struct scope scope) {
  if (scope.module) return module->handle == scope.module;
  return scope.library ? module->library == scope.library : scope.context && module->context == scope.context;
}

// The driver gives a handle to another kernel as soon as its own has gone, so this comes before the
// unloading. A module of no known library may be that library's: it loses only its handles, and
// those of its kernels that are launched again are recognised.
static struct loaded_module *detach(struct scope scope) {
  struct loaded_module *detached = NULL;
  pthread_mutex_lock(&lock);
  for (int bucket = 0; bucket < BUCKETS; bucket++)
    for (struct handle **place = &handles[bucket], *handle; (handle = *place);) {
      const struct loaded_module *module = handle->kernel->module;
      if (is_in(module, scope) || (scope.library && !module->library) || (scope.context && handle->context == scope.context)) {
        *place = handle->next;
        free(handle);
      } else {
        place = &handle->next;
      }
    }
  for (struct loaded_module **place = &modules, *module; (module = *place);) {
    if (is_in(module, scope)) {
      *place = module->next;
      module->next = detached;
      detached = module;
    } else {
      if (scope.library && !module->library) module->may_be_gone = true;
      place = &module->next;
    }
  }
  pthread_mutex_unlock(&lock);
  return detached;
}

static void attach(struct loaded_module *detached) {
  pthread_mutex_lock(&lock);
  for (struct loaded_module *module; (module = detached); modules = module) {
    detached = module->next;
    module->next = modules;
  }
  pthread_mutex_unlock(&lock);
}

static void dispose(struct loaded_module *detached, bool has_context) {
  for (struct loaded_module *module; (module = detached); free(module)) {
    detached = module->next;
    for (struct kernel *kernel; (kernel = module->kernels); release_kernel(kernel)) {
      module->kernels = kernel->next_in_module;
      if (!has_context) kernel->context = 0;
      disarm(kernel);
      end_mail(kernel);
    }
    pthread_mutex_destroy(&module->introducing);
  }
}

static void for_each_kernel(const struct loaded_module *detached, void (*visit)(struct kernel *)) {
  for (const struct loaded_module *module = detached; module; module = module->next)
    for (struct kernel *kernel = module->kernels; kernel; kernel = kernel->next_in_module) visit(kernel);
}

static CUresult unload(Call *real, Word *args, struct scope scope) {
  struct loaded_module *detached = detach(scope);
  for_each_kernel(detached, pause_trace);
  const CUresult result = may_block(real, args);
  if (result) {
    for_each_kernel(detached, follow_trace);
    attach(detached);
  } else {
    dispose(detached, !scope.context);
  }
  return result;
}

CUresult unload_module(Call *real, Word *args) { return unload(real, args, (struct scope){.module = args[0]}); }
CUresult unload_library(Call *real, Word *args) { return unload(real, args, (struct scope){.library = args[0]}); }
CUresult unload_context(Call *real, Word *args) { return unload(real, args, (struct scope){.context = args[0]}); }

void forget_kernels(Word context) { dispose(detach((struct scope){.context = context}), false); }

void hand_over_kernels(Word context, Word heir) {
  pthread_mutex_lock(&lock);
  for (struct loaded_module *module = modules; module; module = module->next) {
    if (module->context == context) module->context = heir;
    for (struct kernel *kernel = module->kernels; kernel; kernel = kernel->next_in_module)
      if (kernel->context == context) kernel->context = heir;
  }
  pthread_mutex_unlock(&lock);
  // Only handles are left of it.
  forget_kernels(context);
}
