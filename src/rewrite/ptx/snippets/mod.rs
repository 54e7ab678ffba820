//! The PTX that the rewriter inserts. `abi` describes the memory that it reads and writes.
//!
//! None of it holds a barrier, a fence, an atomic that orders, a call or an exit: the first three would
//! add synchronisation, and the last two make ptxas serialise wgmma.

pub mod recording;

use std::ops::Range;

use const_format::formatcp;

use recording::Recorder;

use crate::abi::SiteId;
use crate::abi::mailbox::{
    CLOSE_SITES, MAILBOX_FIRED, MAILBOX_FORCED, MAILBOX_RECORDS, MAILBOX_STALLED, RECORD_BYTES,
    RECORDS, STATE_CLOSE, STATE_FORCED, STATE_VISITS, VISIT_COUNTERS,
};
use crate::abi::slot::{
    BEAT_AT, DRAINS_AT, ENTRY_BYTES, FORCE_AFTER_AT, LAUNCH_AT, MAILBOX_AT, MARKS_AT, PLANS,
    RING_SLOTS, ROW_BYTES, ROWS_AT, UNNUMBERED,
};
use crate::abi::table::{SITE_BASE, SLOTS, STARTED, WINDOW};

/// A failed try looks at nothing but the clock until its wait is this old.
const QUIET_NS: u32 = 32_768;

/// Where a function finds its launch's slot.
#[derive(Clone, Copy)]
pub struct SlotFrom<'a> {
    /// It holds the slot once an entry's prologue has found it.
    pub ring: &'a str,
    pub table: &'a str,
}

/// The scratch registers of one snippet; each snippet is a scope of its own.
pub const SCRATCH: &str = "
    .reg .pred sd_p, sd_q;
    .reg .b32 sd_cta, sd_warp, sd_rows, sd_offset, sd_a, sd_b, sd_c, sd_d, sd_e<8>;
    .reg .b64 sd_slot, sd_state, sd_mail, sd_ring, sd_at;";

/// Sets `sd_cta` and `sd_warp`. `%warpid` would not do: it names a hardware slot and can change.
pub const WHO: &str = "
    mov.u32 sd_a, %ctaid.z; mov.u32 sd_b, %nctaid.y; mov.u32 sd_c, %ctaid.y;
    mad.lo.u32 sd_a, sd_a, sd_b, sd_c;
    mov.u32 sd_b, %nctaid.x; mov.u32 sd_c, %ctaid.x;
    mad.lo.u32 sd_cta, sd_a, sd_b, sd_c;
    mov.u32 sd_a, %tid.z; mov.u32 sd_b, %ntid.y; mov.u32 sd_c, %tid.y;
    mad.lo.u32 sd_a, sd_a, sd_b, sd_c;
    mov.u32 sd_b, %ntid.x; mov.u32 sd_c, %tid.x;
    mad.lo.u32 sd_warp, sd_a, sd_b, sd_c;
    shr.u32 sd_warp, sd_warp, 5;";

