// src/target/command/compilers/patching.rs describes the folder of patched modules.
#pragma once
#include "image.h"
#include "stash.h"

static inline const char *patched_folder(void) { return getenv("STRESSD_PATCHED"); }

// The cubin or the fat binary that this image is or points to. It has no bytes if there is none to patch.
struct image machine_code_in(const char *bytes, size_t size);
// Has this build made unless it is there, and returns its file.
struct path patch(struct image original, uint64_t key, char build, int capability);
// Waits for it. `input` may be null.
void run_stressd(char *const arguments[], const struct image *input);
