// NVIDIA's licence forbids changing or saving the kernels of its closed libraries, also those that
// a library compiles as it runs. So whatever such a library compiles or loads is passed on untouched.
#pragma once
#include <dlfcn.h>
#include <execinfo.h>
#include <stdbool.h>
#include <string.h>

static inline bool is_closed_library(const char *path) {
  static const char *const names[] = {"libcublas", "libcudnn",  "libcudss",  "libcufft",    "libcurand",     "libcusolver", "libcusparse", "libcutensor",
                                      "libnpp",    "libnvcomp", "libnvinfer", "libnvjpeg", "libcustatevec", "libnvoptix"};
  const char *slash = strrchr(path, '/'), *file = slash ? slash + 1 : path;
  for (size_t n = 0; n < sizeof names / sizeof *names; n++)
    if (strncmp(file, names[n], strlen(names[n])) == 0) return true;
  return false;
}

// The whole stack counts, since a library may come here through the CUDA runtime.
static inline bool is_called_by_closed_library(void) {
  void *frames[64];
  const int count = backtrace(frames, sizeof frames / sizeof *frames);
  Dl_info found;
  for (int n = 0; n < count; n++)
    if (dladdr(frames[n], &found) && found.dli_fname && is_closed_library(found.dli_fname)) return true;
  return false;
}
