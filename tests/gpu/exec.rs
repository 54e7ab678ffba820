//! `stressd nvcc` and `stressd exec` on the programs of `tests/programs`. A test goes on after one
//! of its programs has failed it, so that one run on a GPU tells of all.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::*;

macro_rules! programs {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../programs/", $name)))),*] };
}

const SOURCES: [(&str, &str); 23] = programs![
    "behaviours.cu",
    "bounds.cu",
    "check.h",
    "clock.cuh",
    "double_arrive.cu",
    "early_flag.cu",
    "early_flag_publish.cu",
    "early_read.cu",
    "empty_count.cu",
    "handover.cu",
    "nvrtc.cpp",
    "ops.py",
    "orders.cu",
    "peer_read.cu",
    "phase_lap.cu",
    "product.h",
    "refill_race.cu",
    "semaphore_reset.cu",
    "train.py",
    "triton_lock.py",
    "triton_race.py",
    "wheels.py",
    "wgmma_refill.py"
];

pub struct Buggy {
    pub name: &'static str,
    pub kind: &'static str,
    /// For nvcc, beside its own source.
    built_with: &'static str,
    hunted_with: &'static str,
}

const WRONG: Buggy = Buggy { name: "", kind: "wrong-result", built_with: "", hunted_with: "" };
const HANG: Buggy = Buggy { kind: "hang", ..WRONG };
pub const BUGGY: [Buggy; 8] = [
    Buggy { name: "phase_lap", ..HANG },
    Buggy { name: "semaphore_reset", ..HANG },
    Buggy { name: "double_arrive", ..HANG },
    Buggy { name: "refill_race", hunted_with: "--same-output", ..WRONG },
    Buggy { name: "empty_count", ..WRONG },
    Buggy { name: "peer_read", ..WRONG },
    Buggy { name: "early_read", ..WRONG },
    Buggy { name: "early_flag", built_with: "-rdc=true early_flag_publish.cu", ..WRONG },
];

impl Buggy {
    pub fn build(&self, defines: &str) -> String {
        let Buggy { name, built_with, .. } = self;
        format!("{name}.cu {built_with} {defines} -o {name}")
    }
}

impl Bench {
    pub fn with_programs() -> Bench {
        let bench = Bench::new();
        fs::write(bench.path("stressd.toml"), "corpus = 'corpus'\n").unwrap();
        SOURCES.iter().for_each(|(name, text)| fs::write(bench.path(name), text).unwrap());
        bench
    }

    /// All at once. Returns the warnings.
    pub fn build(&self, builds: impl IntoIterator<Item = String>) -> String {
        let start = |build| self.start(&format!("nvcc -arch=sm_90a {build}"));
        let running: Vec<Running> = builds.into_iter().map(start).collect();
        let built = running.into_iter().map(|running| running.finish().exits(0).stderr);
        built.inspect(|warnings| print!("{warnings}")).collect()
    }

    /// The arguments of nvcc that link the library which `doctor` finds.
    fn link(&self, library: &str) -> String {
        let path = self.tool(library);
        format!("-Xlinker {},-rpath,{}", path.display(), path.parent().unwrap().display())
    }

    fn behaviours(&self, name: &str, flags: &str) -> String {
        format!("behaviours.cu {} {flags} -o {name}", self.link("cuBLASLt"))
    }

    fn exec(&self, options: &str, command: &str) -> Ran {
        self.run(&format!("exec --gpu 0 --force-waits --max-faults 8 {options} -- ./{command}"))
    }

    /// The folder of the one finding of its whole runs, which is of this kind.
    fn finds(&self, kind: &str, options: &str, command: &str) -> PathBuf {
        let summary =
            self.exec(&format!("--mode runs --minutes 3 {options}"), command).exits(1).json();
        let [found] = items(&summary["findings"]) else { panic!("{summary:#}") };
        let (folder, seconds) = (self.path(found["path"].as_str().unwrap()), &summary["seconds"]);
        println!("{command}: {} in {:.1} s", found["title"], seconds.as_f64().unwrap());
        assert!(
            found["kind"] == kind && found["minimised"] == true,
            "{}",
            read(&folder, "report.md")
        );
        folder
    }

    fn shrinks_to_one_stall(&self, kind: &str, options: &str, command: &str) {
        let folder = self.finds(kind, &format!("--runs 10 {options}"), command);
        let finding: Value = serde_json::from_str(&read(&folder, "finding.json")).unwrap();
        let (minimal, report) = (&finding["minimal"], read(&folder, "report.md"));
        let stall = report.lines().find(|line| line.contains("stall brought it on"));
        let stall = stall.and_then(|line| line.split(" With no stall").next());
        println!("  {}\n  {}", stall.unwrap_or_default(), minimal["rate"]);
        let has_one_stall = items(&minimal["case"]["plan"]["stalls"]).len() == 1;
        assert!(has_one_stall && share(&minimal["rate"]) >= 0.5, "{report}");
        assert!(!report.contains("cannot disassemble"), "{report}");
        self.fails_with_its_line(&finding, command);
    }

