//! Launches are counted, and timed in passing.

use super::listener::{Heard, listen};

const UNTIMED: u32 = 0;
const IN_PASSING: u32 = 2;

/// It ran once, for 200 ms. The margins are for a busy machine.
#[track_caller]
fn took_its_time(heard: &Heard, name: &str) {
    let times = &heard.kernel(name).times_ns;
    assert!(matches!(times[..], [50_000_000..600_000_000]), "{name}: {times:?}");
}

#[test]
fn the_time_of_the_launch_call_is_not_the_kernels() {
    let (heard, _) = listen("slow_launches", IN_PASSING);
    for name in ["on_idle_gpu", "behind_another", "after_draining"] {
        took_its_time(&heard, name);
    }
}

#[test]
fn events_go_to_the_launchs_own_stream_and_into_no_capture() {
    let (heard, _) = listen("per_thread_stream", IN_PASSING);
    for name in ["exported", "looked_up", "beside_a_capture"] {
        took_its_time(&heard, name);
    }
    let captured = heard.kernel("captured");
    assert_eq!((captured.queued, captured.times_ns.len()), (0, 0));
}

#[test]
fn a_stream_that_never_drains_blocks_nothing_and_takes_only_so_many_events() {
    let (heard, ledger) = listen("many_launches", IN_PASSING);
    let samples = |name| heard.kernel(name).times_ns.len();
    assert!((32..1000).contains(&samples("frequent")), "{}", samples("frequent"));
    assert_eq!((samples("stuck"), samples("last")), (0, 1));
    assert_eq!(heard.kernel("frequent").queued, 100_000);
    assert!(ledger.events < 1000, "{ledger:?}");
}

#[test]
fn times_are_read_before_their_context_ends() {
    for ending in ["context", "release", "reset"] {
        let (heard, _) = listen(&format!("reload {ending}"), IN_PASSING);
        let samples: Vec<_> = heard.kernels.iter().map(|kernel| kernel.times_ns.len()).collect();
        assert_eq!(samples, [2; 12], "{ending}");
    }
}

#[test]
fn timing_holds_up_no_other_context() {
    let (heard, _) = listen("two_contexts", IN_PASSING);
    assert_eq!(["peer", "waits_to_load"].map(|name| heard.kernel(name).times_ns.len()), [1, 1]);
}

#[test]
fn a_fault_that_only_the_timing_meets_is_reported() {
    assert_eq!(listen("ignores_a_fault", IN_PASSING).0.faults, [700]);
}

#[test]
fn nothing_is_queued_in_a_run_that_is_not_timed() {
    let (heard, ledger) = listen("survivors", UNTIMED);
    assert_eq!((heard.kernel("library").queued, ledger.events, ledger.records), (10, 0, 0));
}

#[test]
fn a_graphs_kernels_are_launched_when_it_runs_and_not_when_it_is_captured() {
    let (heard, _) = listen("graphs", UNTIMED);
    let launches =
        ["twice", "nested", "updated", "only_captured"].map(|name| heard.kernel(name).queued);
    assert_eq!(launches, [30, 15, 5, 0]);
}
