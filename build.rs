//! Lists the files that are compiled in, so that a new kernel needs no entry in the code, and
//! builds the libraries of `shim/`.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    list("kernels", "**/*.cu*", &out.join("kernels.rs"))?;
    list("corpus", "cublaslt-*/finding.json", &out.join("known.rs"))?;
    cc::Build::new().file("shim/for_worker.c").try_compile("subscriber")?;
    build_shim(&out)
}

/// Writes a slice of the path below `folder` and the text of each file that matches.
fn list(folder: &str, pattern: &str, out: &Path) -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={folder}");
    let mut entries = String::new();
    for path in glob::glob(&format!("{folder}/{pattern}"))? {
        let path = path?;
        let (name, whole) = (path.strip_prefix(folder)?, std::path::absolute(&path)?);
        entries += &format!("({name:?}, include_str!({whole:?})),\n");
    }
    Ok(fs::write(out, format!("&[\n{entries}]"))?)
}

/// The shim is linked against an empty library, which only lends it the name to depend on.
fn build_shim(out: &Path) -> Result<(), Box<dyn Error>> {
    const DRIVER: &str = "libstressd-real-cuda.so";
    println!("cargo::rerun-if-changed=shim");
    println!("cargo::rustc-env=SHIM_DRIVER={DRIVER}");
    let compiler = cc::Build::new().opt_level(2).debug(false).pic(true).try_get_compiler()?;
    let link = |soname: &str, args: &[&str]| -> Result<(), Box<dyn Error>> {
        let mut command = compiler.to_command();
        command.args(["-shared", &format!("-Wl,-soname,{soname}"), "-L"]).arg(out);
        let status = command.args(args).arg("-o").arg(out.join(soname)).status()?;
        if status.success() { Ok(()) } else { Err(format!("cannot build {soname}").into()) }
    };
    link(DRIVER, &["-x", "c", "/dev/null"])?;
    // Whatever CFLAGS say, its `dlsym` must end in a jump.
    let tail_calls = ["-O2", "-foptimize-sibling-calls"];
    let sources = ["shim/nvrtc.c", "-fvisibility=hidden", "-pthread", "-Wl,-Bsymbolic", "-ldl"];
    link("libstressd-nvrtc.so", &[&tail_calls[..], &sources].concat())?;
    link(
        "libcuda.so.1",
        &[
            "shim/libcuda.c",
            "shim/capturing.c",
            "shim/contexts.c",
            "shim/graphs.c",
            "shim/stepping.c",
            "shim/handles.c",
            "shim/kernels.c",
            "shim/launches.c",
            "shim/libraries.c",
            "shim/mail.c",
            "shim/measure.c",
            "shim/modules.c",
            "shim/patching.c",
            "shim/spares.c",
            "shim/timing.c",
            "shim/traces.c",
            "shim/supervisor.c",
            "-fvisibility=hidden",
            "-pthread",
            &format!("-DDRIVER=\"{DRIVER}\""),
            "-Wl,-Bsymbolic,--no-as-needed",
            // Were it closed and opened again, the driver would come first and take its name.
            "-Wl,-z,nodelete",
            &format!("-l:{DRIVER}"),
            "-ldl",
        ],
    )
}
