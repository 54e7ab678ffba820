// Preloaded into every process under `stressd exec`. It adds line information to what NVRTC compiles
// and leaves a job in the stash; modules.c has the job done if the result is loaded.
//
// A program that opens NVRTC by its path never sees a preloaded symbol, so `dlsym` is wrapped too.
// An audit library would need no such trick, but with one, programs that have much thread-local
// data fail to start.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>

#include "closed.h"
#include "stash.h"

#define EXPORTED __attribute__((visibility("default")))
#ifdef __x86_64__
#define FIRST_GLIBC "GLIBC_2.2.5"
#else
#define FIRST_GLIBC "GLIBC_2.17"
#endif
#define CREATE "nvrtcCreateProgram"
#define COMPILE "nvrtcCompileProgram"

enum { NVRTC_SUCCESS = 0, NVRTC_ERROR_INVALID_OPTION = 5, NVRTC_ERROR_INTERNAL_ERROR = 11 };
typedef const char *const *Texts;
typedef int Create(void **program, const char *source, const char *name, int count, Texts headers, Texts names);
typedef int Compile(void *program, int count, Texts options);
typedef int Get(void *program, void *result);
typedef void *Lookup(void *library, const char *symbol);

EXPORTED Create nvrtcCreateProgram;
EXPORTED Compile nvrtcCompileProgram;

static Lookup *next_dlsym(void) {
  static Lookup *_Atomic next;
  if (!next) next = (Lookup *)((Lookup *)dlvsym(RTLD_NEXT, "dlsym", FIRST_GLIBC))(RTLD_NEXT, "dlsym");
  return next;
}

// A sanitizer calls `dlsym` before its own `strcmp` works.
static bool equal(const char *a, const char *b) {
  while (*a && *a == *b) a++, b++;
  return *a == *b;
}

static const char *file_at(const void *address) {
  Dl_info found;
  return dladdr(address, &found) && found.dli_fname ? found.dli_fname : "";
}

static bool is_own(const void *function) { return function == (void *)nvrtcCreateProgram || function == (void *)nvrtcCompileProgram; }

// In a library that is loaded already, or in one that it depends on.
static void *find_in(const char *file, const char *symbol) {
  void *library = *file ? dlopen(file, RTLD_LAZY | RTLD_NOLOAD) : NULL;
  if (!library) return NULL;
  void *found = next_dlsym()(library, symbol);
  dlclose(library);
  return is_own(found) ? NULL : found;
}

static int create(Create *real, void **program, const char *source, const char *name, int count, Texts headers, Texts names) {
  const int result = real ? real(program, source, name, count, headers, names) : NVRTC_ERROR_INTERNAL_ERROR;
  if (result != NVRTC_SUCCESS || !stash() || is_called_by_closed_library()) return result;
  const struct path draft = draft_of(*program);
  FILE *job = fopen(draft.text, "we");
  if (!job) return result;
  add_text(job, 'n', name && *name ? name : "default_program");
  add_text(job, 't', source);
  for (int n = 0; n < count; n++) {
    add_text(job, 'n', names[n]);
    add_text(job, 't', headers[n]);
  }
  fclose(job);
  return result;
}

// The caller frees it.
static char *output_of(const char *library, void *program, const char *size_function, const char *function) {
  Get *get_size = (Get *)find_in(library, size_function), *get = (Get *)find_in(library, function);
  size_t size = 0;
  if (!get_size || !get || get_size(program, &size) != NVRTC_SUCCESS || size < sizeof(Elf64_Ehdr)) return NULL;
  char *output = calloc(1, size + 1);
  if (output && get(program, output) == NVRTC_SUCCESS) return output;
  free(output);
  return NULL;
}

static void leave_job(const char *library, void *program, int count, Texts options) {
  const struct path draft = draft_of(program);
  char *ptx = output_of(library, program, "nvrtcGetPTXSize", "nvrtcGetPTX");
  char *cubin = output_of(library, program, "nvrtcGetCUBINSize", "nvrtcGetCUBIN");
  FILE *job = ptx ? fopen(draft.text, "ae") : NULL;
  if (job) {
    add_text(job, 'l', library);
    for (int n = 0; n < count; n++) add_text(job, 'o', options[n]);
    add_text(job, 'p', ptx);
    if (fclose(job) == 0) {
      publish(&draft, key_of(ptx, strlen(ptx)));
      if (cubin) publish(&draft, key_of_cubin(cubin));
    }
  }
  unlink(draft.text);
  free(ptx);
  free(cubin);
}

static bool has_either(int count, Texts options, const char *brief, const char *full) {
  for (int n = 0; n < count; n++)
    if (options[n] && (equal(options[n], brief) || equal(options[n], full))) return true;
  return false;
}

