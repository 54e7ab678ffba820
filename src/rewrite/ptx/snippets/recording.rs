//! The PTX with which a traced kernel records its waits, into the tracks of `abi::track`.
//! A wait reads the timer twice, and an arrival once.

use super::{SCRATCH, SlotFrom, WHO};
use crate::abi::SiteId;
use crate::abi::mailbox::STATE_BYTES;
use crate::abi::slot::{LAUNCH_AT, TRACKS_AT};
use crate::abi::track::{ENTRY_EVENTS, EventKind, FUNC_EVENTS, HEAD_CELLS, KINDS, TRACK_BYTES};

const NOW: &str = "mov.u32 sd_e3, %globaltimer_lo;";

/// Writes the code of one function.
#[derive(Clone, Copy)]
pub(in crate::rewrite) struct Recorder<'a> {
    pub slot: SlotFrom<'a>,
    pub is_entry: bool,
}

impl Recorder<'_> {
    /// `sd_has_track` is set in a warp that has one, and `sd_records` in its first lane.
    pub fn prologue(self) -> String {
        let slot = super::slot(self.slot);
        let (begin, uniform) = match self.is_entry {
            true => (
                format!(
                    "{NOW} add.u32 sd_warp, sd_warp, 1;
    @sd_q st.global.v4.u32 [sd_track], {{sd_cta, sd_warp, sd_e3, 0}};
    mov.u32 sd_a, %nctaid.x; mul.lo.u32 sd_d, sd_d, sd_a; mov.u32 sd_a, %nctaid.y; mul.lo.u32 sd_d, sd_d, sd_a;
    mov.u32 sd_a, %nctaid.z; mul.lo.u32 sd_d, sd_d, sd_a; ld.global.u16 sd_a, [sd_slot+{LAUNCH_AT}];
    @sd_q st.global.v4.u32 [sd_track+16], {{0, 0, sd_d, sd_a}};"
                ),
                "shfl.sync.idx.b32 sd_events, sd_events, 0, 31, -1;",
            ),
            false => (String::new(), ""),
        };
        format!(
            "    .reg .b32 sd_events; .reg .b64 sd_track; .reg .pred sd_has_track, sd_records;
    {{ // stressd: the warp's track{SCRATCH}
    mov.u32 sd_events, -1; mov.u64 sd_track, 0;{slot}
    setp.eq.u64 sd_p, sd_slot, 0; @sd_p bra.uni sd_done;{WHO}
    mov.u32 sd_d, %ntid.x; mov.u32 sd_a, %ntid.y; mul.lo.u32 sd_d, sd_d, sd_a;
    mov.u32 sd_a, %ntid.z; mad.lo.u32 sd_d, sd_d, sd_a, 31; shr.u32 sd_d, sd_d, 5;
    ld.global.u32 sd_rows, [sd_slot+{TRACKS_AT}]; mad.lo.u32 sd_offset, sd_cta, sd_d, sd_warp;
    max.u32 sd_a, sd_offset, sd_cta; setp.lt.u32 sd_p, sd_a, sd_rows; selp.b32 sd_events, 0, -1, sd_p;
    mov.u32 sd_a, %laneid; setp.eq.and.u32 sd_q, sd_a, 0, sd_p;
    ld.global.u64 sd_state, [sd_slot]; add.u64 sd_state, sd_state, {STATE_BYTES};
    mad.wide.u32 sd_at, sd_offset, {TRACK_BYTES}, sd_state; selp.b64 sd_track, sd_at, 0, sd_q;
    {begin}
    sd_done: {uniform}
    setp.ge.s32 sd_has_track, sd_events, 0; setp.ne.u64 sd_records, sd_track, 0;
    }}
"
        )
    }

    pub fn epilogue(self) -> String {
        match self.is_entry {
            true => scoped(
                &[],
                &format!("{NOW} or.b32 sd_e3, sd_e3, 1; @sd_q st.global.u32 [sd_track+12], sd_e3;"),
            ),
            false => String::new(),
        }
    }

    /// Sets `sd_at` so that the latest event is at the returned offset from it.
    fn latest(self) -> (String, usize) {
        let (events, first) = match self.is_entry {
            true => (ENTRY_EVENTS, HEAD_CELLS),
            false => (FUNC_EVENTS, HEAD_CELLS + ENTRY_EVENTS),
        };
        let mask = events - 1;
        let code = format!(
            "sub.u32 sd_a, sd_events, 1; and.b32 sd_a, sd_a, {mask}; mad.wide.u32 sd_at, sd_a, 16, sd_track;"
        );
        (code, 16 * first)
    }

    /// `describe` sets `sd_e2` to the barrier and `sd_b` to the parity. It is recorded only where all
    /// `conditions` hold.
    pub fn reach(
        self,
        site: SiteId,
        kind: EventKind,
        describe: Option<&str>,
        conditions: &[String],
    ) -> String {
        let count = match self.is_entry {
            true => {
                "@sd_q add.u32 sd_events, sd_events, 1; @sd_q st.global.u32 [sd_track+16], sd_events;"
            }
            false => {
                "@sd_q atom.global.add.u32 sd_events, [sd_track+20], 1; @sd_q add.u32 sd_events, sd_events, 1;"
            }
        };
        let kind_bits = KINDS.iter().position(|&known| known == kind).unwrap_or(0);
        let word = usize::from(site) | kind_bits << 16 | usize::from(describe.is_some()) << 18;
        let describe = describe.unwrap_or("mov.u32 sd_e2, 0; mov.u32 sd_b, 0;");
        let left = if kind == EventKind::Arrival { "sd_e3" } else { "0" };
        let (rebase, (latest, offset)) = (super::rebase(self.slot, "add"), self.latest());
        let rebase = if self.is_entry { String::new() } else { rebase };
        scoped(
            conditions,
            &format!(
                "{describe} and.b32 sd_b, sd_b, 1; mad.lo.u32 sd_e0, sd_b, {}, {word};{rebase}
    {count} {latest}
    {NOW} @sd_q st.global.v4.u32 [sd_at+{offset}], {{sd_e0, sd_e2, sd_e3, {left}}};",
                1 << 19
            ),
        )
    }

    pub fn leave(self, conditions: &[String]) -> String {
        let (latest, offset) = self.latest();
        scoped(
            conditions,
            &format!("{NOW} {latest} @sd_q st.global.u32 [sd_at+{offset}+12], sd_e3;"),
        )
    }

    /// As [`super::site`], with the sleep recorded.
    pub fn site(self, id: SiteId) -> String {
        let (reach, leave) = (self.reach(id, EventKind::Stall, None, &[]), self.leave(&[]));
        super::site_with(
            id,
            &format!("@!sd_p bra sd_awake; {reach} nanosleep.u32 sd_ns; {leave} sd_awake:"),
        )
    }
}

/// That a predicate, such as `!%p1`, holds.
pub fn holds(predicate: &str) -> String {
    format!("setp.eq.and.u32 sd_r, 0, 0, {predicate};")
}

/// That no try of the wait has failed yet.
pub fn is_first_try() -> String {
    "setp.eq.u32 sd_r, sd_since, 0;".into()
}

/// Runs `code` in a warp that has a track, with `sd_q` set in its first lane if the conditions
/// hold there. Each condition sets `sd_r`.
fn scoped(conditions: &[String], code: &str) -> String {
    let conditions: String =
        conditions.iter().map(|test| format!(" {test} and.pred sd_q, sd_q, sd_r;")).collect();
    format!(
        "
    {{ // stressd: record
    .reg .pred sd_q, sd_r; .reg .b32 sd_a, sd_b, sd_e<4>; .reg .b64 sd_at;
    @!sd_has_track bra.uni sd_done; mov.pred sd_q, sd_records;{conditions}
    {code}
    sd_done:
    }}
    "
    )
}