    /// Pastes the finding's line, if it has one, and builds with plain nvcc. Says whether it had one.
    fn fails_with_its_line(&self, finding: &Value, name: &str) -> bool {
        let pasted = &finding["leads"]["to_paste"];
        let Some(code) = pasted["code"].as_str() else { return false };
        let (file, line) = (pasted["above"]["file"].as_str().unwrap(), &pasted["above"]["line"]);
        let file = Path::new(file).file_name().unwrap().to_str().unwrap();
        println!("  {code} above {file}:{line}");
        let (copy, source) = (Bench::with_programs(), read(self.0.path(), file));
        let mut lines = Vec::from_iter(source.lines());
        lines.insert(line.as_u64().unwrap() as usize - 1, code);
        fs::write(copy.path(file), lines.join("\n")).unwrap();
        build_plainly(&copy, &Vec::from_iter(BUGGY.iter().filter(|it| it.name == name)), "");
        let run = |bench: &Bench| Command::new(bench.path(name)).output().unwrap();
        let with_line = run(&copy);
        assert!(!with_line.status.success() || with_line.stdout != run(self).stdout);
        true
    }

    /// And a stall has fired in most launches of its runs under stalls.
    fn passes(&self, options: &str, command: &str) {
        let summary = self.exec(options, command).exits(0).json();
        let count = |field: &str| summary[field].as_f64().unwrap();
        let (stalled, launches) = (count("stalled_launches"), count("launches"));
        println!(
            "{command}: clean in {:.1} s, {stalled} of {launches} launches stalled",
            count("seconds")
        );
        let under_stalls = launches * count("runs") / (count("runs") + count("controls"));
        assert!(stalled >= 0.6 * under_stalls, "{summary:#}");
    }
}

pub fn check_each<T>(all: impl IntoIterator<Item = T>, check: impl Fn(T)) {
    let checks = all.into_iter().map(|one| catch_unwind(AssertUnwindSafe(|| check(one))));
    assert_eq!(checks.filter(Result::is_err).count(), 0, "programs failed, as shown above");
}

fn finds_each(kind: &str) {
    let bench = Bench::with_programs();
    let programs = || BUGGY.iter().filter(|program| program.kind == kind);
    bench.build(programs().map(|program| program.build("")));
    check_each(programs(), |it| bench.shrinks_to_one_stall(kind, it.hunted_with, it.name));
}

