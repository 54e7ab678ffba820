// The forms in which a program hands a module to the driver.
#pragma once
#include <elf.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

struct image {
  char *bytes;
  size_t size;
};

// With a zero after it. It has no bytes if the file is absent or empty.
static inline struct image read_image(const char *path) {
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
static inline bool is_text(const char *bytes, size_t size) {
  for (size_t n = 0; n < 4; n++)
    if (n >= size || bytes[n] == 0 || (unsigned char)bytes[n] >= 0x7f) return false;
  return true;
}

static inline bool is_cubin(const char *bytes, size_t size) {
  Elf64_Ehdr head;
  if (size < sizeof head || strncmp(bytes, ELFMAG, SELFMAG) != 0 || bytes[EI_CLASS] != ELFCLASS64) return false;
  memcpy(&head, bytes, sizeof head);
  return head.e_shoff <= size && head.e_phoff <= size;
}
