//! The real NVRTC and ptxas, in front of a driver that only notes what it is given. The stash links
//! to the stressd that `cargo test` builds beside these tests.

use std::process::{Command, Output};

use object::{Object, ObjectSection, ObjectSymbol};
use tempfile::TempDir;

use super::*;
use crate::ptx::{Fuse, Table};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

struct Machine {
    root: TempDir,
    nvrtc: PathBuf,
    toolkit: Toolkit,
    variables: Vec<(&'static str, OsString)>,
}

impl Machine {
    fn new() -> Machine {
        let (root, toolkit) = (TempDir::new().unwrap(), Toolkit::locate(None, None));
        let nvrtc = toolkit.nvrtc().unwrap().path.clone();
        let mut machine = Machine { root, nvrtc, toolkit, variables: Vec::new() };
        let (sources, nvrtc) = (format!("{FIXTURES}/standin"), machine.nvrtc.display());
        machine.shell(&format!(
            "cc '{sources}/loading_driver.c' -shared -fPIC -Wl,-Bsymbolic -o {} && cp '{}/libcuda.so.1' . && \
             cc '{sources}/compiling_client.c' -ldl -o opening && \
             cc '{sources}/compiling_client.c' -DLINKED '{nvrtc}' -ldl -o linked",
            env!("STAND_IN_DRIVER"),
            env!("OUT_DIR"),
        ));
        let stressd = env::current_exe().unwrap().ancestors().nth(2).unwrap().join("stressd");
        let libraries = [machine.root.path(), machine.nvrtc.parent().unwrap()];
        let mut variables =
            Stash(machine.path("stash")).install(&machine.toolkit, &stressd).unwrap();
        variables.push(("LD_LIBRARY_PATH", env::join_paths(libraries).unwrap()));
        variables.push(("STRESSD_EXEC_SOCKET", "no launch needs it".into()));
        machine.variables = variables;
        machine
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    #[track_caller]
    fn shell(&self, script: &str) -> Output {
        let mut shell = Command::new("sh");
        shell
            .current_dir(&self.root)
            .envs(self.variables.iter().cloned())
            .env("NVRTC", &self.nvrtc);
        let output = shell.args(["-c", script]).output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        output
    }

    fn is_rewritten(&self, name: &str) -> bool {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap()).contains("__stressd_")
    }

    fn warnings(&self) -> String {
        fs::read_to_string(self.path("warnings")).unwrap_or_default()
    }

    fn loaded_table(&self, kernel: &str) -> Table {
        let cubin = fs::read(self.path("loaded")).unwrap();
        let file = object::File::parse(&*cubin).unwrap();
        let symbol = file.symbol_by_name(&format!("__stressd_sites_{kernel}")).unwrap();
        let section = file.section_by_index(symbol.section_index().unwrap()).unwrap();
        Table::decode(&section.data().unwrap()[symbol.address() as usize..]).unwrap()
    }
}

#[test]
fn the_driver_gets_nvrtcs_output_rewritten_and_the_program_never_does() {
    let machine = Machine::new();
    for (client, form, options, function) in [
        ("opening", "ptx", "-arch=compute_80", "cuModuleLoadData"),
        ("linked", "ptx", "-arch=compute_90 -rdc=true", "cuLinkAddData_v2"),
        ("opening", "ptx", "-arch=sm_86 -lineinfo", "cuModuleLoad"),
        ("linked", "cubin", "-arch=sm_80", "cuModuleLoadDataEx"),
        ("opening", "cubin", "-arch=sm_90 -G", "cuLibraryLoadData"),
        ("opening", "cubin", "-arch=sm_90 -dc", "cuLinkAddData_v2"),
        ("opening", "cubin", "-arch=sm_90a", "cuModuleLoad"),
    ] {
        machine.shell(&format!("./{client} compile \"$NVRTC\" {form} {options}"));
        machine.shell(&format!("./{client} load {function}"));
        let rewritten = ["kept", "loaded"].map(|name| machine.is_rewritten(name));
        assert_eq!((rewritten, &*machine.warnings()), ([false, true], ""), "{form} {options}");
    }
    let table = machine.loaded_table("k");
    let wait = table.sites.iter().find(|site| site.fuse == Some(Fuse::Forces)).unwrap();
    let frames: Vec<String> = wait.site.frames.iter().map(ToString::to_string).collect();
    assert_eq!(frames, ["wait.h:1", "k.cu:3"]);
    assert_eq!(wait.site.frames[1].text, "wait(flag); // in memory");

    // A later run finds the twin without the rewriter.
    machine.shell("rm loaded stash/stressd-rewrite && ./opening load cuModuleLoadData");
    assert!(machine.is_rewritten("loaded"));
    machine.shell("REFUSE=1 ./opening load cuModuleLoadData && cmp kept loaded");
    assert!(machine.warnings().contains("the driver refused"));
}

#[test]
fn tritons_ptxas_answers_as_the_real_one_and_leaves_a_twin() {
    let machine = Machine::new();
    let ptxas = machine.toolkit.ptxas().unwrap().path.display();
    let version = machine.shell(&format!("'{ptxas}' --version"));
    assert_eq!(machine.shell("\"$TRITON_PTXAS_PATH\" --version"), version);
    machine.shell(&format!(
        "\"$TRITON_PTXAS_PATH\" -lineinfo -v --gpu-name=sm_90a '{FIXTURES}/ptx/triton_matmul.ptx' -o kept && \
         ./opening load cuModuleLoadData"
    ));
    assert!(!machine.is_rewritten("kept") && machine.loaded_table("mm").sites.len() > 5);
    assert_eq!(machine.warnings(), "");
}

#[test]
fn plain_ptx_is_rewritten_as_it_is_loaded_or_else_passed_on_with_a_warning() {
    let machine = Machine::new();
    let ptx = ".version 8.0\n.target sm_80\n.address_size 64\n.entry k() { bar.sync 0; ret; }\n";
    fs::write(machine.path("kept"), ptx).unwrap();
    machine.shell("./opening load cuModuleLoadData");
    assert!(machine.is_rewritten("loaded"));
    fs::write(machine.path("kept"), ptx.replace("sm_80", "sm_52")).unwrap();
    machine.shell("for run in 1 2; do ./opening load cuModuleLoadData; done; cmp kept loaded");
    assert_eq!(machine.warnings().matches("sm_70 or later\n").count(), 1);
}
