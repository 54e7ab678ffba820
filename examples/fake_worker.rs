//! A worker with no GPU, for the tests in `tests/`, which start it through `tools.worker`. It speaks
//! the protocol of `src/protocol.rs`. Usage: `fake_worker FOLDER list|calibrate|spin|serve`.
//!
//! `FOLDER/bugs` has one bug for each GPU, with commas between them. It is read for each job, so a
//! test can fix or break a GPU under a running stressd. `FOLDER/events` gets a line for each `spawn` and first job (`start`),
//! `fault`, `hang`, `warm-up` and `dump`, and `busy` once a worker has answered 40 jobs. A dump that has begun
//! (`dumping`) lasts while `FOLDER/hold-dump` exists.
//!
//! `FOLDER/timer-step` holds the step of the timer, which is also the least that a sleep takes: 32 ns
//! with no such file. The event `calibrate` is a measurement, and `too-fine` a trial whose stalls or
//! fuses are too short for that step.
//!
//! `FOLDER/machine.json` gives the `device`, `cuda` and `watchdog_ms` of another machine than an H100. Its hangs
//! pass in real time, and end with the event `watchdog` if it has one. It can also `spin` and `rest`. At each
//! event the fake NVML plays what it holds for that.
//!
//! | bug | what the GPU does |
//! |---|---|
//! | `none` | passes everything |
//! | `hang`, `wrong` | fails so when warp 3, and not warp 2, sleeps 400 ns or more at site 3 |
//! | `wrong-in-2` | as `wrong` with those two warps exchanged, which is how the fake driver fails |
//! | `overwrite` | as `wrong`, which holding all other warps back at site 4 cures; but nothing cures this. It takes 0.5 s while `FOLDER/slow-after-wrong` exists |
//! | `specimen` | as `hang`, but not in a fixed twin |
//! | `slow` | as `hang` if the fuse forces early, but given time the wait ends |
//! | `fault` | raises an exception when K is no multiple of 4 |
//! | `illegal` | raises an exception in every trial |
//! | `miscompiled` | gives wrong results with the first module that it meets, and notes `passed` for the others |
//! | `freeze` | hangs in every trial, at a wait with no fuse |
//! | `library` | leaves out the tail of K in a library call that splits K |
//! | `half-library` | as `library`, in every second trial |
//! | `crowded` | as `library`, and once a worker has had eight such hits, one generated kernel raises an exception |
//! | `short-k` | as `library`, but only where K is under 10,000 |
//! | `unsplit` | leaves out the tail of K in a library call that does not split K |
//! | `claimed` | gives wrong values in any library call while a lower SM count is claimed |
//! | `odd-n` | gives wrong values in a library call whose N is 3 more than a multiple of 4 |
//! | `misaligned` | raises that exception in a call whose C is separate, and padded unlike D |
//! | `picky`, `failing` | refuses a pinned algorithm with the id 66, or returns an error for it |
//! | `flaky` | gives what `library` does, once in 50 trials of any call |
//! | `exclusive` | passes everything, and says that it takes one process only |
//! | `deaf` | passes everything, and no stall fires |
//! | `unpatchable` | passes everything, but the Sanitizer API refuses it |
//! | `mispatched` | gives wrong results in every trial that has the Sanitizer API |
//! | `refuse` | has no memory for any trial |
//! | `crash`, `babble`, `mute` | the worker exits, writes nonsense, or falls silent at each trial |
//! | `crash-once` | the first worker exits at its first trial |
//! | `blind` | fails the health check |

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufRead, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc;
use std::time::{Duration, Instant, UNIX_EPOCH};
use std::{env, fs, process, thread};

use serde_json::{Value, json};

const GUILTY_SITE: u64 = 3;
const CLOSED_CTAS: u64 = 40;
const BUSY_JOBS: usize = 40;
/// A trial takes some time, so that a fake campaign leaves the CPU to other tests.
const TRIAL_TIME: Duration = Duration::from_micros(300);
const HEARTBEAT: Duration = Duration::from_millis(50);
const POWER_PHASE: Duration = Duration::from_millis(1350);

static TRIALS: AtomicU32 = AtomicU32::new(0);

#[derive(Clone)]
struct Gpu {
    folder: PathBuf,
    index: usize,
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_default()
}

fn done(ending: Value, fired: &[usize], algorithm: &Value) {
    done_in(&[], ending, fired, algorithm)
}

fn done_in(closed: &[Value], ending: Value, fired: &[usize], algorithm: &Value) {
    let report = json!({
        "ending": ending, "fired": fired, "algorithm": algorithm, "burst_ns": 50_000, "closed_kernels": closed,
    });
    println!("{}", json!({ "done": report }));
}

