//! The real supervisor with shell scripts for workers, which really hang, crash and babble.

mod turns;

use std::time::Duration;

use super::*;
use crate::coredump::tests::empty_dump;
use crate::error::Exit;
use crate::protocol::{Phase, Refusal, Reply};
use crate::verdict::{ErrorClass, Fault, StuckWait, WrongResult};

const WARM_UP: Duration = Duration::from_secs(8);

/// The scripts can print these, and `dump` acts as the driver does.
fn prelude() -> String {
    let unwritten = WrongResult {
        class: ErrorClass::Unwritten,
        launch: 0,
        wrong_launches: 1,
        outputs: 4,
        wrong: 4,
        unwritten: 4,
        out_of_bounds: 0,
        rows: [0, 1],
        columns: [0, 1],
        elements: Vec::new(),
        map: Vec::new(),
        missing_tail: None,
        buffer: None,
        controlled_output: None,
    };
    let standing =
        vec![StuckWait { site: 3, launch: 1, cta: 5, warp: 2, address: 8, parity: Some(0) }];
    let fault = Fault { error: "CUDA_ERROR_ILLEGAL_ADDRESS".into(), launch: None };
    let replies = [
        ("healthy", Reply::Done(Report::of(JobEnding::Wrong(unwritten)).into())),
        ("pass", Reply::Done(Report::of(JobEnding::Pass).into())),
        ("fault", Reply::Done(Report::of(JobEnding::Fault(fault)).into())),
        (
            "stuck",
            Reply::Heartbeat(Heartbeat {
                phase: Phase::Waiting,
                steps: 4,
                launch: Some(1),
                standing,
                algorithm: None,
            }),
        ),
        (
            "busy",
            Reply::Heartbeat(Heartbeat {
                algorithm: None,
                phase: Phase::Waiting,
                steps: 4,
                launch: None,
                standing: Vec::new(),
            }),
        ),
        ("no_memory", Reply::Done(Report::of(JobEnding::Refused(Refusal::OutOfMemory)).into())),
        ("loading", Reply::Heartbeat(Heartbeat::default())),
        ("broken", Reply::Broken("all CUDA-capable devices are busy".into())),
    ];
    let functions = replies.map(|(name, reply)| {
        format!("{name}() {{ echo '{}'; }}\n", serde_json::to_string(&reply).unwrap())
    });
    functions.concat()
        + r#"
        dump() { echo '[1] coredump: Starting GPU coredump generation' >&2; sleep "$1"
                 echo whole > "$CUDA_COREDUMP_FILE"; echo '[2] coredump: All done (took 00s)' >&2; }
        driver() { mkfifo "$CUDA_COREDUMP_PIPE"; exec 3<> "$CUDA_COREDUMP_PIPE"; { head -c "$1" <&3 > /dev/null; dump "$2"; } & }
        repeat() { while "$1"; do sleep 0.002; done; }
        echo "$$ $MODE" >> "$0/started"; turn=$(wc -l < "$0/started")
        "#
}

struct Rig {
    crew: Crew,
    cancel: Cancel,
    folder: TempDir,
}

impl Rig {
    /// `script` runs once for each worker, with `$turn` counting them from 1.
    fn new(script: &str) -> Rig {
        Rig::until(Cancel::default(), script)
    }

    fn until(cancel: Cancel, script: &str) -> Rig {
        Rig::on_driver(DumpDialect::Flags, cancel, script)
    }

    fn on_driver(dump_dialect: DumpDialect, cancel: Cancel, script: &str) -> Rig {
        let folder = TempDir::new().unwrap();
        let command =
            vec!["bash".into(), "-c".into(), (prelude() + script).into(), folder.path().into()];
        let limits = Limits {
            silence: Duration::from_secs(2),
            warm_up: WARM_UP,
            ..Limits::new(Duration::from_millis(500), false)
        };
        let settings = WorkerSettings {
            command,
            gpu: "GPU-none".into(),
            dump_dialect,
            limits,
            health_check: Job::health_check("harness".into()),
            unproven: None,
        };
        let monitor = Monitor::start("GPU-none", Duration::from_millis(50));
        Rig { crew: Crew::new(settings, monitor, cancel.clone()), cancel, folder }
    }

    /// The same, with a worker that passes its health check and has read its first job.
    fn on_first_job(script: &str) -> Rig {
        Rig::new(&format!("read -r _; healthy; read -r _\n{script}"))
    }

    fn submit(&mut self, process: Option<WorkerSetup>) {
        self.crew.submit(task(process)).unwrap();
    }

    async fn run(&mut self) -> Result<(Answer, Remains)> {
        self.submit(None);
        self.crew.next().await
    }

