//! `stressd sites`: where the rewriter puts stalls and fuses in a user's file.

mod machine_code;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde_json::json;

use super::App;
use super::arguments::SitesArgs;
use crate::abi::table::{Density, Fuse, LeftAlone, SiteInfo};
use crate::case::{Site, distinct_names, is_wanted, short_name};
use crate::error::{BadInput, Exit};
use crate::files;
use crate::rewrite::ptx::{self, Options, PtxError, Rewritten, Tracing};
use crate::toolkit::{Compiler, MAX_SOURCE_BYTES, Rejected, run_tool, user_source};
use crate::workload::Sources;

#[derive(Default)]
struct Listed {
    sites: Vec<SiteInfo>,
    /// By symbol.
    left_alone: Vec<(String, LeftAlone)>,
    note: Option<String>,
    /// What `--emit` writes.
    rewritten: Vec<u8>,
}

pub fn list(app: &App, options: &SitesArgs) -> Result<Exit> {
    let file = &options.file;
    let is_machine_code = machine_code::is_machine_code(file);
    let listed =
        if is_machine_code { machine_code::list(app, options)? } else { of_source(app, options)? };
    if options.kernel.is_some() && listed.sites.is_empty() && listed.left_alone.is_empty() {
        let note = listed.note.map(|note| format!("; {note}")).unwrap_or_default();
        bail!(BadInput(format!(
            "--kernel matches no kernel of {} that has a site{note}",
            file.display()
        )));
    }
    if let Some(out) = &options.emit {
        if out.canonicalize().is_ok_and(|out| file.canonicalize().is_ok_and(|file| file == out)) {
            bail!(BadInput(format!("--emit would overwrite {}", file.display())));
        }
        files::write(out, &listed.rewritten)?;
    }
    let sites = listed.sites.iter().map(|SiteInfo { site, copies, fuse, .. }| {
        let Site { function, opcode, frames, offset, .. } = &**site;
        json!({ "function": function, "opcode": opcode, "frames": frames, "offset": offset, "copies": copies, "fuse": fuse })
    });
    let left_alone = listed
        .left_alone
        .iter()
        .map(|(function, why)| json!({ "function": function, "reason": why }));
    let (sites, left_alone) = (Vec::from_iter(sites), Vec::from_iter(left_alone));
    let result = json!({ "sites": sites, "left_alone": left_alone, "note": listed.note });
    app.terminal.print(&result, &describe(&listed, is_machine_code)?)?;
    Ok(Exit::Clean)
}

fn of_source(app: &App, options: &SitesArgs) -> Result<Listed> {
    let file = &options.file;
    let extension = file.extension().unwrap_or_default().to_ascii_lowercase();
    let original = match extension.to_str() {
        Some("ptx") => files::read_source(file, ptx::MAX_PTX_BYTES as u64)?,
        Some("cu") => compile(app, options)?,
        _ => {
            file.metadata()
                .map_err(|error| BadInput(format!("cannot read {}: {error}", file.display())))?;
            bail!(BadInput(format!(
                "{}: expected a file whose name ends in .cu or .ptx, or a cubin, a fat binary, a program or a shared library",
                file.display()
            )))
        }
    };
    let (Rewritten { ptx, mut sites, .. }, note) =
        instrument(app, &original, file).map_err(|error| match error.downcast::<PtxError>() {
            Ok(error) => BadInput(format!("{}: {error}", file.display())).into(),
            Err(error) => error,
        })?;
    sites.retain(|info| options.wants(&info.site.function));
    Ok(Listed { sites, left_alone: Vec::new(), note, rewritten: ptx.into() })
}

impl SitesArgs {
    fn wants(&self, symbol: &str) -> bool {
        is_wanted(self.kernel.as_ref(), symbol)
    }
}

/// nvcc and not NVRTC, since a user's file has host code too.
fn compile(app: &App, options: &SitesArgs) -> Result<String> {
    files::read_source(&options.file, MAX_SOURCE_BYTES)?;
    // nvcc hands its arguments to a shell, so it sees the user's paths only through plain links.
    let scratch = tempfile::tempdir()?;
    let file = std::path::absolute(&options.file)?;
    let folders =
        file.parent().map(PathBuf::from).into_iter().chain(options.includes.iter().cloned());
    let mut nvcc = app.toolkit().for_target(&options.arch).nvcc_command()?;
    let mut links = vec![("source.cu".to_owned(), file.clone())];
    for (index, folder) in folders.enumerate() {
        links.push((format!("include{index}"), std::path::absolute(folder)?));
        nvcc.arg(format!("-Iinclude{index}"));
    }
    links.iter().try_for_each(|(link, target)| {
        std::os::unix::fs::symlink(target, scratch.path().join(link))
    })?;
    let define = |define: &String| {
        define.split_once('=').map_or(format!("#define {define} 1\n"), |(name, value)| {
            format!("#define {name} {value}\n")
        })
    };
    std::fs::write(
        scratch.path().join("defines.h"),
        options.defines.iter().map(define).collect::<String>(),
    )?;
    let target = options.arch.replace("sm_", "compute_");
    nvcc.args([
        "-ptx",
        "-lineinfo",
        "--expt-relaxed-constexpr",
        "-include",
        "defines.h",
        "-arch",
        &target,
        "source.cu",
        "-o",
        "out.ptx",
    ]);
    nvcc.args(options.std.iter().map(|dialect| format!("-std={dialect}"))).args(&options.nvcc);
    nvcc.current_dir(scratch.path()).env("TMPDIR", scratch.path());
    run_tool(nvcc, &app.cancel).map_err(|error| match error.downcast::<Rejected>() {
        Ok(Rejected(log)) => BadInput(format!(
            "nvcc does not compile {}:\n{}",
            options.file.display(),
            log.replace("source.cu", &options.file.display().to_string())
        ))
        .into(),
        Err(error) => error,
    })?;
    let ptx = files::read_source(&scratch.path().join("out.ptx"), ptx::MAX_PTX_BYTES as u64)?;
    let scratch = scratch.path().canonicalize()?;
    Ok(links.iter().rev().fold(ptx, |ptx, (link, target)| {
        ptx.replace(&as_in_ptx(&scratch.join(link)), &as_in_ptx(target))
    }))
}

