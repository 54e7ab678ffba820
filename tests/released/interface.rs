//! Each test lists a part of the interface, one fact a line. Every line of every release must be there.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use regex::Regex;
use serde_json::{Value, json};

use crate::common::{Ran, Running, Sandbox, names_in, repository};
use crate::fake_nvml::{FakeNvml, recorded};
use crate::machine::Machine;
use crate::service::{self, Service};

/// Their keys are data, such as the names of a workload's parameters.
const MAPS: [&str; 5] = ["params", "not_run", "skipped_by_reason", "never_stalled", "refused"];

#[derive(Default)]
struct Facts(BTreeSet<String>);

impl Facts {
    /// The path and the type of each value. A null may be of any type.
    fn add_fields(&mut self, path: &str, value: &Value) {
        self.0.insert(path.into());
        let kind = match value {
            Value::Null => return,
            Value::Bool(_) => "boolean",
            Value::Number(_) => "number",
            Value::String(_) => "string",
            Value::Array(items) => {
                items.iter().for_each(|item| self.add_fields(&format!("{path}[]"), item));
                "array"
            }
            Value::Object(fields) => {
                let is_a_map = MAPS.iter().any(|map| path.ends_with(&format!(".{map}")));
                for (name, field) in fields.iter().filter(|_| !is_a_map) {
                    self.add_fields(&format!("{path}.{name}"), field);
                }
                "object"
            }
        };
        self.0.insert(format!("{path}: {kind}"));
    }

    fn add_result(&mut self, name: &str, ran: Ran) -> Value {
        self.0.insert(format!("{name} exits with {}", ran.code.unwrap()));
        self.add_fields(name, &ran.json());
        ran.json()
    }

    /// Also writes today's list, which is the next release's fixture.
    #[track_caller]
    fn hold(self, file: &str) {
        let Facts(facts) = self;
        let today = Path::new(env!("CARGO_TARGET_TMPDIR")).join("interface");
        let says_more = |line: &String| {
            let typed = format!("{line}: ");
            facts.range(typed.clone()..).next().is_some_and(|next| next.starts_with(&typed))
        };
        let lines = facts.iter().filter(|line| !says_more(line));
        fs::create_dir_all(&today).unwrap();
        fs::write(today.join(file), String::from_iter(lines.map(|it| it.clone() + "\n"))).unwrap();

        let releases = repository("tests/fixtures/releases");
        for release in names_in(&releases) {
            let frozen = fs::read_to_string(releases.join(&release).join("interface").join(file));
            let frozen = frozen.unwrap();
            let lost: Vec<&str> = frozen.lines().filter(|line| !facts.contains(*line)).collect();
            assert!(frozen.lines().count() > 10 && lost.is_empty(), "{release} had {lost:#?}");
        }
    }
}

#[test]
fn commands_and_flags() {
    let (sandbox, mut facts, mut commands) =
        (Sandbox::new(), Facts::default(), vec![String::new()]);
    let subcommand = Regex::new(r"(?m)^  ([a-z][a-z-]+)  ").unwrap();
    let flag =
        Regex::new(r"(?m)^ +(-\w)?,? +(--[a-z-]+)( <)?.*?(?:possible values: (.*)\])?$").unwrap();
    while let Some(command) = commands.pop() {
        facts.0.insert(format!("stressd{command}"));
        // Its flags are nvcc's.
        if command == " nvcc" {
            continue;
        }
        let help = sandbox.run(&format!("{command} -h")).exits(0).stdout;
        let below = subcommand.captures_iter(&help).filter(|found| &found[1] != "help");
        commands.extend(below.map(|found| format!("{command} {}", &found[1])));
        for found in flag.captures_iter(&help) {
            let values = found.get(4).map_or("VALUE", |values| values.as_str()).split(", ");
            for (name, value) in values.flat_map(|value| [1, 2].map(|at| (found.get(at), value))) {
                let value = found.get(3).map(|_| format!(" {value}")).unwrap_or_default();
                facts.0.extend(name.map(|it| format!("stressd{command} {}{value}", it.as_str())));
            }
        }
    }
    facts.hold("flags.txt");
}

