//! A sandbox with the fake driver, its client and their kernels. `client.c` lists the client's steps.

use std::fs;
use std::ops::Deref;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::common::{Ran, Running, STRESSD, Sandbox, items, repository};
use crate::fake_nvml::{FakeNvml, recorded};

pub const KERNELS: &str = include_str!("../fixtures/exec/kernels.cu");

/// `./main` holds the kernels as `stressd nvcc` builds them, and writes down the fat binary that it
/// registers. The fake driver cannot run that, so the script runs WITH_A_LINE in its place.
const WITH_ITS_OWN_BUILD: &str = r#"./main
for given in "$STRESSD_BUILDS_V1"/replaced/*; do
    for registered in fatbin*; do
        if cmp -s "$given" "$registered"; then cp "$given" tried; WITH_A_LINE; fi
    done
done
./client k.ptx KERNEL"#;

/// The folder of the driver, the client, and `k.ptx`.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("exec");
    fs::create_dir_all(&folder).unwrap();
    for (sources, flags) in [
        (
            "driver.c device.c dump.c events.c graphs.c sanitizer.c",
            "-shared -fPIC -Wl,-soname,libcuda.so.1 -o libcuda.so.1",
        ),
        ("client.c", "libcuda.so.1 -o client"),
    ] {
        let mut cc = Command::new("cc");
        cc.args("-O1 -pthread -Wall -Wextra -Wno-unused-parameter -Werror".split(' '));
        cc.args(sources.split(' ').map(|name| repository("tests/fixtures/exec").join(name)));
        Ran::of(cc.args(flags.split(' ')).current_dir(&folder)).exits(0);
    }
    rewrite(KERNELS, &folder);
    folder
});

fn rewrite(source: &str, folder: &Path) {
    fs::write(folder.join("kernels.cu"), source).unwrap();
    let mut sites = Command::new(STRESSD);
    Ran::of(sites.args(["sites", "kernels.cu", "--emit", "k.ptx"]).current_dir(folder)).exits(0);
}

pub struct Machine {
    sandbox: Sandbox,
    pub nvml: FakeNvml,
    /// For the fake driver.
    pub variables: Vec<(&'static str, String)>,
}

impl Deref for Machine {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Machine {
    /// Its NVML always shows the hang signature, so only stressd's timeouts prevent a false alarm.
    pub fn new() -> Machine {
        let sandbox = Sandbox::with_gpus("none");
        let nvml = FakeNvml::with_gpus(&[&sandbox.gpu_uuids()[0]]);
        nvml.play(0, &[recorded("hang_one_cta").pop().map(at_once).unwrap()]);
        Machine::of(sandbox, nvml)
    }

    pub fn of(sandbox: Sandbox, nvml: FakeNvml) -> Machine {
        let variables =
            vec![("FAKE_UUID", sandbox.gpu_uuids()[0]["GPU-".len()..].replace('-', ""))];
        fs::remove_file(sandbox.path("lib/libnvidia-ml.so.1")).unwrap();
        let nvml_library = nvml.variables()[0].1.join("libnvidia-ml.so.1");
        symlink(nvml_library, sandbox.path("lib/libnvidia-ml.so.1")).unwrap();
        fs::remove_file(sandbox.path("lib/libcuda.so.1")).unwrap();
        symlink(BUILT.join("libcuda.so.1"), sandbox.path("lib/libcuda.so.1")).unwrap();
        symlink(BUILT.join("client"), sandbox.path("client")).unwrap();
        fs::copy(BUILT.join("k.ptx"), sandbox.path("k.ptx")).unwrap();
        Machine { sandbox, nvml, variables }
    }

    pub fn with_all_tools(self) -> Machine {
        Machine { sandbox: self.sandbox.with_all_tools(), ..self }
    }

    /// As a user who has edited the kernels does.
    pub fn rebuild(&self, source: &str) {
        rewrite(source, &self.path(""));
    }

    /// `NAME.ptx`, which has not been rewritten. Its one kernel has this name, and a bug of this effect.
    pub fn add_module(&self, name: &str, effect: &str) {
        let ptx = include_str!("../fixtures/exec/plain.ptx");
        self.write(&format!("{name}.ptx"), ptx.replace("NAME", name).replace("EFFECT", effect));
    }

    /// stressd with the words of `line`, and then `more` as they are.
    pub fn start(&self, line: &str, more: &[&str]) -> Running {
        let mut stressd = self.command(line);
        stressd.args(more).envs([self.nvml.variables()[1]]);
        Running::start(stressd.envs(self.variables.clone()))
    }

    pub fn run(&self, line: &str) -> Ran {
        self.start(line, &[]).finish()
    }

    pub fn exec(&self, options: &str, steps: &str) -> Ran {
        self.run(&format!("exec --seed 1 {options} -- ./client k.ptx {steps}"))
    }

    pub fn start_script(&self, options: &str, script: &str) -> Running {
        self.start(&format!("exec --seed 1 {options} -- sh -c"), &[script])
    }

    /// It needs all the tools. A run with a line to paste leaves its fat binary in `tried`.
    pub fn hunt_in_its_own_build(&self, kernel: &str, with_a_line: &str) -> Ran {
        self.rebuild(&format!("{KERNELS}int main() {{}}\n"));
        let spy = repository("tests/fixtures/loading/registering_runtime.c");
        Ran::of(self.program("cc").arg(spy).args(["-c", "-o", "spy.o"])).exits(0);
        let spy = "spy.o -Xlinker --wrap=__cudaRegisterFatBinary";
        self.run(&format!("nvcc -arch=sm_90a kernels.cu {spy} -o main")).exits(0);
        let script =
            WITH_ITS_OWN_BUILD.replace("KERNEL", kernel).replace("WITH_A_LINE", with_a_line);
        self.start_script("--json --mode runs --runs 4", &script).finish()
    }

    #[track_caller]
    pub fn has_no_findings(&self) {
        assert_eq!(self.run("corpus list --json").json()["findings"], json!([]));
    }

    /// Of a hunt that must end with just one finding.
    #[track_caller]
    pub fn find(&self, options: &str, steps: &str) -> Found {
        Found::in_summary(self.exec(&format!("--json --runs 4 {options}"), steps))
    }
}

fn at_once(mut row: Value) -> Value {
    row["ms"] = 0.into();
    row
}

/// The number of the line of `source` that has this comment.
pub fn line_of(source: &str, comment: &str) -> usize {
    1 + source.lines().position(|line| line.ends_with(comment)).unwrap()
}

pub struct Found {
    pub summary: Value,
    pub id: String,
    pub folder: PathBuf,
}

impl Found {
    #[track_caller]
    pub fn in_summary(ran: Ran) -> Found {
        let summary = ran.exits(1).json();
        let [found] = items(&summary["findings"]) else { panic!("{summary:#}") };
        let (id, folder) = (found["id"].as_str().unwrap(), found["path"].as_str().unwrap());
        Found { id: id.into(), folder: folder.into(), summary }
    }

    pub fn file(&self, name: &str) -> String {
        fs::read_to_string(self.folder.join(name)).unwrap()
    }

    pub fn finding(&self) -> Value {
        serde_json::from_str(&self.file("finding.json")).unwrap()
    }

    /// It has the one stall that `device.c` fails under, and no line that was not seen to fail.
    #[track_caller]
    pub fn is_minimal(&self, kind: &str, kernel: &str) -> &Found {
        let (found, finding) = (&self.summary["findings"][0], self.finding());
        let (minimal, report) = (&finding["minimal"], self.file("report.md"));
        assert!(found["kind"] == kind && found["minimised"] == true, "{found:#}\n{report}");
        assert_eq!(finding["program"]["kernel"]["symbol"], kernel, "{report}");
        let [stall] = items(&minimal["case"]["plan"]["stalls"]) else { panic!("{report}") };
        assert!(stall["warps"] == 1 << 2 && stall["ns"].as_u64() >= Some(400), "{stall:#}");
        assert_eq!(minimal["rate"]["hits"], minimal["rate"]["trials"], "{report}");
        let place = format!("kernels.cu:{} (", line_of(KERNELS, &format!("the stall of {kernel}")));
        assert!(report.contains(&place), "no {place} in {report}");
        assert!(!report.contains("__nanosleep("), "{report}");
        self
    }
}
