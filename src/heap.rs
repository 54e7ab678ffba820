//! Keeps the supervisor's memory flat.

/// glibc gives each new thread a heap of its own, up to eight for each core, and each heap keeps its
/// peak. Every episode is built on a new thread, so memory would creep up for minutes. This must
/// come before the first thread.
pub fn share_between_threads() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes two numbers, and sets a limit under the allocator's own lock.
    unsafe {
        nix::libc::mallopt(nix::libc::M_ARENA_MAX, 2);
    }
}
