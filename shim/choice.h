// Asks a run of `stressd exec` which build of a module it wants, and tells it of the module.
// src/target/command/compilers/choice.rs is the other side, and describes the folder.
//
// `stressd nvcc` also puts this text into each host object that it builds. There it follows
// preprocessed C++, so it can include no header and uses only reserved names. Those programs outlive
// releases, so a change to the folder's layout needs a new variable.

#define __STRESSD_LIBC(name) __asm__(name) __attribute__((__visibility__("default")))
extern char *__stressd_getenv(const char *) __STRESSD_LIBC("secure_getenv");
extern int __stressd_openat(int, const char *, int, ...) __STRESSD_LIBC("openat");
extern long __stressd_read(int, void *, unsigned long) __STRESSD_LIBC("read");
extern long __stressd_write(int, const void *, unsigned long) __STRESSD_LIBC("write");
extern int __stressd_close(int) __STRESSD_LIBC("close");

// Opens `name` in the part `part` of the run's folder. It is negative outside a run.
static int __stressd_open_in_run(const char *__part, const char *__name, int __flags) {
  const int __at_fdcwd = -100, __o_cloexec = 02000000;
  const char *__path = __stressd_getenv("STRESSD_BUILDS_V1");
  const int __run = __path ? __stressd_openat(__at_fdcwd, __path, __o_cloexec) : -1;
  if (__run < 0) return -1;
  const int __folder = __stressd_openat(__run, __part, __o_cloexec);
  __stressd_close(__run);
  if (__folder < 0) return -1;
  const int __file = __stressd_openat(__folder, __name, __flags | __o_cloexec, 0600);
  __stressd_close(__folder);
  return __file;
}

// The letter of the build to load, which is one of those in the first line of the module's listing.
static char __stressd_wanted_build(const char *__key, const char *__listing) {
  int __file = __stressd_open_in_run("wanted", __key, 0);
  if (__file < 0) __file = __stressd_open_in_run("wanted", "usual", 0);
  if (__file < 0) return 'a';
  char __wanted = 'a';
  __stressd_read(__file, &__wanted, 1);
  __stressd_close(__file);
  for (; *__listing && *__listing != '\n'; __listing++)
    if (*__listing == __wanted) return __wanted;
  return 'a';
}

// The file is not emptied first: another process may have written the same, and this one may be killed.
static void __stressd_note_loaded(const char *__key, const char *__listing, unsigned long __size) {
  const int __o_wronly = 01, __o_creat = 0100;
  const int __file = __stressd_open_in_run("loaded", __key, __o_wronly | __o_creat);
  if (__file < 0) return;
  __stressd_write(__file, __listing, __size);
  __stressd_close(__file);
}