static int compile(Compile *real, void *program, int count, Texts options) {
  if (!real) return NVRTC_ERROR_INTERNAL_ERROR;
  const bool is_ours = stash() && !is_called_by_closed_library();
  const char **extended = is_ours && (count == 0 || (count > 0 && options)) ? calloc(count + 1, sizeof *extended) : NULL;
  if (!extended) return real(program, count, options);
  const bool has_lines = has_either(count, options, "-lineinfo", "--generate-line-info") || has_either(count, options, "-G", "--device-debug");
  extended[0] = "-lineinfo";
  for (int n = 0; n < count; n++) extended[n + 1] = options[n];
  const int result = real(program, count + !has_lines, extended + has_lines);
  free(extended);
  // A closed library that is linked statically has no name to be known by, but its options are in a
  // form of their own, which NVRTC does not take beside a plain one.
  if (result == NVRTC_ERROR_INVALID_OPTION && !has_lines) {
    unlink(draft_of(program).text);
    return real(program, count, options);
  }
  if (result != NVRTC_SUCCESS) return result;
  if (has_either(count, options, "-dlto", "--dlink-time-opt"))
    warn_user("kernels that NVRTC compiles with -dlto are not rewritten, and cannot be stalled");
  leave_job(file_at((void *)real), program, count, options);
  return result;
}

// For a program that looks the functions up. It may hold several versions of NVRTC, so each real
// function gets a route of its own.
#define ROUTES(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7)
enum { ROUTE_COUNT = 8 };
static void *creates[ROUTE_COUNT], *compiles[ROUTE_COUNT];

#define ROUTE(n)                                                                                                   \
  static int create_##n(void **program, const char *source, const char *name, int count, Texts headers, Texts names) { \
    return create((Create *)creates[n], program, source, name, count, headers, names);                             \
  }                                                                                                                \
  static int compile_##n(void *program, int count, Texts options) { return compile((Compile *)compiles[n], program, count, options); }
ROUTES(ROUTE)

static void *route_to(void *real, bool is_create) {
#define ROUTE_NAMES(n) {(void *)compile_##n, (void *)create_##n},
  static void *const entries[ROUTE_COUNT][2] = {ROUTES(ROUTE_NAMES)};
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  void **reals = is_create ? creates : compiles;
  pthread_mutex_lock(&lock);
  int n = 0;
  while (n < ROUTE_COUNT && reals[n] && reals[n] != real) n++;
  if (n < ROUTE_COUNT) reals[n] = real;
  pthread_mutex_unlock(&lock);
  return n < ROUTE_COUNT ? entries[n][is_create] : real;
}

static int note_nvrtc(struct dl_phdr_info *library, size_t size, void *file) {
  (void)size;
  if (!strstr(library->dlpi_name, "/libnvrtc") || strstr(library->dlpi_name, "/libnvrtc-builtins")) return 0;
  *(const char **)file = library->dlpi_name;
  return 1;
}

// What the loader would have bound a linked call to. The caller may be a plug-in with its own NVRTC,
// or have been handed the function by one.
static void *bound_to(const char *symbol, const void *caller) {
  void *found = next_dlsym()(RTLD_NEXT, symbol);
  if (!found) found = find_in(file_at(caller), symbol);
  const char *file = "";
  if (!found) dl_iterate_phdr(note_nvrtc, &file);
  return found ? found : find_in(file, symbol);
}

int nvrtcCreateProgram(void **program, const char *source, const char *name, int count, Texts headers, Texts names) {
  return create((Create *)bound_to(CREATE, __builtin_return_address(0)), program, source, name, count, headers, names);
}

int nvrtcCompileProgram(void *program, int count, Texts options) {
  return compile((Compile *)bound_to(COMPILE, __builtin_return_address(0)), program, count, options);
}

__attribute__((noinline)) static void *look_up(void *library, const char *symbol, const void *caller) {
  void *found = next_dlsym()(library, symbol);
  if (is_own(found)) {
    void *of_caller = find_in(file_at(caller), symbol);
    // Asked last, so that `dlerror` says why if NVRTC is not loaded.
    found = of_caller ? of_caller : next_dlsym()(RTLD_NEXT, symbol);
  }
  return found ? route_to(found, equal(symbol, CREATE)) : NULL;
}

// What `dlsym` finds depends on who calls it, so the last line must compile to a jump.
EXPORTED void *dlsym(void *library, const char *symbol) {
  if (library != RTLD_NEXT && (equal(symbol, CREATE) || equal(symbol, COMPILE))) return look_up(library, symbol, __builtin_return_address(0));
  return next_dlsym()(library, symbol);
}
