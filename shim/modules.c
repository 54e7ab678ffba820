// Hands the driver the build of a module that this run wants in place of the original, so that the
// program, and any cache that it keeps, only ever holds the original.
#define _GNU_SOURCE
#include <errno.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "choice.h"
#include "closed.h"
#include "shim.h"
#include "stash.h"

enum { CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76 };
enum { CU_JIT_MAX_REGISTERS = 0 };
extern char **environ;

// Which of a call's arguments are what. 0 means that it has no such argument.
struct loader {
  int image, size, option_count, options;
  bool from_file, links;
  // The driver may go on reading a library's image.
  bool keeps_image;
};

struct image {
  char *bytes;
  size_t size;
};

// With a zero after it. It has no bytes if the file is absent or empty.
static struct image read_image(const char *path) {
  struct stat status;
  struct image image = {0};
  FILE *file = stat(path, &status) == 0 && S_ISREG(status.st_mode) && status.st_size > 0 ? fopen(path, "re") : NULL;
  if (!file) return image;
  image.bytes = calloc(1, status.st_size + 1);
  if (image.bytes) image.size = fread(image.bytes, 1, status.st_size, file);
  fclose(file);
  return image;
}

// Each kind of fat binary has a byte in its magic number that is not ASCII.
static bool is_text(const char *bytes, size_t size) {
  for (size_t n = 0; n < 4; n++)
    if (n >= size || bytes[n] == 0 || (unsigned char)bytes[n] >= 0x7f) return false;
  return true;
}

static bool is_cubin(const char *bytes, size_t size) {
  Elf64_Ehdr head;
  if (size < sizeof head || strncmp(bytes, ELFMAG, SELFMAG) != 0 || bytes[EI_CLASS] != ELFCLASS64) return false;
  memcpy(&head, bytes, sizeof head);
  return head.e_shoff <= size && head.e_phoff <= size;
}

// Of the current GPU, or else the first.
static int capability(void) {
  int device = 0, major = 0, minor = 0;
  DRIVER_CALL(cuCtxGetDevice, (Word)&device);
  DRIVER_CALL(cuDeviceGetAttribute, (Word)&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  DRIVER_CALL(cuDeviceGetAttribute, (Word)&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  return 10 * major + minor;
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
  pid_t child;
  if (posix_spawn(&child, program.text, NULL, NULL, arguments, environ) == 0)
    while (waitpid(child, NULL, 0) < 0 && errno == EINTR) continue;
  if (access(listing.text, F_OK) != 0) warn_user("the rewriter failed, so a module that was compiled at run time cannot be stalled");
  return name;
}

// What the stash has of an original. Its listing has no bytes if it has no instrumented builds.
struct module {
  char key[17];
  uint64_t name;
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
  if (is_ptx && access(job.text, F_OK) != 0) add_job(key, bytes, size);
  snprintf(module.key, sizeof module.key, "%016llx", (unsigned long long)key);
  module.name = do_job(key, is_ptx, loader, args);
  const struct path listing = in_stash(module.name, "listing");
  module.listing = read_image(listing.text);
  repeat_warnings(module.name);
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
  if (result != CUDA_SUCCESS || !loader.keeps_image) free(instrumented.bytes);
  return result;
}

static CUresult load(Call *real, Word *args, struct loader loader) {
  const char *original = (const char *)args[loader.image];
  if (!stash() || !original || is_called_by_closed_library()) return forward(real, args);
  struct image file = loader.from_file ? read_image(original) : (struct image){0};
  const size_t size = loader.from_file ? file.size : loader.size ? args[loader.size] : SIZE_MAX;
  const struct module module = size > 0 ? find_module(file.bytes ? file.bytes : original, size, loader, args) : (struct module){0};
  free(file.bytes);
  if (!module.listing.bytes) return forward(real, args);

  const char build[] = {__stressd_wanted_build(module.key, module.listing.bytes), 0};
  const struct path instrumented = in_stash(module.name, build);
  const bool is_untouched = *build == 'u';
  CUresult result = is_untouched ? forward(real, args) : load_build(real, args, loader, &instrumented);
  if (result == CUDA_SUCCESS) __stressd_note_loaded(module.key, module.listing.bytes, module.listing.size);
  free(module.listing.bytes);
  if (result == CUDA_SUCCESS || is_untouched) return result;
  result = forward(real, args);
  if (result == CUDA_SUCCESS) warn_user("the driver refused a rewritten module, so the original runs, and cannot be stalled");
  return result;
}

CUresult load_data(Call *real, Word *args) { return load(real, args, (struct loader){.image = 1}); }

CUresult load_data_with_options(Call *real, Word *args) {
  return load(real, args, (struct loader){.image = 1, .option_count = 2, .options = 3});
}

CUresult load_library(Call *real, Word *args) {
  return load(real, args, (struct loader){.image = 1, .option_count = 4, .options = 2, .keeps_image = true});
}

CUresult load_file(Call *real, Word *args) { return load(real, args, (struct loader){.image = 1, .from_file = true}); }

CUresult link_data(Call *real, Word *args) {
  return load(real, args, (struct loader){.image = 2, .size = 3, .option_count = 5, .options = 6, .links = true});
}

CUresult link_file(Call *real, Word *args) {
  return load(real, args, (struct loader){.image = 2, .option_count = 3, .options = 4, .from_file = true, .links = true});
}
