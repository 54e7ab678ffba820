// The subscriber of the Sanitizer API, as stressd's own worker links it. See src/worker/closed.rs.
#define _GNU_SOURCE
#include "sanitizer.h"

void stressd_subscribe(const char *library, const char *calls, ChooseSlot *choose, NoteTrouble *note) {
  sanitizer_subscribe(library, calls, choose, note);
}

void stressd_patch_loads(int patches) { sanitizer.patches_loads = patches; }