/// The one that a job with the Sanitizer API launches. Its first six instructions are barriers.
fn closed_kernel(job: &Value) -> Option<Value> {
    let site = |place: u64| {
        json!({
            "function": "nvjet_fake", "opcode": "barrier", "frames": [], "ordinal": place,
            "offset": 16 * place, "is_closed": true,
        })
    };
    let sites = Vec::from_iter((0..6).filter(|_| job["closed"] == "survey").map(site));
    let kernel = json!({ "symbol": "nvjet_fake", "geometry": [CLOSED_CTAS, 8], "sites": sites });
    (!job["closed"].is_null()).then_some(kernel)
}

/// The last 16 rows of the first 32 columns are off by 3.
fn wrong(problem: &Value, missing_tail: Option<u64>) -> Value {
    let (m, n) = (number(&problem["m"]), number(&problem["n"]));
    let (top, width) = (m.saturating_sub(16), n.min(32));
    let mut map = [0_u32; 32];
    for (row, column) in (top..m).flat_map(|row| (0..width).map(move |column| (row, column))) {
        map[(32 * row / m) as usize] |= 1 << (32 * column / n);
    }
    let elements = (0..width.min(4)).map(|column| {
        json!({ "batch": 0, "row": top, "column": column, "expected": 7, "got": 4.0, "unwritten": false })
    });
    json!({ "wrong": {
        "class": if missing_tail.is_some() { "missing-tail" } else { "wrong-values" },
        "launch": 0, "wrong_launches": 1, "outputs": m * n * number(&problem["batch"]),
        "wrong": (m - top) * width, "unwritten": 0, "out_of_bounds": 0,
        "rows": [top, m - 1], "columns": [0, width - 1],
        "elements": elements.collect::<Vec<_>>(), "map": map, "missing_tail": missing_tail,
    } })
}

fn all_unwritten(problem: &Value) -> Value {
    let mut ending = wrong(problem, None);
    let outputs = ending["wrong"]["outputs"].clone();
    ending["wrong"]["class"] = json!("unwritten");
    (ending["wrong"]["wrong"], ending["wrong"]["unwritten"]) = (outputs.clone(), outputs);
    ending
}

/// The heuristics offer two algorithms, and the second splits K if it may.
fn algorithm_of(call: &Value) -> Option<Value> {
    let offer = |splits: u64| {
        json!({
            "id": 21, "tile": 15, "stages": 12, "splits": splits, "reduction": 2 * (splits - 1),
            "swizzle": 0, "custom": 0, "inner_shape": 0, "cluster": 0,
        })
    };
    let offers = [offer(1), offer(2)];
    let offers = &offers[..if call["allow_split_k"] == true { 2 } else { 1 }];
    let (how, which) = call["algorithm"].as_object()?.iter().next()?;
    match how.as_str() {
        "Pinned" => Some(which),
        "Heuristic" => offers.get(number(which) as usize),
        "OtherThan" => offers.iter().find(|offer| *offer != which),
        _ => offers.last(),
    }
    .cloned()
}

fn described_in(folder: &Path) -> Option<Value> {
    Some(serde_json::from_slice(&fs::read(folder.join("machine.json")).ok()?).unwrap())
}

fn sleep_for_ever() -> ! {
    loop {
        thread::park();
    }
}

impl Gpu {
    fn all(folder: PathBuf) -> Vec<Gpu> {
        let count = fs::read_to_string(folder.join("bugs")).unwrap().split_terminator(',').count();
        (0..count).map(|index| Gpu { folder: folder.clone(), index }).collect()
    }

    /// No two tests share a GPU.
    fn uuid(&self) -> String {
        let mut hasher = DefaultHasher::new();
        self.folder.hash(&mut hasher);
        format!("GPU-{:08x}-fa4e-0000-0000-{:012x}", self.index, hasher.finish() >> 16)
    }

    fn bug(&self) -> String {
        let bugs = fs::read_to_string(self.folder.join("bugs")).unwrap();
        bugs.split(',').nth(self.index).unwrap().into()
    }

    fn note(&self, event: &str) {
        let events = fs::File::options().create(true).append(true).open(self.folder.join("events"));
        events.unwrap().write_all(format!("{event} {}\n", process::id()).as_bytes()).unwrap();
        let nvml = PathBuf::from(env::var_os("FAKE_NVML").unwrap_or_default());
        if let Ok(trace) = fs::read_to_string(nvml.join(format!("on-{event}"))) {
            // A trace with another number plays from its start.
            let (rows, new) =
                (trace.split_once('\n').unwrap().1, nvml.join(process::id().to_string()));
            fs::write(&new, format!("{}\n{rows}", fastrand::u32(1..))).unwrap();
            fs::rename(new, nvml.join("0.trace")).unwrap();
        }
    }