/// As nvcc writes a path into a `.file` directive: ptxas takes only ASCII.
fn as_in_ptx(path: &Path) -> String {
    let spelled = |&byte: &u8| match byte {
        b' '..=b'~' if byte != b'"' && byte != b'\\' => char::from(byte).into(),
        _ => format!("\\{byte:03o}"),
    };
    path.as_os_str().as_encoded_bytes().iter().map(spelled).collect()
}

/// With a ptxas at hand, the sites are those that keep the kernel's occupancy and its wgmma.
fn instrument(app: &App, original: &str, file: &Path) -> Result<(Rewritten, Option<String>)> {
    let source = |path: &str| user_source(&file.with_file_name(""), path);
    let options = Options {
        tracing: Tracing::Off,
        density: &|_| Density::Full,
        max_registers: &BTreeMap::new(),
        source: &source,
    };
    let unchecked = ptx::rewrite(original, &options)?;
    let compiler =
        Compiler::new(app.toolkit(), Sources::default(), ptx::target(original).unwrap_or_default());
    let ptxas_takes_it =
        compiler.and_then(|compiler| compiler.assemble(original, &app.cancel).map(|_| compiler));
    match ptxas_takes_it {
        Ok(compiler) => compiler
            .instrument(original, Tracing::Off, &source, &app.cancel)
            .map(|kept| (kept.rewritten, kept.note)),
        Err(error) if app.cancel.is_due() => Err(error),
        Err(error) => Ok((
            unchecked,
            Some(format!(
                "it was not assembled, so its occupancy and wgmma are unchecked: {error:#}"
            )),
        )),
    }
}

fn describe(
    Listed { sites, left_alone, note, .. }: &Listed,
    is_machine_code: bool,
) -> Result<String> {
    // A count of 0 would say that there are none, where none was looked at.
    if let Some(note) =
        note.as_ref().filter(|_| is_machine_code && sites.is_empty() && left_alone.is_empty())
    {
        return Ok(format!("No site is listed: {note}\n"));
    }
    let mut text = String::new();
    let functions = || sites.chunk_by(|a, b| a.site.function == b.site.function);
    let symbols: Vec<&str> = functions().map(|sites| sites[0].site.function.as_str()).collect();
    for (sites, name) in functions().zip(distinct_names(&symbols)) {
        writeln!(text, "{name}")?;
        for SiteInfo { site, fuse, .. } in sites {
            let fuse = match fuse {
                None => "",
                Some(Fuse::Forces) => "fused",
                Some(Fuse::RecordsOnly) => "fused*",
                Some(Fuse::LeftUnfused) => "unfused",
            };
            let source = site
                .own_frame()
                .map_or("", |frame| &frame.text)
                .chars()
                .take(60)
                .collect::<String>();
            writeln!(
                text,
                "{}",
                format!("  {fuse:<8}{:<64} {source}", site.to_string()).trim_end()
            )?;
        }
    }
    for (symbol, why) in left_alone {
        writeln!(text, "{} is left alone: {why}", short_name(symbol))?;
    }
    let count = |kind| sites.iter().filter(|site| site.fuse == Some(kind)).count();
    let (forcing, recording, unfused) =
        (count(Fuse::Forces), count(Fuse::RecordsOnly), count(Fuse::LeftUnfused));
    write!(text, "Sites: {}. ", sites.iter().filter(|site| site.copies > 0).count())?;
    match is_machine_code {
        true => writeln!(text, "Machine code gets no fuses (timeouts on its waits).")?,
        false => {
            writeln!(text, "Fused waits: {}. Polls left unfused: {unfused}.", forcing + recording)?
        }
    }
    let notes = [
        (recording > 0).then(|| {
            "fused*: its threads meet at a barrier and cannot be made to leave together, \
             so its fuse (timeout) reports a hang but cannot end the wait"
                .into()
        }),
        (unfused > 0).then(|| {
            "unfused: it is tried once, or with other work between tries, so it gets no \
             fuse (timeout)"
                .into()
        }),
        note.as_ref().map(|note| format!("Note: {note}")),
    ];
    notes.into_iter().flatten().try_for_each(|note: String| writeln!(text, "{note}"))?;
    Ok(text)
}
