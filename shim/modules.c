// Hands the driver the build of a module that this run wants in place of the original, so that the
// program, and any cache that it keeps, only ever holds the original.
#define _GNU_SOURCE
#include <errno.h>

#include "capturing.h"
#include "choice.h"
#include "closed.h"
#include "image.h"
#include "patching.h"
#include "shim.h"
#include "stash.h"

enum { CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76 };
enum { CU_JIT_MAX_REGISTERS = 0 };

// Which of a call's arguments are what. 0 means that it has no such argument.
struct loader {
  int image, size, option_count, options;
  bool from_file, links;
  // The driver may go on reading a library's image.
  bool is_library;
};

static int capability_of(int device) {
  int major = 0, minor = 0;
  DRIVER_CALL(cuDeviceGetAttribute, (Word)&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  DRIVER_CALL(cuDeviceGetAttribute, (Word)&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  return 10 * major + minor;
}

// Of the current GPU, or else the first.
static int capability(void) {
  int device = 0;
  DRIVER_CALL(cuCtxGetDevice, (Word)&device);
  return capability_of(device);
}

// A library is loaded for every GPU, and the build that takes its place is for one kind.
static bool are_gpus_alike(void) {
  int count = 0;
  DRIVER_CALL(cuDeviceGetCount, (Word)&count);
  for (int device = 1; device < count; device++)
    if (capability_of(device) != capability_of(0)) return false;
  return true;
}

static unsigned register_limit(struct loader loader, const Word *args) {
  const int *options = (const int *)args[loader.options];
  const Word *values = (const Word *)args[loader.options + 1];
  for (unsigned n = 0; loader.options && options && values && n < (unsigned)args[loader.option_count]; n++)
    if (options[n] == CU_JIT_MAX_REGISTERS) return values[n];
  return 0;
}

// For PTX that no compiler of this run is known to have made.
static void add_job(uint64_t key, const char *ptx, size_t size) {
  const struct path draft = draft_of(&key);
  FILE *job = fopen(draft.text, "we");
  if (!job) return;
  add_field(job, 'p', ptx, size);
  if (fclose(job) == 0) publish(&draft, key);
  unlink(draft.text);
}

// Returns the name in the stash of what the job gives, and has that made if it is not there. The same
// original gets other instrumented builds from another source text, for another GPU or under another register limit.
static uint64_t do_job(uint64_t key, bool is_ptx, struct loader loader, const Word *args) {
  struct path program, job = in_stash(key, "job");
  struct image fields = read_image(job.text);
  if (!fields.bytes) return key;
  char sm[16], registers[16], all[96];
  char *form = is_ptx ? "ptx" : "cubin", *purpose = loader.links ? "link" : "load";
  snprintf(sm, sizeof sm, "%d", is_ptx ? capability() : 0);
  snprintf(registers, sizeof registers, "%u", register_limit(loader, args));
  snprintf(all, sizeof all, "%llx %s %s %s %s", (unsigned long long)key_of(fields.bytes, fields.size), form, sm, registers, purpose);
  free(fields.bytes);
  const uint64_t name = key_of(all, strlen(all));
  struct path listing = in_stash(name, "listing");
  if (access(listing.text, F_OK) == 0) return name;

  snprintf(program.text, sizeof program.text, "%s/stressd-rewrite", stash());
  char *arguments[] = {program.text, job.text, listing.text, form, sm, registers, purpose, NULL};
  run_stressd(arguments, NULL);
  if (access(listing.text, F_OK) != 0) warn_user("the rewriter failed, so a module that was compiled at run time cannot be stalled");
  return name;
}

// What the stash has of an original. Its listing has no bytes if it has no instrumented builds.
struct module {
  char key[17];
  // The file of each build is named like this, with another extension.
  struct path path;
  struct image listing;
};

// Its compile may have been in an earlier hunt.
static void repeat_warnings(uint64_t name) {
  const struct path warnings = in_stash(name, "warnings");
  const char *file_name = strrchr(warnings.text, '/');
  struct path link;
  if (file_name && access(warnings.text, F_OK) == 0 && among_warnings(file_name + 1, &link) && symlink(warnings.text, link.text) != 0 &&
      errno != EEXIST)
    warn_user("a module that was compiled at run time can be stalled at fewer places than usual, and the reason could not be saved");
}

static struct module find_module(const char *bytes, size_t size, struct loader loader, const Word *args) {
  struct module module = {0};
  const bool is_ptx = is_text(bytes, size);
  if (!is_ptx && !is_cubin(bytes, size)) return module;
  if (is_ptx) size = size == SIZE_MAX ? strlen(bytes) : strnlen(bytes, size);
  const uint64_t key = is_ptx ? key_of(bytes, size) : key_of_cubin(bytes);
  const struct path job = in_stash(key, "job");
  if (is_ptx && access(job.text, F_OK) != 0 && !has_closed_kernel(bytes, size)) add_job(key, bytes, size);
  snprintf(module.key, sizeof module.key, "%016llx", (unsigned long long)key);
  const uint64_t name = do_job(key, is_ptx, loader, args);
  module.path = in_stash(name, "listing");
  module.listing = read_image(module.path.text);
  repeat_warnings(name);
  return module;
}

// For a cubin or a fat binary that the stash has nothing of.
static struct module find_patched(const char *bytes, size_t size, struct loader loader, const Word *args) {
  struct module module = {0};
  const struct image original = patched_folder() && !loader.links ? machine_code_in(bytes, size) : (struct image){0};
  if (!original.bytes || lies_in_closed_library(original.bytes)) return module;
  if (loader.is_library && !are_gpus_alike()) {
    warn_user("machine code is not patched while the command sees GPUs of several kinds: choose one with --gpu");
    return module;
  }
  const uint64_t key = key_of(original.bytes, original.size);
  snprintf(module.key, sizeof module.key, "%016llx", (unsigned long long)key);
  const struct path made = patch(original, key, __stressd_wanted_build(module.key, "asu"), capability()), of_ptx = with_extension(&made, "ptx");
  const struct image ptx = read_image(of_ptx.text);
  if (ptx.bytes) {
    module = find_module(ptx.bytes, ptx.size, loader, args);
    free(ptx.bytes);
    return module;
  }
  module.path = with_extension(&made, "listing");
  module.listing = read_image(module.path.text);
  return module;
}

static CUresult load_build(Call *real, const Word *args, struct loader loader, const struct path *path) {
  struct image instrumented = read_image(path->text);
  if (!instrumented.bytes) return CUDA_ERROR_NOT_FOUND;
  Word swapped[MAX_ARGS];
  memcpy(swapped, args, sizeof swapped);
  swapped[loader.image] = (Word)(loader.from_file ? path->text : instrumented.bytes);
  if (loader.size) swapped[loader.size] = instrumented.size + is_text(instrumented.bytes, instrumented.size);
  const CUresult result = forward(real, swapped);
  if (result != CUDA_SUCCESS || !loader.is_library || loader.from_file) free(instrumented.bytes);
  return result;
}

// `build` gets the file of the one that the driver has taken, unless that is the original.
static CUresult load_wanted_build(Call *real, Word *args, struct loader loader, struct image original, struct path *build) {
  struct module module = find_module(original.bytes, original.size, loader, args);
  if (!module.listing.bytes) module = find_patched(original.bytes, original.size, loader, args);
  if (!module.listing.bytes) return forward(real, args);

  const char letter[] = {__stressd_wanted_build(module.key, module.listing.bytes), 0};
  const struct path instrumented = with_extension(&module.path, letter);
  const bool is_untouched = *letter == 'u';
  CUresult result = is_untouched ? forward(real, args) : load_build(real, args, loader, &instrumented);
  if (result == CUDA_SUCCESS) __stressd_note_loaded(module.key, module.listing.bytes, module.listing.size);
  if (result == CUDA_SUCCESS && !is_untouched) *build = instrumented;
  free(module.listing.bytes);
  if (result == CUDA_SUCCESS || is_untouched) return result;
  result = forward(real, args);
  if (result == CUDA_SUCCESS) warn_user("the driver refused a rewritten module, so the original runs, and cannot be stalled");
  return result;
}

static CUresult load(Call *real, Word *args, struct loader loader) {
  char *given = (char *)args[loader.image];
  struct image original = {0};
  if (stash() && given && !is_called_by_closed_library() && !(loader.from_file ? is_closed_library(given) : lies_in_closed_library(given)))
    original = loader.from_file ? read_image(given) : (struct image){given, loader.size ? args[loader.size] : SIZE_MAX};
  struct path build = {""};
  const CUresult result = original.size ? load_wanted_build(real, args, loader, original, &build) : forward(real, args);
  if (result == CUDA_SUCCESS && !loader.links && is_capturing_launches()) keep_module(*(const Word *)args[0], original.bytes, original.size, &build);
  if (loader.from_file) free(original.bytes);
  return result;
}

CUresult load_data(Call *real, Word *args) { return load(real, args, (struct loader){.image = 1}); }

CUresult load_data_with_options(Call *real, Word *args) {
  return load(real, args, (struct loader){.image = 1, .option_count = 2, .options = 3});
}

CUresult load_library(Call *real, Word *args) {
  return load(real, args, (struct loader){.image = 1, .option_count = 4, .options = 2, .is_library = true});
}

CUresult load_file(Call *real, Word *args) { return load(real, args, (struct loader){.image = 1, .from_file = true}); }

CUresult load_library_file(Call *real, Word *args) { return load(real, args, (struct loader){.image = 1, .from_file = true, .is_library = true}); }

CUresult link_data(Call *real, Word *args) {
  return load(real, args, (struct loader){.image = 2, .size = 3, .option_count = 5, .options = 6, .links = true});
}

CUresult link_file(Call *real, Word *args) {
  return load(real, args, (struct loader){.image = 2, .option_count = 3, .options = 4, .from_file = true, .links = true});
}