    fn spin_and_rest(&self) {
        described_in(&self.folder).expect("only a described machine draws power");
        let phase = |event| {
            self.note(event);
            thread::sleep(POWER_PHASE);
            UNIX_EPOCH.elapsed().unwrap()
        };
        println!("{}", json!([UNIX_EPOCH.elapsed().unwrap(), phase("spin"), phase("rest")]));
    }

    fn is_first_module(&self, job: &Value) -> bool {
        let (path, module) = (self.folder.join("first-module"), job["cubin"].to_string());
        let _ = fs::File::create_new(&path).and_then(|mut file| file.write_all(module.as_bytes()));
        fs::read_to_string(path).unwrap() == module
    }

    fn timer_step(&self) -> u64 {
        fs::read_to_string(self.folder.join("timer-step")).map_or(32, |step| step.parse().unwrap())
    }

    fn calibrate(&self) {
        self.note("calibrate");
        let step = self.timer_step();
        let sleeps = [100, 200, 400, 800, 1600, 3200, 6400, 25_600, 100_000].map(|asked: u64| {
            let [least, median, most] = [asked / 2, asked, 2 * asked].map(|ns| ns.max(step));
            json!({ "asked_ns": asked, "least_ns": least, "median_ns": median, "most_ns": most })
        });
        let empty = json!({ "ctas": 132, "threads": 128, "launch_to_end_ns": 9000, "start_spread_ns": step });
        let figures = json!({
            "null_kernels": [empty], "timer_step_ns": step, "timer_read_ns": 20, "sleeps": sleeps,
        });
        println!("{figures}");
    }

    fn dump(&self) {
        eprintln!("coredump: Starting GPU coredump generation");
        self.note("dumping");
        while self.folder.join("hold-dump").exists() {
            thread::sleep(Duration::from_millis(10));
        }
        fs::write(env::var("CUDA_COREDUMP_FILE").unwrap(), "not a real dump").unwrap();
        self.note("dump");
        eprintln!("coredump: All done (took 00s)");
    }

    fn hang(&self, waits: &Value) -> ! {
        let pipe = env::var("CUDA_COREDUMP_PIPE").unwrap();
        nix::unistd::mkfifo(pipe.as_str(), nix::sys::stat::Mode::S_IRWXU).unwrap();
        let mut pipe = fs::File::options().read(true).write(true).open(pipe).unwrap();
        let gpu = self.clone();
        thread::spawn(move || pipe.read_exact(&mut [0]).map(|()| gpu.dump()));
        self.note("hang");
        // The supervisor counts time in heartbeats, so quick ones make a hang quick to confirm.
        let heartbeat = json!({ "phase": "waiting", "steps": 1, "launch": 0, "standing": waits });
        let (machine, started) = (described_in(&self.folder), Instant::now());
        let watchdog = machine.as_ref().and_then(|machine| machine["watchdog_ms"].as_u64());
        while watchdog.is_none_or(|ms| started.elapsed() < Duration::from_millis(ms)) {
            println!("{}", json!({ "heartbeat": heartbeat }));
            thread::sleep(if machine.is_some() { HEARTBEAT } else { Duration::from_millis(2) });
        }
        self.note("watchdog");
        let timeout = json!({ "error": "CUDA_ERROR_LAUNCH_TIMEOUT", "launch": 0 });
        done(json!({ "fault": timeout }), &[], &Value::Null);
        sleep_for_ever()
    }

    /// An exception leaves the context unusable, so the worker runs nothing more.
    fn fault(&self, error: &str, algorithm: &Value) -> ! {
        self.note("fault");
        if env::var("CUDA_ENABLE_COREDUMP_ON_EXCEPTION").is_ok_and(|value| value == "1") {
            self.dump();
        }
        let fault = json!({ "error": error, "launch": 0 });
        done(json!({ "fault": fault }), &[], algorithm);
        sleep_for_ever()
    }

