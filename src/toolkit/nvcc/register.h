
// Ends the source that fatbinary makes for a host object, after shim/choice.h. fatbin.rs defines
// the module's key, its listing, and its fat binary for the letter of each build but nvcc's own.
#if __STRESSD_IS_LINKED_LATER
__attribute__((__constructor__)) static void __stressd_announce(void) {
  __stressd_note_loaded(__STRESSD_KEY, (const char *)__stressd_listing, __STRESSD_LISTING_SIZE);
}
#else
static void *__stressd_wrapper_to_register(void *__own) {
  // The mark tells the shim that this build was chosen, and must not be patched. Both lie in one page.
  static struct {
    __fatBinC_Wrapper_t __wrapper;
    const void *__mark;
  } __other __attribute__((__aligned__(32)));
  const char __build = __stressd_wanted_build(__STRESSD_KEY, (const char *)__stressd_listing);
  const unsigned long long *__fatbin = __STRESSD_FATBIN(__build);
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
