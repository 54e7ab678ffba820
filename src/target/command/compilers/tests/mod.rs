//! The real NVRTC and ptxas, in front of a driver that only notes what it is given. The stash links
//! to the stressd that `cargo test` builds beside these tests.

mod patching;

use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Output};

use object::{Object, ObjectSection, ObjectSymbol};
use tempfile::TempDir;

use super::*;
use crate::abi::table::{Density, Fuse, Table};
use crate::case::{Build, Builds};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
const MATMUL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/ptx/triton_matmul.ptx");
const LOAD: &str = "./opening load cuModuleLoadData";
const BARRIER: &str =
    ".version 8.0\n.target sm_80\n.address_size 64\n.entry k() { bar.sync 0; ret; }\n";

struct Machine {
    root: TempDir,
    nvrtc: PathBuf,
    toolkit: Toolkit,
    compilers: Compilers,
    parts: Vec<Part>,
}

fn stressd() -> PathBuf {
    env::current_exe().unwrap().ancestors().nth(2).unwrap().join("stressd")
}

/// With the cache in `root`.
fn hunt(root: &Path, tools: RewriteTools, quota_mib: u32) -> Compilers {
    let cache = Cache { folder: root.into(), quota_mib };
    Compilers::with(&tempfile::tempdir_in(root).unwrap().keep(), tools, Some(cache)).unwrap()
}

impl Machine {
    fn new() -> Machine {
        let (root, toolkit) = (TempDir::new().unwrap(), Toolkit::locate(None, None));
        let nvrtc = toolkit.nvrtc().unwrap().path.clone();
        let compilers = hunt(root.path(), RewriteTools::find(&toolkit, &stressd()), 1024);
        let mut machine = Machine { root, nvrtc, toolkit, compilers, parts: Vec::new() };
        let (sources, nvrtc) = (format!("{FIXTURES}/loading"), machine.nvrtc.display());
        machine.shell(&format!(
            "cc '{sources}/loading_driver.c' -shared -fPIC -Wl,-Bsymbolic -o {} && cp '{}/libcuda.so.1' . && \
             cc '{sources}/compiling_client.c' -ldl -o opening && \
             cc '{sources}/compiling_client.c' -DLINKED '{nvrtc}' -ldl -o linked",
            env!("SHIM_DRIVER"),
            env!("OUT_DIR"),
        ));
        machine.parts = Part::ALL.into();
        machine
    }

    fn tools(&self) -> RewriteTools {
        RewriteTools::find(&self.toolkit, &stressd())
    }

    /// Ends the hunt, and begins another.
    fn hunt_again(&mut self) {
        self.compilers = Compilers::with(&self.path("between"), self.tools(), None).unwrap();
        self.compilers = hunt(self.root.path(), self.tools(), 1024);
    }

    fn stash(&self) -> PathBuf {
        self.compilers.caches.stash.0.clone()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    #[track_caller]
    fn shell(&self, script: &str) -> Output {
        self.shell_with(script, Vec::new())
    }

    #[track_caller]
    fn shell_with(&self, script: &str, variables: Variables) -> Output {
        let libraries = [self.root.path(), self.nvrtc.parent().unwrap()];
        let mut shell = Command::new("sh");
        shell
            .current_dir(&self.root)
            .envs(self.parts.iter().flat_map(|&part| self.compilers.variables(part)))
            .envs(variables)
            .env("LD_LIBRARY_PATH", env::join_paths(libraries).unwrap())
            .env("STRESSD_EXEC_SOCKET", "no launch needs it")
            .env("NVRTC", &self.nvrtc);
        let output = shell.args(["-c", script]).output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        output
    }

    #[track_caller]
    fn run(&self, script: &str, builds: &Builds) -> Vec<LoadedModule> {
        let folder = TempDir::new().unwrap();
        self.shell_with(script, choosing(builds, folder.path()).unwrap());
        modules_loaded(folder.path())
    }

    /// Does as Triton would with this PTX, and caches the cubin.
    fn compile_for_triton(&self, ptx: &str) {
        self.shell(&format!(
            "\"$TRITON_PTXAS_PATH\" -lineinfo -v --gpu-name=sm_90a '{ptx}' -o kept && cp kept $TRITON_CACHE_DIR/k.cubin"
        ));
    }

    fn is_rewritten(&self, name: &str) -> bool {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap()).contains("__stressd_")
    }