    fn run(&self, job: &Value) {
        // A capture counts as one word.
        let one_word = json!({ "m": 1, "n": 1, "k": 4, "batch": 1 });
        let (bug, problem) = (self.bug(), job["recipe"]["check"].get("exact").unwrap_or(&one_word));
        let Some(step) = job["recipe"]["steps"].get(0) else {
            let ending = if bug == "blind" { json!("pass") } else { all_unwritten(problem) };
            return done(ending, &[], &Value::Null);
        };
        thread::sleep(TRIAL_TIME);
        let refuse =
            |reason: &str| done(json!({ "refused": { "unsupported": reason } }), &[], &Value::Null);
        if job["is_warm_up"] == true {
            self.note("warm-up");
            return refuse("it was only a warm-up");
        }
        let Some(algorithm) = step.get("LtMatmul").map_or(Some(Value::Null), algorithm_of) else {
            return refuse("cuBLASLt offers no such algorithm for this call");
        };
        if let Ok(log) = env::var("CUBLASLT_LOG_FILE") {
            fs::write(log, format!("[cublasLt][Trace][cublasLtMatmul] {algorithm}\n")).unwrap();
        }
        let grid = step["Launch"]["grid"].as_array();
        let ctas: u64 = grid.map_or(CLOSED_CTAS, |grid| grid.iter().map(number).product());
        let closed = closed_kernel(job);
        let has_sanitizer = env::var_os("STRESSD_SANITIZER_CALLS").is_some();
        assert!(closed.is_none() || has_sanitizer && env::var_os("CUDA_COREDUMP_PIPE").is_none());
        let stalls = job["stalls"].as_array().unwrap();
        let step = self.timer_step();
        if number(&job["fuses"]["beat_ns"]) < 500 * step
            || stalls.iter().any(|stall| number(&stall["ns"]) < step / 4)
        {
            self.note("too-fine");
        }
        let fires = |stall: &Value| {
            bug != "deaf"
                && number(&stall["ctas"]["first"]) < ctas
                && number(&stall["launches"]["first"]) < number(&job["conditions"]["burst"])
        };
        let fired: Vec<usize> = (0..stalls.len()).filter(|&index| fires(&stalls[index])).collect();
        let race = fired.iter().map(|&index| &stalls[index]).find(|stall| {
            number(&stall["site"]) == GUILTY_SITE
                && number(&stall["warps"]) & 0b1100
                    == if bug == "wrong-in-2" { 0b100 } else { 0b1000 }
                && number(&stall["ns"]) >= 400
        });
        let waits = race.map(|stall| {
            let (launch, cta) = (&stall["launches"]["first"], &stall["ctas"]["first"]);
            json!([{ "site": GUILTY_SITE, "launch": launch, "cta": cta, "warp": 3, "address": 1024, "parity": 0 }])
        });
        let is_cured = matches!(&stalls[..], [_, hold] if hold["site"] == GUILTY_SITE + 1 && hold["warps"] == u32::MAX);
        let forcing = number(&job["fuses"]["force_after_beats"]) < 100;
        let planted = bug == "specimen" && job["recipe"]["source"]["defines"]["FIXED"] == 0;
        let ending = match (if planted { "hang" } else { bug.as_str() }, waits) {
            ("hang" | "slow", Some(waits)) if forcing => {
                json!({ "forced": { "waits": waits, "context_lost": false } })
            }
            ("hang", Some(waits)) => self.hang(&waits),
            ("freeze", _) => self.hang(&json!([])),
            ("wrong" | "wrong-in-2", Some(_)) if !is_cured => wrong(problem, None),
            ("overwrite", Some(_)) => {
                let is_slow = self.folder.join("slow-after-wrong").exists();
                thread::sleep(Duration::from_millis(if is_slow { 500 } else { 0 }));
                wrong(problem, None)
            }
            ("library", _) if number(&algorithm["splits"]) > 1 => wrong(problem, Some(1)),
            ("half-library", _)
                if number(&algorithm["splits"]) > 1
                    && TRIALS.fetch_add(1, Ordering::Relaxed).is_multiple_of(2) =>
            {
                wrong(problem, Some(1))
            }
            ("crowded", _) if number(&algorithm["splits"]) > 1 => {
                if TRIALS.fetch_add(1, Ordering::Relaxed) == 7
                    && fs::create_dir(self.folder.join("once")).is_ok()
                {
                    drop(fs::create_dir(self.folder.join("crowded")));
                }
                wrong(problem, Some(1))
            }
            ("crowded", _)
                if algorithm.is_null() && fs::remove_dir(self.folder.join("crowded")).is_ok() =>
            {
                self.fault("CUDA_ERROR_ILLEGAL_INSTRUCTION", &algorithm)
            }
            ("short-k", _)
                if number(&algorithm["splits"]) > 1 && number(&problem["k"]) < 10_000 =>
            {
                wrong(problem, Some(1))
            }
            ("unsplit", _) if algorithm["splits"] == 1 => wrong(problem, Some(1)),
            ("flaky", _) if TRIALS.fetch_add(1, Ordering::Relaxed) % 50 == 49 => {
                wrong(problem, Some(1))
            }
            ("fault", _) if !number(&problem["k"]).is_multiple_of(4) => {
                self.fault("CUDA_ERROR_ILLEGAL_INSTRUCTION", &algorithm)
            }
            ("claimed", _) if env::var_os("STRESSD_CLAIMED_SMS").is_some() => wrong(problem, None),
            ("odd-n", _) if number(&problem["n"]) % 4 == 3 => wrong(problem, None),
            ("misaligned", _)
                if problem["c"].get("Separate").is_some_and(|c| c["ld"] != problem["d"]["ld"]) =>
            {
                self.fault("CUDA_ERROR_MISALIGNED_ADDRESS", &algorithm)
            }
            ("picky", _) if algorithm["id"] == 66 => return refuse("it has no such algorithm"),
            ("failing", _) if algorithm["id"] == 66 => {
                let error = json!({ "library-error": "CUBLAS_STATUS_EXECUTION_FAILED" });
                return done(json!({ "refused": error }), &[], &Value::Null);
            }
            ("illegal", _) => self.fault("CUDA_ERROR_ILLEGAL_INSTRUCTION", &algorithm),
            ("miscompiled", _) if self.is_first_module(job) => wrong(problem, None),
            ("miscompiled", _) => {
                self.note("passed");
                json!("pass")
            }
            ("unpatchable", _) if closed.is_some() => {
                let why = json!({ "no-sanitizer": "it does not support this GPU" });
                return done(json!({ "refused": why }), &[], &Value::Null);
            }
            ("mispatched", _) if closed.is_some() => wrong(problem, None),
            ("refuse", _) => return done(json!({ "refused": "out-of-memory" }), &[], &Value::Null),
            ("crash", _) => process::exit(9),
            ("crash-once", _) if fs::create_dir(self.folder.join("crashed")).is_ok() => {
                process::exit(9)
            }
            ("babble", _) => return println!("this is not the protocol"),
            ("mute", _) => sleep_for_ever(),
            _ => json!("pass"),
        };
        done_in(closed.as_slice(), ending, &fired, &algorithm);
    }