#[test]
fn the_programs_compile_and_keep_all_their_sites() {
    let bench = Bench::with_programs();
    for (name, _) in SOURCES.iter().filter(|(name, _)| name.ends_with(".cu")) {
        let build = format!("-cubin -rdc={} {name}", name.starts_with("early_flag"));
        assert_eq!(bench.build([build]), "");
    }
    bench.build(["-c nvrtc.cpp".into()]);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn exec_finds_wrong_results() {
    finds_each("wrong-result");
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn exec_finds_hangs() {
    finds_each("hang");
}

/// With plain nvcc, and with no PTX.
fn build_plainly(bench: &Bench, programs: &[&Buggy], defines: &str) {
    let nvcc = bench.tool("nvcc");
    let build = |program: &Buggy| {
        let mut nvcc = Command::new(&nvcc);
        nvcc.args(["-gencode=arch=compute_90a,code=sm_90a", "-lineinfo", "-DGUARDED"]);
        Ran::of(nvcc.args(program.build(defines).split_whitespace()).current_dir(&bench.0))
            .exits(0);
    };
    std::thread::scope(|scope| programs.iter().for_each(|it| _ = scope.spawn(|| build(it))));
}

fn finds_each_in_machine_code(kind: &str) {
    let (bench, programs) =
        (Bench::with_programs(), Vec::from_iter(BUGGY.iter().filter(|it| it.kind == kind)));
    build_plainly(&bench, &programs, "");
    check_each(programs, |it| bench.shrinks_to_one_stall(kind, it.hunted_with, it.name));
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn patched_programs_give_their_wrong_results() {
    finds_each_in_machine_code("wrong-result");
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn patched_programs_give_their_hangs() {
    finds_each_in_machine_code("hang");
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn patched_programs_pass_once_they_are_fixed() {
    let bench = Bench::with_programs();
    build_plainly(&bench, &BUGGY.each_ref(), "-DFIX");
    check_each(BUGGY, |it| bench.passes(&format!("--runs 3 {}", it.hunted_with), it.name));
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn exec_gives_a_line_that_fails_without_it_and_replays_after_rebuilds() {
    let bench = Bench::with_programs();
    let (build, source) = ("peer_read.cu -o peer_read", read(bench.0.path(), "peer_read.cu"));
    bench.build([build.into()]);
    let folder = bench.finds("wrong-result", "--runs 10", "peer_read");
    let finding: Value = serde_json::from_str(&read(&folder, "finding.json")).unwrap();
    assert!(bench.fails_with_its_line(&finding, "peer_read"), "{}", read(&folder, "report.md"));

    let replay = |exit| {
        let replayed = bench.run(&format!("replay --trials 6 {}", folder.display())).exits(exit);
        println!("replay: {}", replayed.json());
        replayed.json()["hits"].as_u64().unwrap()
    };
    fs::write(bench.path("peer_read.cu"), format!("// Moved.\n\n{source}")).unwrap();
    bench.build([build.into()]);
    assert!(replay(1) >= 4);
    bench.build([format!("{build} -DFIX")]);
    assert_eq!(replay(0), 0);
}

/// Its guard ends the hang, since a build with the line has no fuse.
#[test]
#[ignore = "needs a Hopper GPU"]
fn exec_gives_a_line_that_hangs_without_it() {
    let bench = Bench::with_programs();
    bench.build(["double_arrive.cu -o double_arrive".into()]);
    let hunt = "exec --gpu 0 --mode runs --runs 3 --minutes 1.5 --max-faults 8 -- ./double_arrive";
    let summary = bench.run(hunt).exits(1).json();
    let folder = bench.path(summary["findings"][0]["path"].as_str().unwrap());
    let finding: Value = serde_json::from_str(&read(&folder, "finding.json")).unwrap();
    assert!(bench.fails_with_its_line(&finding, "double_arrive"), "{}", read(&folder, "report.md"));
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn exec_passes_the_fixes() {
    let bench = Bench::with_programs();
    bench.build(BUGGY.iter().map(|program| program.build("-DFIX")));
    check_each(&BUGGY, |it| {
        bench.passes(&format!("--minutes 0.5 --runs 6 {}", it.hunted_with), it.name)
    });
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn exec_rewrites_what_nvrtc_compiles() {
    let bench = Bench::with_programs();
    let build = |rest| format!("nvrtc.cpp {} -lcuda {rest}", bench.link("NVRTC"));
    bench.build(["-o nvrtc", "-DFIX -o fixed"].map(build));
    check_each(["ptx", "cubin"], |mode| {
        bench.shrinks_to_one_stall("wrong-result", "", &format!("nvrtc {mode}"));
        bench.passes("--minutes 0.5 --runs 3", &format!("fixed {mode}"));
    });
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn exec_follows_every_kind_of_launch() {
    let bench = Bench::with_programs();
    let per_thread = bench.behaviours("per_thread", "--default-stream per-thread");
    bench.build([bench.behaviours("behaviours", ""), per_thread]);
    let commands =
        ["graph", "reset", "cooperative", "rounds"].map(|mode| format!("behaviours {mode}"));
    let commands = commands.iter().map(String::as_str).chain(["per_thread plain"]);
    check_each(commands, |command| bench.passes("--minutes 0.5 --runs 2", command));
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn exec_takes_no_slow_program_for_a_hang() {
    let bench = Bench::with_programs();
    bench.build([bench.behaviours("behaviours", "")]);
    check_each(["slow", "sleep", "host-flag", "idle", "server"], |mode| {
        let options = match mode {
            "server" => "--minutes 0.1 --control-seconds 1.5",
            _ => "--minutes 0.3 --runs 1",
        };
        bench.passes(options, &format!("behaviours {mode}"));
    });
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn exec_forces_a_poll_inside_another_loop() {
    let bench = Bench::with_programs();
    bench.build([bench.behaviours("behaviours", "")]);
    let report = read(&bench.finds("hang", "", "behaviours late-round"), "report.md");
    assert!(report.contains("while (*announced < round)"), "{report}");
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn exec_dumps_what_fails_with_no_stalls() {
    let bench = Bench::with_programs();
    bench.build([bench.behaviours("behaviours", "")]);
    check_each([("fault", "store_to"), ("hang", "miss_barrier")], |(kind, kernel)| {
        let folder =
            bench.finds(kind, "--timeout 2 --keep-cublaslt-log", &format!("behaviours {kind}"));
        let report = read(&folder, "report.md");
        assert!(folder.join("dump.nvcudmp").exists() && report.contains(kernel), "{report}");
        if kind == "fault" {
            let log = folder.join("cublaslt.log");
            let read = bench.run(&format!("run --dry-run --cublaslt-log {}", log.display()));
            assert_eq!(read.exits(0).json()["distinct_calls"], 1);
        }
    });
}
