// NVIDIA's Sanitizer API puts a call of one of these functions before each instruction of its kind.
// They hold no barrier, fence or atomic, so they add no ordering between warps. Nothing in them is volatile,
// since that would have a warp yield to its other lanes at every call.
typedef unsigned long long Word;

// `cargo test abi::header` writes the fields of these two.
// Who stalls in one launch. Rows of two entries follow it, and CTA `n` has the row `n % rows`.
struct Slot {
  Word state;
  Word mailbox;
  unsigned short rows;
  unsigned short launch;
  unsigned bytes_to_rows;
  unsigned beat_ns;
  unsigned force_after_beats;
  unsigned tracks;
  unsigned drains;
  Word marks;
};
// `site` is one more than the instruction's place in its kernel, and `warps` is a mask.
struct alignas(16) Entry {
  unsigned short site;
  unsigned short index;
  unsigned warps;
  unsigned ns;
  unsigned short skipped_visits;
  unsigned short visits;
};
static_assert(sizeof(Slot) == SLOT_BYTES && 2 * sizeof(Word) == SLOT_ROWS_AT && sizeof(Entry) == ENTRY_BYTES, "");

// A launch with no stalls tells the host which instructions it has come to.
__device__ __forceinline__ void survey(const Slot* slot, unsigned place, unsigned kind) {
  unsigned char* const seen = (unsigned char*)slot->state + place;
  if (*seen) return;
  *seen = kind;
  ((unsigned char*)slot->mailbox)[MAILBOX_SURVEY + place] = kind;
}

// A call keeps no registers, so the count lies in memory. It goes by the warp's place on the GPU, which no other has.
__device__ __forceinline__ unsigned count_visit(const Slot* slot, unsigned cta, unsigned warp) {
  unsigned sm, seat;
  Word grid;
  asm("mov.u32 %0, %%smid; mov.u32 %1, %%warpid; mov.u64 %2, %%gridid;" : "=r"(sm), "=r"(seat), "=l"(grid));
  Word* const counter = (Word*)(slot->state + PLACES) + (64 * sm + seat) % VISIT_COUNTERS;
  const unsigned owner = (unsigned(grid) * 0x9e3779b1u + slot->launch) * 0x85ebca6bu + 32 * cta + warp;
  const Word before = *counter;
  const unsigned visit = before >> 32 == owner ? unsigned(before) : 0;
  *counter = Word(owner) << 32 | (visit + 1);
  return visit;
}

// `data` has the slot's address in its low 48 bits, and the place of the kernel's start above them.
__device__ __forceinline__ void stall(Word data, Word pc, unsigned kind) {
  const Slot* const slot = (const Slot*)(data << 16 >> 16);
  if (!slot) return;
  const unsigned place = (unsigned(pc / 16) - unsigned(data >> 48)) % PLACES, rows = slot->rows;
  if (!rows) return survey(slot, place, kind);
  const unsigned cta = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const unsigned warp = ((threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x) / 32;
  const Entry* entry = (const Entry*)((const char*)slot + slot->bytes_to_rows) + 2 * (cta % rows);
  if (!(entry->warps >> warp & 1)) entry++;
  if (entry->site != place + 1 || !(entry->warps >> warp & 1)) return;
  if (count_visit(slot, cta, warp) - entry->skipped_visits >= entry->visits) return;
  __nanosleep(entry->ns);
  ((unsigned*)(slot->mailbox + MAILBOX_STALLED))[slot->launch % PLANS] = slot->launch + 1;
  ((unsigned char*)slot->mailbox)[MAILBOX_FIRED + entry->index] = 1;
}

// The numbers and the parameters are those of sanitizer_patching.h. Bit 1 of `flags` says that an access writes.
#define CALL(kind, flags, ...) \
  extern "C" __device__ __noinline__ int stall_at_##kind(__VA_ARGS__) { return stall(Word(data), pc, kind | (flags & 2 ? WRITES : 0)), 0; }
CALL(3, flags, void* data, Word pc, void*, unsigned, unsigned flags, const void*)
CALL(4, flags, void* data, Word pc, void*, unsigned, unsigned flags, const void*)
CALL(6, 0, void* data, Word pc, unsigned, unsigned, unsigned)
CALL(13, 0, void* data, Word pc, void*, unsigned, unsigned)
CALL(14, 0, void* data, Word pc, void*, unsigned, unsigned)
CALL(16, 0, void* data, Word pc, unsigned)
CALL(17, flags, void* data, Word pc, void*, unsigned, unsigned flags, const void*)
CALL(19, flags, void* data, Word pc, unsigned, unsigned, unsigned flags, unsigned, const void*)
CALL(21, 0, void* data, Word pc)
CALL(22, 0, void* data, Word pc)
CALL(24, 0, void* data, Word pc, unsigned, unsigned)
CALL(25, 0, void* data, Word pc, unsigned)
CALL(30, 0, void* data, Word pc, Word, unsigned, unsigned, unsigned, unsigned)
