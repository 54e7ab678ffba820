// Hands the driver a module's rewritten twin in place of the original, so that the program, and any
// cache that it keeps, only ever holds the original.
#include <errno.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "standin.h"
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

static void do_job(uint64_t key, bool is_ptx, struct loader loader, const Word *args) {
  struct path program, job = in_stash(key, "job");
  char sm[16], registers[16];
  snprintf(program.text, sizeof program.text, "%s/stressd-rewrite", stash());
  snprintf(sm, sizeof sm, "%d", capability());
  snprintf(registers, sizeof registers, "%u", register_limit(loader, args));
  char *arguments[] = {program.text, job.text, is_ptx ? "ptx" : "cubin", sm, registers, loader.links ? "link" : "load", NULL};
  pid_t child;
  if (posix_spawn(&child, program.text, NULL, NULL, arguments, environ) != 0) {
    warn_user("the rewriter could not be started, so a module that was compiled at run time cannot be stalled");
    return;
  }
  while (waitpid(child, NULL, 0) < 0 && errno == EINTR) continue;
}

// Sets `twin` to the path of the original's twin, if it can have one.
static bool find_twin(const char *bytes, size_t size, struct loader loader, const Word *args, struct path *twin) {
  const bool is_ptx = is_text(bytes, size);
  if (!is_ptx && !is_cubin(bytes, size)) return false;
  if (is_ptx) size = size == SIZE_MAX ? strlen(bytes) : strnlen(bytes, size);
  const uint64_t key = is_ptx ? key_of(bytes, size) : key_of_cubin(bytes);
  const struct path job = in_stash(key, "job");
  *twin = in_stash(key, "twin");
  if (access(twin->text, F_OK) == 0) return true;
  if (is_ptx && access(job.text, F_OK) != 0) add_job(key, bytes, size);
  if (access(job.text, F_OK) != 0) return false;
  do_job(key, is_ptx, loader, args);
  return true;
}

static CUresult load(Call *real, Word *args, struct loader loader) {
  const char *original = (const char *)args[loader.image];
  if (!stash() || !original) return forward(real, args);
  struct image file = loader.from_file ? read_image(original) : (struct image){0};
  const size_t size = loader.from_file ? file.size : loader.size ? args[loader.size] : SIZE_MAX;
  struct path path;
  const bool has_twin = size > 0 && find_twin(file.bytes ? file.bytes : original, size, loader, args, &path);
  free(file.bytes);
  struct image twin = has_twin ? read_image(path.text) : (struct image){0};
  if (!twin.bytes) return forward(real, args);

  Word swapped[MAX_ARGS];
  memcpy(swapped, args, sizeof swapped);
  swapped[loader.image] = (Word)(loader.from_file ? path.text : twin.bytes);
  if (loader.size) swapped[loader.size] = twin.size + is_text(twin.bytes, twin.size);
  CUresult result = forward(real, swapped);
  if (result != CUDA_SUCCESS || !loader.keeps_image) free(twin.bytes);
  if (result == CUDA_SUCCESS) return result;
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
