//! Two workers on one GPU. The library's is the one whose `MODE` is set.

use super::*;

/// Each notes what it begins and ends in `order`. `trouble` runs at each job, named `$job`.
fn script(trouble: &str) -> String {
    format!(
        r#"read -r _; job=health; {trouble}; healthy
        while read -r line; do
            case $line in *'"is_warm_up":true'*) job=warm-up ;; *) job=trial ;; esac
            {trouble}
            [ $job = trial ] && echo "begin$turn" >> "$0/order"
            sleep 0.05
            [ $job = trial ] && echo "end$turn" >> "$0/order"
            pass
        done"#
    )
}

fn rig(trouble: &str) -> Rig {
    Rig::new(&script(trouble))
}

fn library() -> Option<WorkerSetup> {
    Some(WorkerSetup { env: [("MODE".into(), "library".into())].into(), claimed_sms: None })
}

impl Rig {
    /// Leaves one generated trial in flight, beside the warm-up of two calls.
    async fn begin_warm_up(&mut self) {
        assert!(!self.crew.can_warm_up(), "the first worker must be up before a second");
        assert!(passed(&self.run().await.unwrap().0));
        self.submit(None);
        assert!(self.crew.can_warm_up());
        self.crew.warm_up(vec![task(library()), task(library())]);
    }

    async fn pass(&mut self, tasks: usize) {
        for _ in 0..tasks {
            assert!(passed(&self.crew.next().await.unwrap().0));
        }
    }

    fn order(&self) -> String {
        std::fs::read_to_string(self.folder.path().join("order")).unwrap().replace('\n', " ")
    }
}

#[tokio::test]
async fn the_second_gets_the_librarys_calls_and_no_two_trials_overlap() {
    let mut rig = rig(":");
    rig.begin_warm_up().await;
    [library(), library(), None, library()].into_iter().for_each(|process| rig.submit(process));
    rig.pass(5).await;
    assert_eq!(rig.order(), [1, 1, 2, 2, 1, 2].map(|it| format!("begin{it} end{it} ")).concat());
    assert_eq!((rig.crew.workers(), rig.alive()), (2, 2));
    rig.crew.stop().await.unwrap();
    assert_eq!((rig.crew.workers(), rig.alive()), (0, 0));
}

#[tokio::test]
async fn a_warm_up_that_never_ends_holds_up_neither_trials_nor_the_end() {
    let mut rig = rig("[ $job = warm-up ] && repeat loading");
    rig.begin_warm_up().await;
    [None, library(), None].into_iter().for_each(|process| rig.submit(process));
    rig.pass(2).await;
    assert!(rig.crew.is_warming_up());
    assert_eq!(rig.crew.withdraw_unsent(), 2);
    rig.crew.stop().await.unwrap();
    assert_eq!((rig.crew.workers(), rig.alive()), (0, 0));
}

#[tokio::test]
async fn one_worker_does_it_all_where_a_second_cannot_be_had() {
    for trouble in [
        "{ broken; read -r _; }",
        "[ $job = health ] && repeat busy",
        "[ $job = warm-up ] && { fault; read -r _; }",
        "[ $job = warm-up ] && { no_memory; continue; }",
        "[ $job = warm-up ] && while loading; do sleep 0.05; done",
    ] {
        let mut rig = rig(&format!("((turn == 2)) && {trouble}"));
        rig.begin_warm_up().await;
        [library(), None].into_iter().for_each(|process| rig.submit(process));
        rig.pass(2).await;
        assert!(!rig.crew.can_warm_up());
        rig.pass(1).await;
        assert_eq!(rig.order(), [1, 1, 3, 3].map(|it| format!("begin{it} end{it} ")).concat());
        assert_eq!(rig.alive(), 1);
    }
}

#[tokio::test]
async fn the_wait_for_a_warm_up_ends_with_the_run() {
    let (limit, started) = (Duration::from_secs(1), Instant::now());
    let stuck = script("[ $job = warm-up ] && while loading; do sleep 0.05; done");
    let mut rig = Rig::until(Cancel::default().within(limit), &stuck);
    rig.begin_warm_up().await;
    rig.submit(library());
    rig.pass(2).await;
    assert!(started.elapsed() < WARM_UP);
}

#[tokio::test]
async fn the_seconds_health_check_counts_unless_a_trial_faulted_beside_it() {
    for (beside_a_fault, run_goes_on) in [(false, false), (false, true), (true, true)] {
        let mut rig = rig(r#"((turn == 2)) && { pass; read -r _; }
            ((turn == 1)) && [ -e "$0/break" ] && { dump 0; fault; read -r _; }"#);
        rig.begin_warm_up().await;
        while rig.crew.is_warming_up() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        rig.pass(1).await;
        if beside_a_fault {
            std::fs::write(rig.folder.path().join("break"), "").unwrap();
            assert!(!passed(&rig.run().await.unwrap().0));
        }
        let ended = if run_goes_on {
            rig.submit(library());
            rig.crew.next().await.map(drop)
        } else {
            rig.crew.stop().await
        };
        assert_eq!(ended.is_err_and(|error| error.is::<OutOfUse>()), !beside_a_fault);
    }
}

#[tokio::test]
async fn a_trial_that_lacks_memory_leaves_the_gpu_to_one_worker() {
    let mut rig = rig(r#"((turn == 1)) && [ -e "$0/full" ] && { no_memory; continue; }"#);
    rig.begin_warm_up().await;
    rig.submit(library());
    rig.pass(2).await;
    std::fs::write(rig.folder.path().join("full"), "").unwrap();
    assert!(!passed(&rig.run().await.unwrap().0));
    [library(), None].into_iter().for_each(|process| rig.submit(process));
    rig.pass(1).await;
    assert_eq!((rig.crew.can_warm_up(), rig.alive()), (false, 1));
}

#[tokio::test]
async fn a_fault_in_either_ends_both_and_loses_no_task() {
    for (turn, process) in [(1, None), (2, library())] {
        let mut rig = rig(&format!(
            r#"((turn == {turn})) && [ -e "$0/break" ] && {{ dump 0; fault; read -r _; }}"#
        ));
        rig.begin_warm_up().await;
        rig.submit(library());
        rig.pass(2).await;
        std::fs::write(rig.folder.path().join("break"), "").unwrap();
        [process, library(), None].into_iter().for_each(|process| rig.submit(process));
        let (answer, remains) = rig.crew.next().await.unwrap();
        assert!(!passed(&answer) && dump_text(&remains) == "whole\n");
        assert_eq!(rig.alive(), 0);
        rig.pass(2).await;
    }
}