    fn serve(&self) {
        self.note("spawn");
        let (queue, jobs) = mpsc::channel();
        // As the real one, it ends with its supervisor, whatever it is doing.
        thread::spawn(move || {
            let lines = std::io::stdin().lock().lines();
            let _ = lines.map_while(Result::ok).try_for_each(|line| queue.send(line));
            process::exit(0)
        });
        for (answered, job) in jobs.iter().enumerate() {
            match answered {
                0 => self.note("start"),
                BUSY_JOBS => self.note("busy"),
                _ => {}
            }
            self.run(&serde_json::from_str(&job).unwrap());
        }
    }
}

fn main() {
    let arguments: Vec<String> = env::args().collect();
    let gpus = Gpu::all(arguments[1].clone().into());
    let h100 = json!({ "cuda": 13000, "device": {
        "name": "Fake H100", "capability": 90, "sms": 132, "shared_per_cta": 232_448,
        "shared_per_sm": 233_472, "threads_per_sm": 2048, "memory_budget": 80_u64 << 30,
    } });
    let machine = described_in(Path::new(&arguments[1])).unwrap_or(h100);
    if arguments[2] == "list" {
        let (device, watchdog) = (&machine["device"], machine["watchdog_ms"].is_u64());
        let listed = |gpu: &Gpu| json!({ "uuid": gpu.uuid(), "device": device, "watchdog": watchdog, "exclusive": gpu.bug() == "exclusive" });
        let gpus: Vec<Value> = gpus.iter().map(listed).collect();
        return println!("{}", json!({ "cuda": machine["cuda"], "gpus": gpus }));
    }
    let kind =
        if machine["device"]["name"].to_string().contains(" MIG ") { "MIG-" } else { "GPU-" };
    let visible = env::var("CUDA_VISIBLE_DEVICES").unwrap();
    let gpu = gpus.iter().find(|gpu| gpu.uuid().replace("GPU-", kind) == visible).unwrap();
    match &*arguments[2] {
        "calibrate" => gpu.calibrate(),
        "spin" => gpu.spin_and_rest(),
        "once" => eprintln!("the fake worker runs no machine code"),
        _ => gpu.serve(),
    }
}