    fn warnings(&self) -> String {
        self.compilers.warnings().into_iter().map(|line| line + "\n").collect()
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

    // A later run finds the instrumented build without the rewriter.
    machine.shell("rm loaded $STRESSD_STASH/stressd-rewrite && ./opening load cuModuleLoadData");
    assert!(machine.is_rewritten("loaded"));
    machine.shell("REFUSE=1 ./opening load cuModuleLoadData && cmp kept loaded");
    assert!(machine.warnings().contains("the driver refused"));
}

#[test]
fn what_a_closed_library_compiles_or_loads_is_neither_changed_nor_kept() {
    let machine = Machine::new();
    let stashed = || machine.shell("find $STRESSD_STASH | sort").stdout;
    let before = stashed();
    // All that is known of a caller is the name of its file.
    machine.shell("cp opening libcudnn_graph.so.9");
    for (form, options) in [("ptx", "-arch=compute_80"), ("cubin", "-arch=sm_90")] {
        machine.shell(&format!(
            "./libcudnn_graph.so.9 compile \"$NVRTC\" {form} {options} && mv kept with-stressd && \
             env -u LD_PRELOAD ./opening compile \"$NVRTC\" {form} {options} && cmp kept with-stressd && \
             ./libcudnn_graph.so.9 load cuModuleLoadData"
        ));
        assert!(!machine.is_rewritten("loaded"));
    }
    assert_eq!((stashed(), &*machine.warnings()), (before, ""));
}

#[test]
fn tritons_ptxas_answers_as_the_real_one_and_leaves_an_instrumented_build() {
    let machine = Machine::new();
    let ptxas = machine.toolkit.ptxas().unwrap().path.display();
    let version = machine.shell(&format!("'{ptxas}' --version"));
    assert_eq!(machine.shell("\"$TRITON_PTXAS_PATH\" --version"), version);
    machine.compile_for_triton(MATMUL);
    machine.shell(LOAD);
    assert!(!machine.is_rewritten("kept") && machine.loaded_table("mm").sites.len() > 5);
    assert_eq!(machine.warnings(), "");
}

#[test]
fn plain_ptx_is_rewritten_as_it_is_loaded_or_else_passed_on_with_a_warning() {
    let machine = Machine::new();
    fs::write(machine.path("kept"), BARRIER).unwrap();
    machine.shell("./opening load cuModuleLoadData");
    assert!(machine.is_rewritten("loaded"));
    fs::write(machine.path("kept"), BARRIER.replace("sm_80", "sm_52")).unwrap();
    machine.shell("for run in 1 2; do ./opening load cuModuleLoadData; done; cmp kept loaded");
    assert_eq!(machine.warnings().matches("sm_70 or later\n").count(), 1);
}

#[test]
fn each_run_gets_the_build_that_it_asks_for_and_hears_of_the_module() {
    let machine = Machine::new();
    machine.compile_for_triton(MATMUL);
    let modules = machine.run(LOAD, &Builds::default());
    let [LoadedModule { key, kernels, builds }] = &modules[..] else { panic!("{modules:?}") };
    assert_eq!(kernels, &["mm"]);
    assert_eq!(builds, &[Build::AllSites, Build::SyncSites, Build::Untouched]);
    let all = machine.loaded_table("mm");
    let fuses = |table: &Table| table.sites.iter().filter(|site| site.fuse.is_some()).count();

    for function in ["cuModuleLoadData", "cuModuleLoad"] {
        let load = format!("./opening load {function}");
        assert_eq!(machine.run(&load, &Builds::all(Build::SyncSites)), modules);
        let sync = machine.loaded_table("mm");
        assert_eq!((sync.density, fuses(&sync)), (Density::SyncOnly, fuses(&all)));
        assert!((1..all.sites.len()).contains(&sync.sites.len()));
        let same = format!("{load} && cmp kept loaded");
        assert_eq!(machine.run(&same, &Builds::all(Build::Untouched)), modules);
    }
    for (excepted, is_rewritten) in [(&**key, true), ("0123456789abcdef", false), ("../x/y", false)]
    {
        let exceptions = [(excepted.into(), Build::AllSites)].into();
        machine.run(LOAD, &Builds { usual: Build::Untouched, exceptions });
        assert_eq!(machine.is_rewritten("loaded"), is_rewritten, "{excepted}");
    }
    assert_eq!(machine.run(&format!("REFUSE=1 {LOAD}"), &Builds::default()), []);
}

#[test]
fn a_module_with_sites_at_synchronisation_alone_has_two_builds() {
    let machine = Machine::new();
    fs::write(machine.path("kept"), BARRIER).unwrap();
    let modules = machine.run(LOAD, &Builds::all(Build::SyncSites));
    assert_eq!(modules[0].builds, [Build::AllSites, Build::Untouched]);
    assert!(machine.is_rewritten("loaded"));
    let same = format!("{LOAD} && cmp kept loaded");
    assert_eq!(machine.run(&same, &Builds::all(Build::Untouched)), modules);

    // One that comes rewritten has no other build.
    assert_eq!(machine.run(&format!("{LOAD} && cp loaded kept"), &Builds::default()), modules);
    assert_eq!(machine.run(&same, &Builds::all(Build::Untouched)), []);
}

#[test]
fn a_later_hunt_compiles_nothing_and_is_warned_only_of_what_it_loads() {
    let mut machine = Machine::new();
    // ptxas fails on the sites of `clash`, whose register has a name of theirs.
    let clash = format!("{BARRIER}.entry clash() {{ .reg .b64 sd_site; ret; }}\n");
    fs::write(machine.path("k.ptx"), clash).unwrap();
    machine.compile_for_triton("k.ptx");
    let modules = machine.run(LOAD, &Builds::default());
    let (warnings, paths) = (machine.warnings(), machine.compilers.caches.stash.for_triton());
    assert!(
        warnings.contains("`clash` has no sites") && machine.compilers.last_compile().is_some()
    );
    let mode = machine.stash().metadata().unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o700);

