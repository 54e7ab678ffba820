
// Ends the source that fatbinary makes for a host object, after shim/choice.h. fatbin.rs defines
// the module's key, its listing, and its fat binary for the letter of each build but nvcc's own.
#if __STRESSD_IS_LINKED_LATER
__attribute__((__constructor__)) static void __stressd_announce(void) {
  __stressd_note_loaded(__STRESSD_KEY, (const char *)__stressd_listing, __STRESSD_LISTING_SIZE);
}
#else
extern long __stressd_lseek(int, long, int) __STRESSD_LIBC("lseek");
extern void *__stressd_mmap(void *, unsigned long, int, int, int, long) __STRESSD_LIBC("mmap");

// The fat binary that the run has in place of this module's, as it does to try a line to paste.
static const unsigned long long *__stressd_replacement(void) {
  const int __file = __stressd_open_in_run("replaced", __STRESSD_KEY, 0), __seek_end = 2, __read_write = 3, __private = 2;
  if (__file < 0) return 0;
  void *__mapped = __stressd_mmap(0, __stressd_lseek(__file, 0, __seek_end), __read_write, __private, __file, 0);
  __stressd_close(__file);
  return __mapped == (void *)-1 ? 0 : (const unsigned long long *)__mapped;
}

static void *__stressd_wrapper_to_register(void *__own) {
  // The mark tells the shim that this build was chosen, and must not be patched. Both lie in one page.
  static struct {
    __fatBinC_Wrapper_t __wrapper;
    const void *__mark;
  } __other __attribute__((__aligned__(32)));
  const char __build = __stressd_wanted_build(__STRESSD_KEY, (const char *)__stressd_listing);
  const unsigned long long *__fatbin = __stressd_replacement();
  if (!__fatbin) __fatbin = __STRESSD_FATBIN(__build);
  __stressd_note_loaded(__STRESSD_KEY, (const char *)__stressd_listing, __STRESSD_LISTING_SIZE);
  if (!__fatbin) return __own;
  __other.__wrapper = *(const __fatBinC_Wrapper_t *)__own;
  __other.__wrapper.data = __fatbin;
  __other.__mark = &__other;
  return &__other;
}
// The constructor that registers this unit's kernels comes later in nvcc's stub.
#define __cudaRegisterFatBinary(__own) __cudaRegisterFatBinary(__stressd_wrapper_to_register(__own))
#endif