/// Loads this warp's entry into `sd_e0`, `sd_e2` and `sd_e3`; `sd_q` says whether it has one.
pub const ENTRY: &str = formatcp!("
    rem.u32 sd_a, sd_cta, sd_rows;
    mad.lo.u32 sd_a, sd_a, {ROW_BYTES}, sd_offset;
    cvt.u64.u32 sd_at, sd_a; add.u64 sd_at, sd_at, sd_slot;
    ld.global.v4.u32 {{sd_e0, sd_e1, sd_e2, sd_e3}}, [sd_at];
    ld.global.v4.u32 {{sd_e4, sd_e5, sd_e6, sd_e7}}, [sd_at+{ENTRY_BYTES}];
    shl.b32 sd_a, 1, sd_warp;
    and.b32 sd_b, sd_e1, sd_a; setp.ne.u32 sd_q, sd_b, 0;
    selp.b32 sd_e0, sd_e0, sd_e4, sd_q; selp.b32 sd_e2, sd_e2, sd_e6, sd_q; selp.b32 sd_e3, sd_e3, sd_e7, sd_q;
    and.b32 sd_b, sd_e5, sd_a; setp.ne.or.u32 sd_q, sd_b, 0, sd_q;");

/// Loads the header's addresses, its `rows | launch << 16` and its offset.
pub const HEADER: &str = formatcp!(
    "
    ld.global.v2.u64 {{sd_state, sd_mail}}, [sd_slot];
    ld.global.v2.u32 {{sd_rows, sd_offset}}, [sd_slot+{ROWS_AT}];"
);

/// An entry's own ring has a second lap, for [`claim`].
pub fn ring(linkage: &str, name: &str, laps: usize) -> String {
    format!("\n{linkage}.global .align 8 .u64 {name}[{}];", laps * RING_SLOTS)
}

/// Sets `sd_at` to this launch's place in the ring.
fn ring_place(ring: &str) -> String {
    format!(
        "
    mov.u64 sd_at, %gridid; and.b64 sd_at, sd_at, {mask};
    mov.u64 sd_ring, {ring}; mad.lo.u64 sd_at, sd_at, 8, sd_ring;",
        mask = RING_SLOTS - 1
    )
}

/// Sets `sd_slot`.
pub fn slot(from: SlotFrom) -> String {
    ring_place(from.ring) + "\n    ld.global.u64 sd_slot, [sd_at];"
}

/// Sets `sd_slot` by the launch's number, which the host cannot pass, and stores it in the ring.
///
/// The first warp to come claims the count of launches so far for its `%gridid`, and the others read
/// that claim. Only then does the launch's first thread count it. No warp waits for another. Replays
/// of a graph may share their `%gridid`, so that thread also renews the claim. Where no launch has a
/// slot of its own, the number does not matter and nothing is claimed.
pub fn claim(SlotFrom { ring, table }: SlotFrom) -> String {
    let (place, claim) = (ring_place(ring), 8 * RING_SLOTS);
    format!(
        "
    .reg .b64 sd_old, sd_new;
    ld.global.u64 sd_slot, [{table}+{SLOTS}];
    ld.global.v2.u32 {{sd_e4, sd_e5}}, [{table}+{WINDOW}]; ld.global.u32 sd_e6, [{table}+{WINDOW}+8];{place}
    setp.eq.u64 sd_p, sd_slot, 0; @sd_p bra.uni sd_claimed;
    mov.u64 sd_new, %gridid; cvt.u32.u64 sd_e2, sd_new; or.b32 sd_e2, sd_e2, 1;
    mov.u32 sd_e0, 0; setp.eq.u32 sd_p, sd_e5, 0; @sd_p bra.uni sd_agreed;
    ld.volatile.global.u64 sd_old, [sd_at+{claim}]; mov.b64 {{sd_e0, sd_e1}}, sd_old;
    setp.eq.u32 sd_p, sd_e1, sd_e2; @sd_p bra.uni sd_agreed;
    ld.volatile.global.u32 sd_e0, [{table}+{STARTED}]; mov.b64 sd_new, {{sd_e0, sd_e2}};
    mov.u32 sd_a, %laneid; setp.eq.u32 sd_q, sd_a, 0; mov.b64 sd_mail, sd_old;
    @sd_q atom.global.cas.b64 sd_mail, [sd_at+{claim}], sd_old, sd_new;
    setp.eq.u64 sd_p, sd_mail, sd_old; cvt.u32.u64 sd_a, sd_mail; selp.b32 sd_e0, sd_e0, sd_a, sd_p;
    shfl.sync.idx.b32 sd_e0, sd_e0, 0, 31, -1;
    sd_agreed:
    sub.u32 sd_a, sd_e0, sd_e4; setp.lt.u32 sd_p, sd_a, sd_e5;
    and.b32 sd_a, sd_e0, {mask}; selp.b32 sd_a, sd_a, {PLANS}, sd_p;
    mad.wide.u32 sd_slot, sd_a, sd_e6, sd_slot; st.global.u64 [sd_at], sd_slot;
    sd_claimed:",
        mask = PLANS - 1
    )
}

/// The launch's first thread counts it, and tells the host that it has started. In that thread `sd_p`
/// is then set, and `sd_a` is the count.
pub fn count_launch(SlotFrom { ring, table }: SlotFrom) -> String {
    let (place, claim) = (ring_place(ring), 8 * RING_SLOTS);
    format!(
        "
    mov.u32 sd_a, %laneid; or.b32 sd_a, sd_a, sd_cta; or.b32 sd_a, sd_a, sd_warp; setp.eq.u32 sd_p, sd_a, 0;
    mov.u32 sd_a, 0; @sd_p atom.global.add.u32 sd_a, [{table}+{STARTED}], 1;{place}
    mov.b64 sd_new, {{sd_a, sd_e2}}; @sd_p st.volatile.global.u64 [sd_at+{claim}], sd_new;
    add.u32 sd_a, sd_a, 1; @sd_p st.volatile.global.u32 [sd_mail], sd_a;"
    )
}

/// Sets `sd_at` to this warp's visit counter, and `sd_b` to the launch's tag for it.
fn visit_counter() -> String {
    format!(
        "
    mad.lo.u32 sd_a, sd_cta, 33, sd_warp; and.b32 sd_a, sd_a, {mask};
    mad.wide.u32 sd_at, sd_a, 4, sd_state;
    mov.u64 sd_mail, %gridid; cvt.u32.u64 sd_b, sd_mail;
    mad.lo.u32 sd_b, sd_b, 40503, sd_cta; and.b32 sd_b, sd_b, 32767; or.b32 sd_b, sd_b, 32768;",
        mask = VISIT_COUNTERS - 1
    )
}

/// What the prologue and epilogue of one function need to know.
pub struct Function<'a> {
    pub slot: SlotFrom<'a>,
    pub is_entry: bool,
    pub sites: Range<SiteId>,
    /// The ring that an entry passes its slot on through, to `.func`s.
    pub publishes_to: Option<&'a str>,
    pub recorder: Option<Recorder<'a>>,
}

