// The stash: a folder in which each module that is compiled at run time has its instrumented builds,
// under a key made from the original. src/target/command/compilers/stash.rs describes it.
#pragma once
#include <elf.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct path {
  char text[PATH_MAX];
};

static inline const char *stash(void) { return getenv("STRESSD_STASH"); }

static inline struct path in_stash(uint64_t key, const char *extension) {
  struct path path;
  snprintf(path.text, sizeof path.text, "%s/%016llx.%s", stash(), (unsigned long long)key, extension);
  return path;
}

static inline struct path with_extension(const struct path *path, const char *extension) {
  struct path other = *path;
  char *dot = strrchr(other.text, '.');
  if (dot) snprintf(dot + 1, other.text + sizeof other.text - (dot + 1), "%s", extension);
  return other;
}

// FNV-1a.
static inline uint64_t key_of(const char *bytes, size_t size) {
  uint64_t key = 0xcbf29ce484222325;
  for (size_t n = 0; n < size; n++) key = (key ^ (unsigned char)bytes[n]) * 0x100000001b3;
  return key;
}

// A cubin is loaded with no size. Its tables of sections and segments follow all of its content.
static inline uint64_t key_of_cubin(const char *cubin) {
  Elf64_Ehdr head;
  memcpy(&head, cubin, sizeof head);
  return key_of(cubin, head.e_shoff > head.e_phoff ? head.e_shoff : head.e_phoff);
}

// Where a job is put together. `owner` is an address that no other thread is using for one.
static inline struct path draft_of(const void *owner) {
  char extension[32];
  snprintf(extension, sizeof extension, "draft-%d", (int)getpid());
  return in_stash((uintptr_t)owner, extension);
}

static inline void add_field(FILE *job, char tag, const char *text, size_t size) {
  fputc(tag, job);
  fwrite(text, 1, size, job);
  fputc('\0', job);
}

static inline void add_text(FILE *job, char tag, const char *text) { add_field(job, tag, text, strlen(text)); }

// It replaces an older job, whose source may differ where the code does not.
static inline void publish(const struct path *draft, uint64_t key) {
  const struct path job = in_stash(key, "job"), copy = draft_of(draft);
  if (link(draft->text, copy.text) == 0) rename(copy.text, job.text);
  unlink(copy.text);
}

// The stash outlives a hunt, so each hunt has a folder of its own for what its user must be told.
static inline bool among_warnings(const char *name, struct path *path) {
  const char *folder = getenv("STRESSD_WARNINGS");
  return folder && snprintf(path->text, sizeof path->text, "%s/%s", folder, name) < PATH_MAX;
}

static inline void warn_user(const char *message) {
  struct path path;
  const int file = among_warnings("hunt", &path) ? open(path.text, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600) : -1;
  if (file < 0) return;
  dprintf(file, "%s\n", message);
  close(file);
}