#[test]
fn results_of_a_workload() {
    let (sandbox, mut facts) = (Sandbox::with_gpus("hang"), Facts::default());
    let summary = facts.add_result("run", sandbox.hunt("--seed 1 --workload phase-lap"));
    facts.0.insert(format!("run finds {}", summary["findings"][0]["id"]));
    fs::copy(repository("tests/fixtures/cublaslt/pytorch-h200-13.1.log"), sandbox.path("log"))
        .unwrap();
    fs::copy(repository("tests/fixtures/ptx/phase_lap.cu"), sandbox.path("k.cu")).unwrap();
    let mut add = |name: &str, line: &str| {
        facts.add_result(name, sandbox.run(&format!("--json {line}")));
    };
    add("replay", "replay phase-lap --trials 3");
    add("replay-of-nothing", "replay no-such-finding");
    add("report", "report phase-lap --bundle out.tar.gz");
    add("corpus-list", "corpus list");
    add("corpus-check", "corpus check");
    add("corpus-merge", "--corpus other corpus merge corpus");
    add("corpus-mute", "--corpus other corpus mute phase-lap");
    add("corpus-prune", "corpus prune");
    add("dry-run", "run --dry-run --seed 1 --variants 1 --workload gemm");
    add("dry-run-of-a-log", "run --dry-run --cublaslt-log log");
    add("doctor", "doctor");
    sandbox.set_bugs("specimen");
    add("selftest", "selftest --seed 1 --specimen phase-lap");
    sandbox.set_bugs("none");
    add("bench", "bench --only launch-rate");
    add("corpus-check-when-fixed", "corpus check");
    add("minimize-when-fixed", "minimize phase-lap");
    facts.add_result("sites", sandbox.with_all_tools().run("--json sites k.cu"));
    facts.hold("workload.txt");
}

#[test]
fn results_of_a_command() {
    let (machine, mut facts) = (Machine::new(), Facts::default());
    for steps in ["healthy", "hangs"] {
        facts.add_result(&format!("exec-{steps}"), machine.exec("--json --runs 2", steps));
    }
    // Only a line that has been built is given, so it takes another hunt to show one.
    let built = Machine::new().with_all_tools().hunt_in_its_own_build("corrupts", "exit 1").json();
    facts.add_fields("exec-hangs.findings[].to_paste", &built["findings"][0]["to_paste"]);
    facts.add_result("replay", machine.run("--json replay hangs --trials 1"));
    facts.add_result("exec-false", machine.run("--json exec --runs 1 -- false"));
    facts.hold("command.txt");
}

#[test]
fn results_of_the_hang_watch() {
    let (sandbox, nvml, mut facts) =
        (Sandbox::new(), FakeNvml::with_gpus(&["GPU-a"]), Facts::default());
    nvml.play(0, &recorded("hang_one_cta"));
    nvml.set_processes(0, &[4_200_001], &[]);
    nvml.raise_xid(0, 31);
    let watch = Running::start(sandbox.command("watch --once --json").envs(nvml.variables()));
    let result = facts.add_result("watch", watch.finish());
    let record = sandbox.read(result["hangs"][0]["path"].as_str().unwrap());
    facts.add_fields("record", &serde_json::from_str(&record).unwrap());
    facts.add_result("variables", sandbox.run("watch --variables --json"));
    facts.hold("watch.txt");
}

#[test]
fn routes_and_metrics_of_the_daemon() {
    let (sandbox, mut facts) = (service::sandbox("hang", "phase-lap"), Facts::default());
    sandbox.set("daemon.on_finding", json!(["sh", "-c", "cat > ticket.new; mv ticket.new ticket"]));
    let nvml = service::nvml_for(&sandbox);
    nvml.play(0, &recorded("hang_one_cta"));
    nvml.raise_xid(0, 13);
    let mut service = Service::with_nvml(&sandbox, &nvml);
    service.running.wait_for("a ticket", |_| sandbox.path("ticket").exists());
    let mut ticket: Value = serde_json::from_str(&sandbox.read("ticket")).unwrap();
    let status = service.wait_for("coverage", |status| {
        status["gpus"][0]["coverage"][0].is_object() && status["findings"][0]["id"] == ticket["id"]
    });
    facts.add_fields("status.json", &status);
    let report = format!("/findings/{}", ticket["id"].as_str().unwrap());
    for route in ["/", "/healthz", "/metrics", "/status.json", &report] {
        facts.0.insert(format!("{route} answers {}", service.get(route).0));
    }
    // The stored findings hold what is in it.
    ticket["finding"] = json!({});
    facts.add_fields("on_finding", &ticket);
    let values = Regex::new(r#"="(?:[^"\\]|\\.)*"| [^ ]+$"#).unwrap();
    for line in service.get("/metrics").1.lines() {
        facts.0.extend(line.starts_with("# TYPE").then(|| line.into()));
        facts.0.extend((!line.starts_with('#')).then(|| values.replace_all(line, "").into()));
    }
    facts.hold("daemon.txt");
}