/// Loads the warp's stall into registers, once. In a burst, a launch that starts after a fuse has
/// blown gets none, so that a chain of slow waits drains.
pub fn prologue(function: &Function) -> String {
    let (slot, announce) = match function.is_entry {
        true => (claim(function.slot), count_launch(function.slot)),
        false => (slot(function.slot), String::new()),
    };
    let publish = function
        .publishes_to
        .map(|ring| ring_place(ring) + "\n    st.global.u64 [sd_at], sd_slot;");
    let publish = publish.unwrap_or_default();
    let rebase = rebase(function.slot, "sub");
    let (resume, uniform) = match function.is_entry {
        true => (String::new(), UNIFORM),
        false => (visit_counter() + &resume_visits(), ""),
    };
    let track = function.recorder.map(Recorder::prologue).unwrap_or_default();
    let (first, sites) = (function.sites.start, function.sites.len());
    format!(
        "
    .reg .b32 sd_site, sd_visit, sd_count, sd_ns, sd_since, sd_beats;
    {{ // stressd: prologue{SCRATCH}
    mov.u32 sd_site, 0; mov.u32 sd_visit, -1; mov.u32 sd_count, 0; mov.u32 sd_ns, 0;{slot}{publish}
    setp.eq.u64 sd_p, sd_slot, 0; @sd_p bra.uni sd_done;{HEADER}{WHO}{announce}
    and.b32 sd_rows, sd_rows, 65535; setp.eq.u32 sd_p, sd_rows, 0; @sd_p bra.uni sd_done;
    ld.global.u32 sd_c, [sd_slot+{DRAINS_AT}]; ld.volatile.global.u32 sd_d, [sd_state];{ENTRY}
    and.b32 sd_d, sd_d, sd_c;
    and.b32 sd_e0, sd_e0, 65535;{rebase} sub.u32 sd_a, sd_e0, {first};
    setp.lt.and.u32 sd_q, sd_a, {sites}, sd_q; setp.eq.and.u32 sd_q, sd_d, 0, sd_q;
    selp.b32 sd_site, sd_e0, 0, sd_q; mov.u32 sd_ns, sd_e2;
    shr.u32 sd_a, sd_e3, 16; selp.b32 sd_count, sd_a, 0, sd_q;
    and.b32 sd_a, sd_e3, 65535; not.b32 sd_visit, sd_a;{resume}
    sd_done:{uniform}
    }}
{track}"
    )
}

/// Adds the base of the function's site numbers to `sd_e0`, or subtracts it.
pub fn rebase(from: SlotFrom, operation: &str) -> String {
    let table = from.table;
    format!(" ld.global.u32 sd_a, [{table}+{SITE_BASE}]; {operation}.u32 sd_e0, sd_e0, sd_a;")
}

