// Has stressd patch a module that comes as machine code.
#define _GNU_SOURCE
#include "patching.h"

#include <errno.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

enum { WRAPPER_MAGIC = 0x466243b1, PAGE_BYTES = 4096 };
static const uint32_t FATBIN_MAGIC = 0xba55ed50;

// What the CUDA runtime passes. With separate compilation, `fatbin` is the linked one.
struct wrapper {
  uint32_t magic, version;
  const char *fatbin;
  const void *parts;
};

struct fatbin_head {
  uint32_t magic;
  uint16_t version, head_bytes;
  uint64_t body_bytes;
};

// A program that `stressd nvcc` built may have chosen its untouched build, and then puts the wrapper's
// address behind it. See src/toolkit/nvcc/register.h.
static bool was_chosen_by_the_program(const char *wrapper) {
  const char *behind = wrapper + sizeof(struct wrapper), *mark = NULL;
  if ((uintptr_t)wrapper % PAGE_BYTES + sizeof(struct wrapper) + sizeof mark <= PAGE_BYTES) memcpy(&mark, behind, sizeof mark);
  return mark == wrapper;
}

static size_t end_of_table(uint64_t at, uint64_t count, uint64_t each) { return at + count * each; }

struct image machine_code_in(const char *bytes, size_t size) {
  struct image found = {(char *)bytes, 0};
  if (size < sizeof(struct wrapper) || is_text(bytes, size) || strnlen(bytes, 4) < 4) return (struct image){0};
  uint32_t magic;
  memcpy(&magic, bytes, sizeof magic);
  if (magic == WRAPPER_MAGIC && size == SIZE_MAX) {
    struct wrapper wrapper;
    memcpy(&wrapper, bytes, sizeof wrapper);
    return wrapper.fatbin && !was_chosen_by_the_program(bytes) ? machine_code_in(wrapper.fatbin, size) : (struct image){0};
  } else if (magic == FATBIN_MAGIC) {
    struct fatbin_head head;
    memcpy(&head, bytes, sizeof head);
    found.size = head.head_bytes + head.body_bytes;
  } else if (is_cubin(bytes, size)) {
    Elf64_Ehdr head;
    memcpy(&head, bytes, sizeof head);
    const size_t sections = end_of_table(head.e_shoff, head.e_shnum, head.e_shentsize);
    const size_t segments = end_of_table(head.e_phoff, head.e_phnum, head.e_phentsize);
    found.size = sections > segments ? sections : segments;
  }
  return found.size > 0 && found.size <= size ? found : (struct image){0};
}

// A file in memory, to be read from its start. It is negative if it cannot be made.
static int file_with(const struct image *content) {
  const int file = memfd_create("stressd", MFD_CLOEXEC);
  for (size_t done = 0; file >= 0 && done < content->size;) {
    const ssize_t written = pwrite(file, content->bytes + done, content->size - done, done);
    if (written <= 0) return close(file), -1;
    done += written;
  }
  return file;
}

void run_stressd(char *const arguments[], const struct image *input) {
  const int file = input ? file_with(input) : -1;
  if (input && file < 0) return;
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  if (input) posix_spawn_file_actions_adddup2(&actions, file, STDIN_FILENO);
  pid_t child;
  if (posix_spawn(&child, arguments[0], &actions, NULL, arguments, environ) == 0)
    while (waitpid(child, NULL, 0) < 0 && errno == EINTR) continue;
  posix_spawn_file_actions_destroy(&actions);
  if (input) close(file);
}

struct path patch(struct image original, uint64_t key, char build, int capability) {
  struct path program, made;
  char sm[16];
  snprintf(sm, sizeof sm, "%d", capability);
  snprintf(program.text, sizeof program.text, "%s/stressd-patch", patched_folder());
  snprintf(made.text, sizeof made.text, "%s/%016llx-%d.%c", patched_folder(), (unsigned long long)key, capability, build);
  if (access(made.text, F_OK) != 0) run_stressd((char *[]){program.text, made.text, sm, NULL}, &original);
  if (access(made.text, F_OK) != 0) warn_user("the patcher failed, so a module that came as machine code cannot be stalled");
  return made;
}