    /// Each worker's process id and `MODE`.
    fn started(&self) -> Vec<(String, String)> {
        let lines = std::fs::read_to_string(self.folder.path().join("started")).unwrap();
        lines
            .lines()
            .map(|line| line.split_once(' ').map(|(pid, mode)| (pid.into(), mode.into())).unwrap())
            .collect()
    }

    async fn until_started(&self, count: usize) {
        let started = async {
            while self.started().len() < count {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(5), started).await.unwrap();
    }

    fn alive(&self) -> usize {
        self.started().iter().filter(|(pid, _)| PathBuf::from("/proc").join(pid).exists()).count()
    }

    fn signal_soon(&self) {
        let cancel = self.cancel.clone();
        tokio::spawn(async move {
            tokio::time::sleep(Duration::from_millis(500)).await;
            cancel.signal();
        });
    }
}

fn task(process: Option<WorkerSetup>) -> Task {
    Task { process, dump_faults: true, repeats_a_hang: false, job: Job::health_check("job".into()) }
}

fn passed(answer: &Answer) -> bool {
    matches!(answer, Answer::Reported(Report { ending: JobEnding::Pass, .. }))
}

fn dump_text(remains: &Remains) -> String {
    std::fs::read_to_string(remains.dump().expect("a dump")).unwrap()
}

#[tokio::test]
async fn a_hang_is_dumped_and_killed_and_the_queued_job_goes_to_a_new_worker() {
    let mut rig = Rig::on_first_job(
        "if ((turn == 1)); then driver 1 0; repeat stuck; else pass; read -r _; fi",
    );
    rig.submit(None);
    let (answer, remains) = rig.run().await.unwrap();
    assert!(matches!(answer, Answer::Hung(heartbeat) if heartbeat.standing[0].cta == 5));
    assert_eq!(dump_text(&remains), "whole\n");
    assert!(remains.evidence.missing[0].starts_with("No NVML trace: "), "{:?}", remains.evidence);
    assert!(!PathBuf::from("/proc").join(&rig.started()[0].0).exists());
    assert!(passed(&rig.crew.next().await.unwrap().0));
}

#[tokio::test]
async fn a_driver_that_wants_a_mebibyte_gets_it() {
    let mut rig = Rig::on_first_job("driver 1048576 0; repeat stuck");
    assert_eq!(dump_text(&rig.run().await.unwrap().1), "whole\n");
}

#[tokio::test]
async fn the_dump_of_a_driver_that_prints_nothing_is_waited_for_until_it_is_whole() {
    let script = r#"read -r _; healthy; read -r _
        dump() { head -c 100 "$0/core" > "$CUDA_COREDUMP_FILE"; sleep "$1"; cat "$0/core" > "$CUDA_COREDUMP_FILE"; }
        driver 1 5; repeat stuck"#;
    let mut rig = Rig::on_driver(DumpDialect::Silent, Cancel::default(), script);
    std::fs::write(rig.folder.path().join("core"), empty_dump()).unwrap();
    let remains = rig.run().await.unwrap().1;
    assert_eq!(std::fs::read(remains.dump().expect("a dump")).unwrap(), empty_dump());
}

#[tokio::test]
async fn a_dump_has_begun_also_if_the_driver_says_so_with_no_prefix() {
    let mut rig = Rig::on_first_job(
        r#"dump() { echo 'Starting GPU coredump generation' >&2; sleep "$1"
                    echo whole > "$CUDA_COREDUMP_FILE"; echo 'coredump: All done' >&2; }
        driver 1 5; repeat stuck"#,
    );
    assert_eq!(dump_text(&rig.run().await.unwrap().1), "whole\n");
}

#[tokio::test]
async fn a_hang_with_no_fuse_and_no_dump_is_kept_and_says_what_is_missing() {
    let (answer, remains) = Rig::on_first_job("repeat busy").run().await.unwrap();
    assert!(matches!(answer, Answer::Hung(heartbeat) if heartbeat.standing.is_empty()));
    assert!(remains.dump().is_none() && remains.evidence.missing[1].starts_with("No coredump: "));
}

#[tokio::test]
async fn a_wait_that_ends_was_only_slow() {
    let mut rig = Rig::on_first_job("for _ in {1..30}; do stuck; done; pass; read -r _");
    assert!(passed(&rig.run().await.unwrap().0));
}

#[tokio::test]
async fn a_fault_comes_with_its_dump_even_if_the_worker_aborts() {
    for (script, error) in [
        ("dump 0; fault; read -r _", "CUDA_ERROR_ILLEGAL_ADDRESS"),
        ("dump 0; kill -KILL $$", "device exception"),
    ] {
        let (answer, remains) = Rig::on_first_job(script).run().await.unwrap();
        assert!(
            matches!(answer, Answer::Reported(Report { ending: JobEnding::Fault(fault), .. }) if fault.error == error)
        );
        assert_eq!(dump_text(&remains), "whole\n");
    }
}

