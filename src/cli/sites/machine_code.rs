//! `stressd sites` on a cubin, a fat binary, a program or a shared library.

use std::fs::File;
use std::path::Path;

use anyhow::{Result, bail};
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection, ReadCache};

use super::Listed;
use crate::abi::closed::is_closed_library;
use crate::abi::table::Density;
use crate::cli::App;
use crate::cli::arguments::SitesArgs;
use crate::error::{BadInput, Cancelled};
use crate::files;
use crate::rewrite::sass::{self, SassError, SassOptions, Survey, fatbin};
use crate::toolkit::{prologue_for, user_source};

const MAX_BYTES: u64 = 4 << 30;
const BUILT_WITH_SITES: &str = "a module is left out, since it has stressd's sites already. \
                                To list those, give `stressd sites` its source";

pub fn is_machine_code(file: &Path) -> bool {
    // A pipe would lose what is read of it.
    let start =
        file.is_file().then(|| files::read_part(file, 0, 4).ok()).flatten().unwrap_or_default();
    start == b"\x7fELF" || fatbin::is_fatbin(&start)
}

pub fn list(app: &App, options: &SitesArgs) -> Result<Listed> {
    let file = &options.file;
    let bad = |why: &dyn std::fmt::Display| BadInput(format!("{}: {why}", file.display()));
    let real = file.canonicalize().map_err(|error| bad(&error))?;
    if [file, &real].iter().filter_map(|it| it.file_name()?.to_str()).any(is_closed_library) {
        bail!(bad(
            &"it is one of NVIDIA's closed libraries, whose licence forbids reading their kernels"
        ));
    }
    let source = |path: &str| user_source(&file.with_file_name(""), path);
    let is_wanted = |symbol: &str| options.wants(symbol);
    let choices = SassOptions { density: Density::Full, is_wanted: &is_wanted, source: &source };
    let (start, mut listed) = (files::read_part(file, 0, 64)?, Listed::default());
    if sass::is_cubin(&start) {
        let cubin = files::read_bytes(file, fatbin::MAX_CUBIN_BYTES)?;
        let survey = Survey::of(&cubin, &choices).map_err(|error| bad(&error))?;
        listed.add(&survey);
        if options.emit.is_some() {
            let prologue = prologue_for(&app.toolkit(), survey.capability(), &app.cancel)?.0;
            listed.rewritten = survey.patch(&prologue).map_err(|error| bad(&error))?;
        }
        return Ok(listed);
    } else if options.emit.is_some() {
        bail!(bad(
            &"--emit takes a .cu file, PTX or a cubin; `cuobjdump -xelf all` unpacks the cubins of this file"
        ));
    }
    let bytes = match fatbin::is_fatbin(&start) {
        true => files::read_bytes(file, MAX_BYTES)?,
        false => fatbins_of_program(file).map_err(|why| bad(&why))?,
    };
    let mut fatbins = fatbin::fatbins(&bytes).map_err(|error| bad(&error))?;
    fatbins.iter_mut().for_each(|images| images.retain(|image| !image.is_ptx()));
    let capability = options.arch[3..].trim_end_matches(char::is_alphabetic).parse()?;
    let chosen =
        Vec::from_iter(fatbins.iter().filter_map(|cubins| fatbin::choose(cubins, capability)));
    if chosen.is_empty() {
        let others = std::collections::BTreeSet::from_iter(
            fatbins.iter().flatten().map(|it| it.capability()),
        );
        let others = Vec::from_iter(others.iter().map(|it| format!("sm_{it}"))).join(", ");
        let advice = if others.is_empty() {
            "nor for any other GPU".into()
        } else {
            format!("but for {others}: choose with --arch")
        };
        bail!(bad(&format!("it has no machine code for {}, {advice}", options.arch)));
    }
    for packed in chosen {
        if app.cancel.is_due() {
            bail!(Cancelled);
        }
        let cubin = packed.unpack().map_err(|error| bad(&error))?;
        match Survey::of(&cubin, &choices) {
            Ok(survey) => listed.add(&survey),
            Err(error @ SassError::Damaged) => bail!(bad(&error)),
            Err(SassError::RewrittenAlready) => listed.note = Some(BUILT_WITH_SITES.into()),
            Err(why) => listed.note = Some(format!("a module is left out, since {why}")),
        }
    }
    Ok(listed)
}

fn fatbins_of_program(path: &Path) -> Result<Vec<u8>, String> {
    let file = ReadCache::new(File::open(path).map_err(|error| error.to_string())?);
    let elf =
        ElfFile64::<LittleEndian, _>::parse(&file).map_err(|_| SassError::Damaged.to_string())?;
    let section =
        elf.section_by_name(".nv_fatbin").ok_or(match elf.section_by_name("__nv_relfatbin") {
            Some(_) => SassError::NotLinked.to_string(),
            None => "it holds no CUDA kernels".into(),
        })?;
    let range = section.file_range().filter(|(_, bytes)| *bytes <= MAX_BYTES);
    let (offset, bytes) = range.ok_or("its kernels are larger than the limit of 4 GiB")?;
    files::read_part(path, offset, bytes)
        .ok()
        .filter(|it| it.len() as u64 == bytes)
        .ok_or(SassError::Damaged.to_string())
}

impl Listed {
    fn add(&mut self, survey: &Survey) {
        for kernel in &survey.functions {
            match kernel.table.left_alone {
                None => self.sites.extend(kernel.table.clone().sites_in(&kernel.symbol)),
                Some(why) => self.left_alone.push((kernel.symbol.clone(), why)),
            }
        }
    }
}
