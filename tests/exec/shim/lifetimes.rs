//! Contexts, modules, libraries and processes come and go.

use serde_json::Value;

use super::listener::listen;
use super::{exec, ledgers, machine};
use crate::common::items;

/// In all runs together.
fn launches(summary: &Value, symbol: &str) -> u64 {
    let kernels = items(&summary["kernels"]).iter().filter(|kernel| kernel["symbol"] == symbol);
    kernels.map(|kernel| kernel["launches"].as_u64().unwrap()).sum()
}

#[test]
fn a_kernel_that_waits_to_load_holds_up_no_other_context() {
    let summary = exec(&machine(), "two_contexts").exits(0).json();
    assert!(launches(&summary, "peer") > 0, "{summary:#}");
    let timed_alone = 1;
    assert_eq!(listen("two_contexts", timed_alone).0.kernel("peer").queued, 1);
}

#[test]
fn a_graph_gets_fresh_plans_after_something_else_is_unloaded() {
    let machine = machine();
    exec(&machine, "graph_after_unload").exits(0);
    let ledgers = ledgers(&machine);
    assert!(ledgers.iter().any(|run| run.stalled_launches == 3000), "{ledgers:?}");
    assert!(ledgers.iter().all(|run| run.stale_plans == 0), "{ledgers:?}");
}

#[test]
fn a_kernel_that_outlives_an_unloading_keeps_its_record() {
    let (heard, _) = listen("survivors", 0);
    let kernels: Vec<_> = heard.kernels.iter().map(|it| (&*it.name, it.queued)).collect();
    assert_eq!(kernels, [("healthy", 10), ("library", 10)]);
}

#[test]
fn a_kernel_that_has_gone_leaves_its_results_and_passes_on_its_memory() {
    let ways = "module library library-function library-module context release reset old-driver";
    for way in ways.split(' ') {
        let machine = machine();
        let summary = exec(&machine, &format!("reload {way}")).exits(0).json();
        let ledgers = ledgers(&machine);
        assert!(ledgers.iter().any(|run| run.stalled_launches == 12), "{way}: {ledgers:?}");
        let counted = ["healthy", "library"].map(|symbol| launches(&summary, symbol));
        assert!(counted[0] == counted[1] && counted[0] >= 12, "{way}: {counted:?}");
        // That driver does not say whose a kernel is, so its memory is kept until its context ends.
        let is_kept = way == "old-driver";
        let is_flat =
            ledgers.iter().all(|run| run.device_buffers <= 1 && run.registered_buffers <= 1);
        assert!(is_flat || is_kept, "{way}: {ledgers:?}");
    }
}

#[test]
fn the_co_runners_buffer_is_allocated_once() {
    let machine = machine();
    machine.run("trace --pressure -- ./program survivors").exits(0);
    let most = ledgers(&machine).iter().map(|run| run.device_bytes >> 20).max();
    assert!(matches!(most, Some(512..520)), "{most:?} MiB");
}

#[test]
fn a_forked_child_is_a_process_of_its_own() {
    let summary = exec(&machine(), "forks").exits(0).json();
    let runs = launches(&summary, "before");
    let counted = ["healthy", "after"].map(|symbol| launches(&summary, symbol));
    assert_eq!(counted, [14 * runs, 3 * runs], "{summary:#}");
    assert_eq!(items(&summary["kernels"]).len(), 3, "{summary:#}");
}
