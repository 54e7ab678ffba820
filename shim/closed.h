// NVIDIA's licence forbids changing or saving the kernels of its closed libraries, also those that
// a library compiles as it runs. So whatever such a library compiles or loads is passed on untouched.
#pragma once
#include <dlfcn.h>
#include <execinfo.h>
#include <stdbool.h>
#include <string.h>

#include "abi.h"

static inline bool is_closed_library(const char *path) {
  static const char *const names[] = {CLOSED_LIBRARIES};
  const char *slash = strrchr(path, '/'), *file = slash ? slash + 1 : path;
  for (size_t n = 0; n < sizeof names / sizeof *names; n++)
    if (strncmp(file, names[n], strlen(names[n])) == 0) return true;
  return false;
}

static inline bool lies_in_closed_library(const void *address) {
  Dl_info found;
  return dladdr(address, &found) && found.dli_fname && is_closed_library(found.dli_fname);
}

// The whole stack counts, since a library may come here through the CUDA runtime.
static inline bool is_called_by_closed_library(void) {
  void *frames[64];
  const int count = backtrace(frames, sizeof frames / sizeof *frames);
  for (int n = 0; n < count; n++)
    if (lies_in_closed_library(frames[n])) return true;
  return false;
}

// Only the lines that begin a kernel count, since any PTX may name the headers that it came from.
static inline bool has_closed_kernel(const char *ptx, size_t size) {
  static const char *const marks[] = {CLOSED_KERNEL_MARKS};
  const char *end = ptx + size;
  for (const char *entry = ptx; (entry = memmem(entry, end - entry, ".entry", strlen(".entry"))); entry++) {
    const char *line_end = memchr(entry, '\n', end - entry) ?: end;
    for (size_t n = 0; n < sizeof marks / sizeof *marks; n++)
      if (memmem(entry, line_end - entry, marks[n], strlen(marks[n]))) return true;
  }
  return false;
}