    machine.hunt_again();
    assert_eq!((&*machine.warnings(), machine.compilers.caches.stash.for_triton()), ("", paths));
    let cached = format!("rm loaded && cp $TRITON_CACHE_DIR/k.cubin kept && {LOAD}");
    assert_eq!(machine.run(&cached, &Builds::default()), modules);
    assert!(machine.is_rewritten("loaded"));
    assert_eq!((machine.warnings(), machine.compilers.last_compile()), (warnings, None));
}

#[test]
fn other_tools_or_another_mode_get_other_caches() {
    let mut machine = Machine::new();
    let with_chosen = |content: &str| {
        fs::write(machine.path("ptxas"), content).unwrap();
        let mut tools = machine.tools();
        tools.links.push(("chosen-ptxas".into(), machine.path("ptxas")));
        hunt(machine.root.path(), tools, 1024).caches.stash.0.clone()
    };
    let mut stashes = BTreeSet::from([machine.stash(), with_chosen("old"), with_chosen("newer")]);
    for with_sites in [false, true] {
        machine.compilers.trace(with_sites).unwrap();
        stashes.insert(machine.stash());
    }
    assert_eq!(stashes.len(), 5);

    // A run with one part alone leaves in the caches what a run with all parts would.
    machine.parts = vec![Part::Triton];
    machine.compile_for_triton(MATMUL);
    machine.parts = vec![Part::Shim];
    machine.shell(LOAD);
    assert!(machine.loaded_table("mm").is_traced);
    machine.parts = vec![Part::Nvrtc];
    machine.shell("./opening compile \"$NVRTC\" cubin -arch=sm_90 && test -d $CUPY_CACHE_DIR");
    machine.parts = vec![Part::Shim];
    machine.shell(&format!("test -z \"$TRITON_CACHE_DIR$CUPY_CACHE_DIR\" && {LOAD}"));
    assert!(machine.loaded_table("k").is_traced);
}

#[test]
fn a_cubin_that_was_cached_behind_stressds_back_is_not_used_again() {
    let mut machine = Machine::new();
    let ptxas = machine.toolkit.ptxas().unwrap().path.display().to_string();
    let unseen = format!("'{ptxas}' -arch=sm_90a '{MATMUL}' -o kept");
    let as_cupy = "{ printf %040d 0; cat kept; } > $CUPY_CACHE_DIR";
    machine.shell(&format!("./opening compile \"$NVRTC\" cubin -arch=sm_90 && {as_cupy}/seen"));
    machine.shell(&format!("{unseen} && {as_cupy}/unseen"));
    machine.hunt_again();
    assert_eq!(machine.shell("ls $CUPY_CACHE_DIR").stdout, b"seen\n");

    machine.shell(&format!("{unseen} && cp kept $TRITON_CACHE_DIR/unseen"));
    let (stash, beside) = (machine.stash(), hunt(machine.root.path(), machine.tools(), 0));
    assert_ne!(beside.caches.stash.0, stash);
    drop(beside);
    assert_eq!(machine.shell("ls $TRITON_CACHE_DIR").stdout, b"unseen\n");
    machine.hunt_again();
    assert!(machine.shell("ls $TRITON_CACHE_DIR").stdout.is_empty() && machine.stash() == stash);
}

#[test]
fn a_failed_rewrite_is_tried_again_in_the_next_hunt() {
    let mut machine = Machine::new();
    fs::write(machine.path("kept"), BARRIER).unwrap();
    machine.shell(&format!("TMPDIR=/dev/null {LOAD} && cmp kept loaded"));
    assert!(machine.warnings().contains("cannot be stalled"));
    machine.hunt_again();
    machine.shell(LOAD);
    assert_eq!((machine.is_rewritten("loaded"), &*machine.warnings()), (true, ""));
}

#[test]
fn the_caches_keep_their_quota_and_need_no_cache_folder() {
    let mut machine = Machine::new();
    let (root, kept) = (machine.root.path().to_owned(), machine.stash());
    machine.compilers = hunt(&root, machine.tools(), 0);
    machine.compile_for_triton(MATMUL);
    assert_eq!(machine.stash(), kept);

    let not_a_folder = Cache { folder: machine.path("kept"), quota_mib: 0 };
    machine.compilers =
        Compilers::with(&root.join("own"), machine.tools(), Some(not_a_folder)).unwrap();
    assert!(!kept.exists() && machine.stash().starts_with(root.join("own")));
    machine.compile_for_triton(MATMUL);
    machine.shell(LOAD);
    assert!(machine.is_rewritten("loaded"));
}