/// A warp's lanes hold the same stall already, and are together at the start of a kernel. This
/// only lets ptxas know, so that it takes no site for a place where a warp can split.
const UNIFORM: &str = "
    shfl.sync.idx.b32 sd_site, sd_site, 0, 31, -1; shfl.sync.idx.b32 sd_visit, sd_visit, 0, 31, -1;
    shfl.sync.idx.b32 sd_count, sd_count, 0, 31, -1; shfl.sync.idx.b32 sd_ns, sd_ns, 0, 31, -1;";

fn resume_visits() -> String {
    format!(
        "
    mov.u32 sd_c, 0; @sd_q ld.volatile.global.u32 sd_c, [sd_at+{STATE_VISITS}];
    shr.u32 sd_d, sd_c, 16; setp.eq.u32 sd_p, sd_d, sd_b;
    and.b32 sd_c, sd_c, 65535; @sd_p add.u32 sd_visit, sd_visit, sd_c;"
    )
}

/// Before each return: says that the stall fired. It finds its entry again, since keeping the
/// address would cost every kernel two registers.
pub fn epilogue(function: &Function) -> String {
    let slot = slot(function.slot);
    let save_visits = match function.is_entry {
        true => String::new(),
        false => format!(
            "{}
    and.b32 sd_c, sd_e3, 65535; add.u32 sd_c, sd_c, sd_visit; add.u32 sd_c, sd_c, 1; min.u32 sd_c, sd_c, 65535;
    mad.lo.u32 sd_c, sd_b, 65536, sd_c; st.volatile.global.u32 [sd_at+{STATE_VISITS}], sd_c;",
            visit_counter()
        ),
    };
    let ended = function.recorder.map(Recorder::epilogue).unwrap_or_default();
    // A launch may outlast so many others that its place in the ring holds another's slot.
    format!(
        "{ended}{{ // stressd: epilogue{SCRATCH}
    setp.eq.u32 sd_p, sd_count, 0; @sd_p bra sd_done;{slot}
    setp.eq.u64 sd_p, sd_slot, 0; @sd_p bra sd_done;{HEADER}{WHO}
    and.b32 sd_rows, sd_rows, 65535; setp.eq.u32 sd_p, sd_rows, 0; @sd_p bra sd_done;{ENTRY}
    @!sd_q bra sd_done;{save_visits}
    setp.lt.s32 sd_p, sd_visit, 0; @sd_p bra sd_done;
    ld.global.u64 sd_mail, [sd_slot+{MAILBOX_AT}]; ld.global.u64 sd_state, [sd_slot+{MARKS_AT}];
    add.u64 sd_mail, sd_mail, {MAILBOX_STALLED}; setp.eq.u64 sd_p, sd_state, 0; selp.b64 sd_mail, sd_mail, sd_state, sd_p;
    shr.u32 sd_a, sd_e0, 16; mad.wide.u32 sd_at, sd_a, 1, sd_mail; st.volatile.global.u8 [sd_at+{fired}], 1;
    ld.global.u16 sd_a, [sd_slot+{LAUNCH_AT}]; and.b32 sd_b, sd_a, {mask}; mad.wide.u32 sd_at, sd_b, 4, sd_mail;
    add.u32 sd_a, sd_a, 1; st.volatile.global.u32 [sd_at], sd_a;
    sd_done:
    }}
    ",
        fired = MAILBOX_FIRED - MAILBOX_STALLED,
        mask = PLANS - 1
    )
}

/// `sd_visit` starts below zero by the visits to skip, so one unsigned test finds the window.
pub fn site(id: SiteId) -> String {
    site_with(id, "@sd_p nanosleep.u32 sd_ns;")
}

/// `sleep` does so if `sd_p` is set.
pub fn site_with(id: SiteId, sleep: &str) -> String {
    format!(
        "{{ .reg .pred sd_p; setp.eq.u32 sd_p, sd_site, {id}; @sd_p add.u32 sd_visit, sd_visit, 1; \
         setp.lt.and.u32 sd_p, sd_visit, sd_count, sd_p; {sleep} }} // stressd: site\n\t"
    )
}

/// On the way into a wait, so that it is timed from there.
pub const ENTER_WAIT: &str =
    "mov.u32 sd_since, 0; mov.u32 sd_beats, 0; // stressd: a wait begins\n\t";