#[tokio::test]
async fn a_worker_that_is_lost_once_loses_no_job() {
    for trouble in [
        "kill -KILL $$",
        "echo nonsense; exec sleep 60",
        "exec sleep 60",
        "exec tr '\\0' x < /dev/zero",
        "broken",
    ] {
        let mut rig = Rig::on_first_job(&format!(
            "if ((turn == 1)); then {trouble}; else pass; read -r _; fi"
        ));
        assert!(passed(&rig.run().await.unwrap().0), "{trouble}");
        assert_eq!((rig.started().len(), rig.alive()), (2, 1), "{trouble}");
    }
}

#[tokio::test]
async fn workers_that_keep_dying_are_an_error_and_no_finding() {
    let mut rig = Rig::on_first_job("echo 'out of cheese' >&2; sleep 0.2; exit 7");
    let error = rig.run().await.err().unwrap();
    assert_eq!((Exit::of(&error), rig.started().len()), (Exit::Failed, 3));
    assert!(
        error.to_string().ends_with("the worker ended (exit status: 7)\n  out of cheese"),
        "{error}"
    );
}

#[tokio::test]
async fn endless_logging_is_no_sign_of_life() {
    let mut rig =
        Rig::on_first_job("if ((turn == 1)); then exec yes 4>&1 >&2; else pass; read -r _; fi");
    assert!(passed(&rig.run().await.unwrap().0));
}

#[tokio::test]
async fn a_gpu_whose_comparison_passes_anything_is_out_of_use() {
    let error = Rig::new("read -r _; pass; read -r _").run().await.err().unwrap();
    assert!(error.to_string().contains("failed its health check"), "{error}");
}

#[tokio::test]
async fn a_gpu_that_never_opens_cannot_run() {
    let error = Rig::new("broken").run().await.err().unwrap();
    assert_eq!(Exit::of(&error), Exit::CannotRun);
}

#[tokio::test]
async fn only_other_process_settings_restart_the_worker() {
    let mut rig = Rig::new("read -r _; healthy; while read -r _; do pass; done");
    let mode = |mode: &str| {
        Some(WorkerSetup { env: [("MODE".into(), mode.into())].into(), claimed_sms: None })
    };
    for process in [mode("a"), None, mode("a"), mode("b")] {
        rig.submit(process);
    }
    for _ in 0..4 {
        assert!(passed(&rig.crew.next().await.unwrap().0));
    }
    assert_eq!(rig.started().into_iter().map(|(_, mode)| mode).collect::<Vec<_>>(), ["a", "b"]);
}

#[tokio::test]
async fn a_signal_ends_a_job_that_does_not_end() {
    let mut rig = Rig::on_first_job("while busy; do sleep 0.2; done");
    rig.signal_soon();
    assert!(matches!(rig.run().await.unwrap().0, Answer::Interrupted));
    assert_eq!(rig.alive(), 0);
}

#[tokio::test]
async fn a_signal_lets_a_dump_finish() {
    let mut rig = Rig::on_first_job("driver 1 2; repeat stuck");
    rig.signal_soon();
    assert_eq!(dump_text(&rig.run().await.unwrap().1), "whole\n");
}

#[tokio::test]
async fn the_next_worker_starts_while_a_hang_is_still_being_judged() {
    let second = r#"read -r _ || exit; echo fed > "$0/fed"; healthy; read -r _; pass; read -r _"#;
    let first = "read -r _; healthy; read -r _; driver 1 0; repeat stuck";
    let mut rig = Rig::new(&format!("if [ $turn = 1 ]; then {first}; else {second}; fi"));
    assert!(matches!(rig.run().await.unwrap().0, Answer::Hung(_)));
    rig.until_started(2).await;
    assert_eq!((rig.alive(), rig.folder.path().join("fed").exists()), (1, false));
    assert!(matches!(rig.run().await.unwrap().0, Answer::Reported(_)));
    assert_eq!(rig.started().len(), 2, "the spare took the job");
}

#[tokio::test]
async fn a_spare_that_was_not_needed_ends_with_the_others() {
    let mut rig = Rig::on_first_job("for _ in $(seq 8); do busy; done; pass; read -r _");
    assert!(matches!(rig.run().await.unwrap().0, Answer::Reported(_)));
    rig.until_started(2).await;
    rig.crew.stop().await.unwrap();
    assert_eq!(rig.alive(), 0);
}
