//! The specimens, as data.

use super::{Depth, Shape, Specimen, Words};
use crate::verdict::FailureKind;

/// What a specimen has unless it says otherwise.
pub const USUAL: Specimen = Specimen {
    names: ["", ""],
    bug: "",
    kind: FailureKind::Hang,
    needs_stall: false,
    fixed: false,
    capability: 80,
    width: 256,
    threads: 256,
    depth: Depth::Tiles(4),
    scratch: &[],
    shape: Shape::Plain,
};

pub const PLANTED: [Specimen; 14] = [
    Specimen {
        names: ["phase-lap", "phase-lap-fixed"],
        bug: "an mbarrier ends its next phase before a slow warp has seen this one",
        needs_stall: true,
        capability: 90,
        ..USUAL
    },
    Specimen {
        names: ["refill-race", "refill-race-fixed"],
        bug: "a tile is refilled while a slow warpgroup reads it",
        kind: FailureKind::WrongResult,
        needs_stall: true,
        ..USUAL
    },
    Specimen {
        names: ["barrier-mismatch", "barrier-mismatch-fixed"],
        bug: "with a ragged K, warps reach one named barrier with different counts",
        kind: FailureKind::Fault,
        // What older GPUs make of different counts is not known, and it may be a hang with no end.
        capability: 90,
        width: 32,
        threads: 128,
        depth: Depth::Mostly(4),
        ..USUAL
    },
    Specimen {
        names: ["burst-overlap", "burst-overlap-fixed"],
        bug: "a barrier count is read while the previous launch, on a rare path, still changes it",
        kind: FailureKind::Fault,
        capability: 90,
        width: 32,
        threads: 128,
        depth: Depth::Mostly(4),
        scratch: &[("retired", Words::InAll(4)), ("finished", Words::InAll(1))],
        shape: Shape::LikeALibrary,
        ..USUAL
    },
    Specimen {
        names: ["expect-bytes", "expect-bytes-fixed"],
        bug: "an mbarrier expects the bytes of a whole tile from a ragged tail",
        capability: 90,
        depth: Depth::Mostly(4),
        ..USUAL
    },
    Specimen {
        names: ["empty-count", "empty-count-fixed"],
        bug: "a ring's empty barrier counts only one of two warpgroups",
        kind: FailureKind::WrongResult,
        needs_stall: true,
        capability: 90,
        threads: 288,
        ..USUAL
    },
    Specimen {
        names: ["double-arrive", "double-arrive-fixed"],
        bug: "producers arrive twice at a named barrier before a slow consumer gets there",
        needs_stall: true,
        width: 32,
        threads: 128,
        scratch: &[("gave_up", Words::InAll(1))],
        shape: Shape::Guarded,
        ..USUAL
    },
    Specimen {
        names: ["trip-count", "trip-count-fixed"],
        bug: "with a ragged K, the producer makes one trip fewer than the consumers",
        capability: 90,
        threads: 288,
        depth: Depth::Mostly(4),
        ..USUAL
    },
    Specimen {
        names: ["peer-read", "peer-read-fixed"],
        bug: "a cluster peer's shared memory is read before the peer has written it",
        kind: FailureKind::WrongResult,
        needs_stall: true,
        capability: 90,
        depth: Depth::Tiles(8),
        shape: Shape::Pairs { clustered: true },
        ..USUAL
    },
    Specimen {
        names: ["early-read", "early-read-fixed"],
        bug: "a dependent launch reads the previous kernel's output before it waits for it",
        kind: FailureKind::WrongResult,
        needs_stall: true,
        capability: 90,
        scratch: &[("halves", Words::ForEachCta(256))],
        shape: Shape::TwoKernels,
        ..USUAL
    },
    Specimen {
        names: ["semaphore-reset", "semaphore-reset-fixed"],
        bug: "a semaphore is reset while a slow peer has yet to see it",
        needs_stall: true,
        scratch: &[
            ("tickets", Words::InAll(1)),
            ("arrived", Words::ForEachCta(1)),
            ("halves", Words::ForEachCta(256)),
        ],
        shape: Shape::Pairs { clustered: false },
        ..USUAL
    },
    Specimen {
        names: ["early-flag", "early-flag-fixed"],
        bug: "a flag is raised before a slow warp has written its data",
        kind: FailureKind::WrongResult,
        needs_stall: true,
        scratch: &[
            ("tickets", Words::InAll(1)),
            ("flags", Words::ForEachCta(1)),
            ("halves", Words::ForEachCta(256)),
        ],
        shape: Shape::Pairs { clustered: false },
        ..USUAL
    },
    Specimen {
        names: ["grid-barrier", "grid-barrier-fixed"],
        bug: "a spin barrier waits for more CTAs than the GPU holds at once",
        scratch: &[
            ("taken", Words::InAll(1)),
            ("done", Words::InAll(1)),
            ("finished", Words::InAll(1)),
            ("halves", Words::ForEachCta(256)),
        ],
        shape: Shape::OnePerSm,
        ..USUAL
    },
    Specimen {
        names: ["split-tail", "split-tail-fixed"],
        bug: "a split rounds its share down and drops the tail of K",
        kind: FailureKind::WrongResult,
        width: 64,
        depth: Depth::Mostly(4),
        ..USUAL
    },
];