pub struct FuseCode<'a> {
    pub site: SiteId,
    pub slot: SlotFrom<'a>,
    pub uniform: bool,
    /// Guards under which the try did not fail.
    pub skip_if: Vec<String>,
    /// Code that sets `sd_e2` to the address and `sd_b` to the parity.
    pub describe: String,
    /// The instruction that forces the wait through, if it may be.
    pub force: Option<String>,
}

/// On each beat it cancels this thread's stall and those of later CTAs, and renews its record.
/// Once any wait of the burst has been forced, every other one is after [`QUIET_NS`].
pub fn fuse(fuse: &FuseCode) -> String {
    let FuseCode { site, describe, .. } = fuse;
    let bra = if fuse.uniform { "bra.uni" } else { "bra" };
    let skip: String =
        fuse.skip_if.iter().map(|guard| format!("\n    @{guard} {bra} sd_done;")).collect();
    let slot = slot(fuse.slot);
    let rebase = rebase(fuse.slot, "add");
    let (give_up, force) = match &fuse.force {
        Some(force) => (
            format!(
                "
    setp.lt.u32 sd_p, sd_beats, sd_e7; @sd_p {bra} sd_done;
    st.volatile.global.u32 [sd_state+{STATE_FORCED}], 1; st.volatile.global.u32 [sd_mail+{MAILBOX_FORCED}], 1;"
            ),
            force.as_str(),
        ),
        None => Default::default(),
    };
    format!(
        "
    {{ // stressd: fuse{SCRATCH}{skip}
    mov.u32 sd_e3, %globaltimer_lo; or.b32 sd_e3, sd_e3, 1;
    setp.eq.u32 sd_p, sd_since, 0; selp.b32 sd_since, sd_e3, sd_since, sd_p;
    sub.u32 sd_d, sd_e3, sd_since; setp.lt.u32 sd_p, sd_d, {QUIET_NS}; @sd_p {bra} sd_done;{slot}
    setp.eq.u64 sd_p, sd_slot, 0; @sd_p {bra} sd_done;
    ld.global.u64 sd_state, [sd_slot]; ld.volatile.global.u32 sd_a, [sd_state+{STATE_FORCED}];
    setp.ne.u32 sd_p, sd_a, 0; @sd_p {bra} sd_forced;
    ld.global.u32 sd_c, [sd_slot+{BEAT_AT}]; shr.u32 sd_b, sd_c, 2; setp.lt.u32 sd_p, sd_d, sd_b; @sd_p {bra} sd_done;
    mov.u32 sd_e0, {site};{rebase} min.u32 sd_a, sd_e0, {CLOSE_SITES};
    mad.wide.u32 sd_at, sd_a, 1, sd_state; st.global.u8 [sd_at+{STATE_CLOSE}], 1;
    setp.lt.u32 sd_p, sd_d, sd_c; @sd_p {bra} sd_done;
    mov.u32 sd_since, sd_e3; add.u32 sd_beats, sd_beats, 1; mov.u32 sd_site, 0;
    st.volatile.global.u32 [sd_state], 1;{WHO}
    {describe}
    ld.global.u64 sd_mail, [sd_slot+{MAILBOX_AT}]; ld.global.u16 sd_a, [sd_slot+{LAUNCH_AT}]; and.b32 sd_b, sd_b, 1;
    setp.eq.u32 sd_p, sd_a, {UNNUMBERED}; @sd_p ld.volatile.global.u32 sd_a, [sd_mail]; @sd_p sub.u32 sd_a, sd_a, 1;
    mad.lo.u32 sd_a, sd_a, 2, sd_b; mad.lo.u32 sd_a, sd_a, 32, sd_warp; mad.lo.u32 sd_e0, sd_a, 65536, {site};{rebase}
    mad.lo.u32 sd_a, sd_cta, 33, sd_warp; and.b32 sd_a, sd_a, {mask};
    mad.wide.u32 sd_at, sd_a, {RECORD_BYTES}, sd_mail;
    st.volatile.global.v4.u32 [sd_at+{MAILBOX_RECORDS}], {{sd_e0, sd_cta, sd_e2, sd_beats}};
    ld.global.u32 sd_e7, [sd_slot+{FORCE_AFTER_AT}];{give_up}
    sd_forced:
    mov.u32 sd_site, 0; {force}
    sd_done:
    }}
    ",
        mask = RECORDS - 1
    )
}
